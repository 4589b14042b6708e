"""The one reader of TensorFlow Lite models, so every backend sees the same names and shapes."""

import functools
import inspect
import math
import re
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tflite

from hal.errors import ModelError, UnsupportedError
from hal.model.description import Description
from hal.model.skeleton import Operator, Skeleton, Tensor
from hal.tensors import Array, TensorSpec

_LEFT_OUT = -1  # Stands for an optional input.
_MOST_AXES = 64
_RANDOM = {"MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"}


def _enum_names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


_TYPES = {code: name.lower() for code, name in _enum_names(tflite.TensorType).items()}
_OPERATORS = _enum_names(tflite.BuiltinOperator)
_ACTIVATIONS = _enum_names(tflite.ActivationFunctionType) | {0: ""}
_OPTIONS = {code: name for name, code in vars(tflite.BuiltinOptions).items() if "Options" in name}


def items(table: Any, field: str) -> Iterator[Any]:
    item: Callable[[int], Any] = getattr(table, field)
    return map(item, range(getattr(table, f"{field}Length")()))


def _item(table: Any, field: str, index: int) -> Any:
    if index >= getattr(table, f"{field}Length")():
        raise ValueError(f"its {field} have no item {index}")
    return getattr(table, field)(index)


@functools.cache
def _getters(kind: type) -> list[Callable[[Any], Any]]:
    functions = filter(inspect.isfunction, vars(kind).values())
    return [function for function in functions if function.__code__.co_argcount == 1]


def _check_fields(table: Any) -> None:
    """Raises if a field lies outside the file or isn't text, so that no plugin trips on it."""
    for get in _getters(table.__class__):
        value = get(table)
        if isinstance(value, bytes):
            value.decode()
        elif hasattr(value, "GetRootAs"):
            _check_fields(value)


def _options(operator: Any) -> dict[str, Any]:
    """Numbers and lists of them, by the schema's names."""
    if not (
        (kind := _OPTIONS.get(operator.BuiltinOptionsType())) and (at := operator.BuiltinOptions())
    ):
        return {}
    table, options = getattr(tflite, kind)(), {}
    table.Init(at.Bytes, at.Pos)
    _check_fields(table)
    for get in _getters(table.__class__):
        name, value = get.__name__.removesuffix("AsNumpy"), get(table)
        if not name.endswith(("Length", "IsNone")):
            key = re.sub("(?<=.)(?=[A-Z])", "_", name).lower()
            is_list = name != get.__name__
            options[key] = (value.tolist() if np.ndim(value) else []) if is_list else value
    return options


def name_of(table: Any) -> str:
    return str((table.Name() or b"").decode())


def _kind(code: Any) -> str:
    if custom := code.CustomCode():
        return str(custom.decode())
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    return _OPERATORS.get(number, f"operator {number}")


def stored_data(buffer: Any, content: bytes) -> Array | None:
    """Large models keep their weights after the tables, by offset."""
    if buffer.Offset() + buffer.Size() > len(content):
        raise ValueError("its weights are cut off")
    if buffer.DataLength():
        return np.asarray(buffer.DataAsNumpy())
    return (
        np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset()) if buffer.Size() else None
    )


