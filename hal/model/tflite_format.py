"""Describing a TensorFlow Lite model, so that every backend shows the same names and shapes."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tflite

from hal.errors import ModelError, UnsupportedError
from hal.model.description import Description
from hal.tensors import TensorSpec

_LEFT_OUT = -1  # Stands for an optional input.
_MOST_AXES = 64


def enum_names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


TYPES = {code: name.lower() for code, name in enum_names(tflite.TensorType).items()}
_OPERATORS = enum_names(tflite.BuiltinOperator)
_OPTIONS = {code: name for name, code in vars(tflite.BuiltinOptions).items() if "Options" in name}


def items(table: Any, field: str) -> Iterator[Any]:
    item: Callable[[int], Any] = getattr(table, field)
    return map(item, range(getattr(table, f"{field}Length")()))


@functools.cache
def getters(kind: type) -> list[Callable[[Any], Any]]:
    functions = filter(inspect.isfunction, vars(kind).values())
    return [function for function in functions if function.__code__.co_argcount == 1]


def _read_whole(table: Any) -> None:
    """Raises if a field lies outside the file or isn't text, so that no plugin trips on it."""
    for get in getters(table.__class__):
        value = get(table)
        if isinstance(value, bytes):
            value.decode()
        elif hasattr(value, "GetRootAs"):
            _read_whole(value)


def options_of(operator: Any) -> Any:
    if (kind := _OPTIONS.get(operator.BuiltinOptionsType())) and (at := operator.BuiltinOptions()):
        options = getattr(tflite, kind)()
        options.Init(at.Bytes, at.Pos)
        return options
    return None


def _name(tensor: Any) -> str:
    return str((tensor.Name() or b"").decode())


def _shape(tensor: Any) -> tuple[int, ...]:
    if tensor.ShapeLength() > _MOST_AXES or min(items(tensor, "Shape"), default=0) < 0:
        raise ValueError(f"tensor {_name(tensor)!r} has no valid shape")
    return tuple(items(tensor, "Shape"))


def _spec(tensor: Any) -> TensorSpec:
    name, type_name = _name(tensor), TYPES[tensor.Type()]
    if type_name not in np.sctypeDict:
        raise UnsupportedError(f"tensor {name!r} has the type {type_name}, which hal can't pass")
    return TensorSpec(name, np.dtype(type_name), _shape(tensor))


def kind_of(code: Any) -> str:
    if custom := code.CustomCode():
        return str(custom.decode())
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    return _OPERATORS.get(number, f"operator {number}")


def _check_weights(tensor: Any, stored: list[int]) -> None:
    count, size, type_name = (
        math.prod(_shape(tensor)),
        stored[tensor.Buffer()],
        TYPES[tensor.Type()],
    )
    dense = size and type_name in np.sctypeDict and not tensor.Sparsity()
    if dense and size != count * np.dtype(type_name).itemsize:
        raise ValueError(f"tensor {_name(tensor)!r} has {size} bytes, which don't fit its shape")


def _check_wiring(graph: Any, stored: list[int]) -> None:
    """Runtimes follow sizes and indices unchecked, and then compute with whatever they find."""
    tensors = dict(enumerate(items(graph, "Tensors")))
    for tensor in tensors.values():
        _read_whole(tensor)
        _check_weights(tensor, stored)
    filled = {_LEFT_OUT, *items(graph, "Inputs")}
    filled.update(
        index
        for index, tensor in tensors.items()
        if stored[tensor.Buffer()] or tensor.IsVariable() or 0 in _shape(tensor)
    )
    for operator in items(graph, "Operators"):
        for table in filter(None, (operator, options_of(operator))):
            _read_whole(table)
        _check_filled(operator, "Inputs", filled)
        filled.update(tensors.keys() & items(operator, "Outputs"))
        _check_filled(operator, "Outputs", filled)
    _check_filled(graph, "Outputs", filled)


def _check_filled(table: Any, field: str, filled: set[int]) -> None:
    for index in items(table, field):
        if index not in filled:
            raise ValueError(f"nothing gives tensor {index} a value")


def _stored_bytes(buffer: Any, content: bytes) -> int:
    """Large models keep their weights after the tables, by offset."""
    if buffer.Offset() + buffer.Size() > len(content):
        raise ValueError("its weights are cut off")
    return int(np.size(buffer.DataAsNumpy()) if buffer.DataLength() else buffer.Size())


def _metadata(model: Any) -> dict[str, str | None]:
    """The entries that are text. Others are flatbuffers with schemas of their own."""
    texts: dict[str, str | None] = {}
    for entry in items(model, "Metadata"):
        if entry.Buffer() < model.BuffersLength() and model.Buffers(entry.Buffer()).DataLength():
            content = model.Buffers(entry.Buffer()).DataAsNumpy().tobytes().rstrip(b"\0")
            if b"\0" not in content:
                texts[_name(entry)] = content.decode(errors="replace")
    return texts


def describe(content: bytes, name: str) -> Description:
    if content[4:8] != b"TFL3":
        raise ModelError(f"{name} is not a TensorFlow Lite model")
    model = tflite.Model.GetRootAs(content)
    stored = [_stored_bytes(buffer, content) for buffer in items(model, "Buffers")]
    _read_whole(model)
    graphs = list(items(model, "Subgraphs"))
    for graph in graphs:
        _read_whole(graph)
        _check_wiring(graph, stored)
    tensors = dict(enumerate(items(graphs[0], "Tensors")))
    operators = [kind_of(code) for code in items(model, "OperatorCodes")]
    return Description(
        inputs=tuple(_spec(tensors[index]) for index in items(graphs[0], "Inputs")),
        outputs=tuple(_spec(tensors[index]) for index in items(graphs[0], "Outputs")),
        nodes=[
            (_name(tensors[node.Outputs(0)]), operators[node.OpcodeIndex()])
            for node in items(graphs[0], "Operators")
        ],
        operators=sorted(set(operators)),
        metadata=_metadata(model),
    )