class Subgraph(Skeleton):
    """Checked as it is read: runtimes follow sizes and indices blindly, and use what they find."""

    def __init__(self, content: bytes, number: int = 0) -> None:
        self._content, self._model = content, tflite.Model.GetRootAs(content)
        self._graph = self._model.Subgraphs(number)
        _check_fields(self._graph)
        self.inputs, self.outputs = (list(items(self._graph, x)) for x in ("Inputs", "Outputs"))
        self._filled = set(self.inputs)
        self.tensors = [self._tensor(*each) for each in enumerate(items(self._graph, "Tensors"))]
        self.operators = list(map(self._operator, items(self._graph, "Operators")))
        _require(self.inputs, range(len(self.tensors)))
        _require(self.outputs, self._filled)
        for side in (self.inputs, self.outputs):  # A file may have had its names stripped.
            named: dict[str, int] = {}
            for index in side:
                while named.setdefault(self.tensors[index].name, index) != index:
                    self.tensors[index].name += f"#{index}"

    def _tensor(self, index: int, table: Any) -> Tensor:
        _check_fields(table)
        name, dtype, quantisation = name_of(table), _TYPES[table.Type()], table.Quantization()
        if table.ShapeLength() > _MOST_AXES or min(items(table, "Shape"), default=0) < 0:
            raise ValueError(f"tensor {name!r} has no valid shape")
        shape = list(items(table, "Shape"))
        data = None
        if table.Buffer() or self._model.BuffersLength():  # A model with no weights needs none.
            data = stored_data(_item(self._model, "Buffers", table.Buffer()), self._content)
        if data is not None or table.IsVariable() or 0 in shape:
            self._filled.add(index)
        data = None if table.Sparsity() else data
        size = 0 if data is None or dtype not in np.sctypeDict else data.size
        if size and size != math.prod(shape) * np.dtype(dtype).itemsize:
            raise ValueError(f"tensor {name!r} has {size} bytes, which don't fit its shape")
        scale = float(np.max(quantisation.ScaleAsNumpy(), initial=0)) if quantisation else 0
        free = np.flatnonzero(np.less(table.ShapeSignatureAsNumpy(), 0)).tolist()
        return Tensor(name, shape, dtype, data, scale, free_axes=tuple(free))

    def _operator(self, table: Any) -> Operator:
        _check_fields(table)
        kind = _kind(_item(self._model, "OperatorCodes", table.OpcodeIndex()))
        inputs, outputs = list(items(table, "Inputs")), list(items(table, "Outputs"))
        needed = inputs[: 1 if kind == "RESHAPE" or "LSTM" in kind else 2]
        _require({*inputs} - {_LEFT_OUT} | {*needed}, self._filled)
        _require(results := set(outputs) - {_LEFT_OUT}, range(len(self.tensors)))
        self._filled |= results
        options = _options(table)
        activation = _ACTIVATIONS[options.pop("fused_activation_function", 0)]
        node = (self.tensors[outputs[0]].name if outputs else kind, kind)
        return Operator(kind, inputs, outputs, node, options, activation)

    def spec(self, index: int) -> TensorSpec:
        """With the axes that the tensor's shape signature leaves free."""
        tensor = self.tensors[index]
        if tensor.dtype not in np.sctypeDict:
            problem = f"tensor {tensor.name!r} has the type {tensor.dtype}, which hal can't pass"
            raise UnsupportedError(problem)
        free = tensor.free_axes
        shape = tuple(None if axis in free else size for axis, size in enumerate(tensor.shape))
        # The converter can't know what a custom operator gives, and stores no axes for it.
        custom = (x for x in self.operators if x.kind not in _OPERATORS.values())
        unknown = not shape and any(index in operator.outputs for operator in custom)
        spec = TensorSpec(tensor.name, np.dtype(tensor.dtype), None if unknown else shape)
        stored = self._graph.Tensors(index).Quantization() if _is_quantised(tensor) else None
        if stored and stored.ScaleLength() == stored.ZeroPointLength() == 1:
            return replace(spec, quantisation=(tensor.scale, stored.ZeroPoint(0)))
        return spec


def _require(indices: Iterable[int], allowed: Container[int]) -> None:
    if missing := [index for index in indices if index not in allowed]:
        raise ValueError(f"nothing gives tensor {missing[0]} a value")


def _is_quantised(tensor: Tensor) -> bool:
    return bool(tensor.scale) and "int" in tensor.dtype


def _metadata(model: Any) -> dict[str, str | None]:
    """The entries that are text. Others are flatbuffers with schemas of their own."""
    texts: dict[str, str | None] = {}
    for entry in items(model, "Metadata"):
        if entry.Buffer() < model.BuffersLength() and model.Buffers(entry.Buffer()).DataLength():
            content = model.Buffers(entry.Buffer()).DataAsNumpy().tobytes().rstrip(b"\0")
            if b"\0" not in content:
                texts[name_of(entry)] = content.decode(errors="replace")
    return texts


def describe(content: bytes, name: str) -> Description:
    if content[4:8] != b"TFL3":
        raise ModelError(f"{name} is not a TensorFlow Lite model")
    model = tflite.Model.GetRootAs(content)
    _check_fields(model)
    main, *others = (Subgraph(content, number) for number in range(model.SubgraphsLength()))
    operators = set(map(_kind, items(model, "OperatorCodes")))
    return Description(
        inputs=tuple(map(main.spec, main.inputs)),
        outputs=tuple(map(main.spec, main.outputs)),
        stored_shapes=[main.tensors[index].shape for index in (*main.inputs, *main.outputs)],
        quantised=any(_is_quantised(x) for graph in (main, *others) for x in graph.tensors),
        random=not _RANDOM.isdisjoint(operators),
        stateful="ASSIGN_VARIABLE" in operators,
        nodes=[operator.node for operator in main.operators],
        operators=sorted(operators),
        metadata=_metadata(model),
    )
