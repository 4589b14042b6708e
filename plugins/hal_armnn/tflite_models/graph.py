"""Reading a TensorFlow Lite graph, and writing it again with more operators and outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
import tflite

from hal.plugin import Array, UnsupportedError

FUSING = {
    **dict.fromkeys(("ADD", "SUB", "MUL", "DIV", "FULLY_CONNECTED"), 0),
    **{"CONCATENATION": 1, "CONV_2D": 3, "DEPTHWISE_CONV_2D": 4, "CONV_3D": 4},
    **{"AVERAGE_POOL_2D": 5, "MAX_POOL_2D": 5, "TRANSPOSE_CONV": 3},
}
"""Operators that can end in an activation, with the number of that field in their options."""

_ALIGNMENT = 16  # Of the weights in a file.


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


_OPERATORS, _TYPES = _names(tflite.BuiltinOperator), _names(tflite.TensorType)
_ACTIVATIONS = _names(tflite.ActivationFunctionType)
_OPTIONS = {
    code: getattr(tflite, name)
    for name, code in vars(tflite.BuiltinOptions).items()
    if name.endswith("Options") and hasattr(tflite, name)
}


@dataclass
class Tensor:
    name: str
    shape: list[int]
    dtype: str
    data: Array | None = None
    """The bytes of a constant."""
    scale: float = 0
    """The largest, if it is quantised."""

    @property
    def values(self) -> Array | None:
        return None if self.data is None else self.data.view(self.dtype).reshape(self.shape)


@dataclass
class Operator:
    kind: str
    inputs: list[int]
    outputs: list[int]
    node: tuple[str, str]
    """The name and type that the session shows for it."""
    stored: Any = None
    """Its table in the file, unless it was added."""
    options: Any = None
    activation: str = "NONE"
    axis: int = 0
    """Of a GATHER."""


def _items(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(i) for i in range(getattr(table, f"{field}Length")())]


class Graph:
    def __init__(self, content: bytes) -> None:
        self._content = bytearray(content) + bytes(-len(content) % _ALIGNMENT)
        self._model = tflite.Model.GetRootAs(self._content)
        if self._model.SubgraphsLength() != 1:
            raise UnsupportedError("Arm NN's parser takes only a model with one subgraph")
        self._stored = self._model.Subgraphs(0)
        self._codes = _items(self._model, "OperatorCodes")
        self.tensors = [self._tensor(table) for table in _items(self._stored, "Tensors")]
        self.operators = [self._operator(table) for table in _items(self._stored, "Operators")]
        self.inputs: list[int] = _items(self._stored, "Inputs")
        self.outputs: list[int] = _items(self._stored, "Outputs")

    def _tensor(self, table: Any) -> Tensor:
        buffer, quantisation = self._model.Buffers(table.Buffer()), table.Quantization()
        return Tensor(
            name=(table.Name() or b"").decode(),
            shape=_items(table, "Shape"),
            dtype=_TYPES.get(table.Type(), "unknown").lower(),
            data=buffer.DataAsNumpy() if buffer.DataLength() else None,
            scale=float(np.max(quantisation.ScaleAsNumpy(), initial=0)) if quantisation else 0,
        )

    def _operator(self, table: Any) -> Operator:
        code, options = self._codes[table.OpcodeIndex()], None
        kind = _OPERATORS.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "unknown")
        if (found := table.BuiltinOptions()) and table.BuiltinOptionsType() in _OPTIONS:
            options = _OPTIONS[table.BuiltinOptionsType()]()
            options.Init(found.Bytes, found.Pos)
        outputs = _items(table, "Outputs")
        node = (self.tensors[outputs[0]].name, (code.CustomCode() or b"").decode() or kind)
        activation = _ACTIVATIONS.get(getattr(options, "FusedActivationFunction", int)(), "unknown")
        inputs, axis = _items(table, "Inputs"), getattr(options, "Axis", int)()
        return Operator(kind, inputs, outputs, node, table, options, activation, axis)

    def add_tensor(self, shape: Sequence[int]) -> int:
        self.tensors.append(Tensor("added", list(shape), "float32"))
        return len(self.tensors) - 1

    def add_constant(self, values: Array) -> int:
        data = np.frombuffer(values.tobytes(), np.uint8)
        self.tensors.append(Tensor("added", list(values.shape), values.dtype.name, data))
        return len(self.tensors) - 1

    def unfuse(self, operator: Operator) -> Operator:
        """Make an operator's activation an operator of its own, which the caller has to place."""
        (result,) = operator.outputs
        operator.outputs = [self.add_tensor(self.tensors[result].shape)]
        activation = Operator(operator.activation, operator.outputs, [result], operator.node)
        operator.stored.OutputsAsNumpy()[0] = operator.outputs[0]
        table = operator.options._tab  # The generated classes have no setters.
        self._content[table.Pos + table.Offset(4 + 2 * FUSING[operator.kind])] = 0
        return activation

    def serialised(self) -> bytes:
        """New tables in front of the old file, to which they refer for all that is unchanged."""
        size = len(self._content)
        builder = flatbuffers.Builder(0)
        builder.Prep(_ALIGNMENT, 0)
        builder.CreateByteVector(bytes(self._content))

        def old(table: Any) -> int:
            return int(size - table._tab.Pos)

        def tables(offsets: list[int]) -> int:
            builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                builder.PrependUOffsetTRelative(offset)
            return int(builder.EndVector())

        def numbers(values: list[int]) -> int:
            return int(builder.CreateNumpyVector(np.array(values, "<i4")))

        def new(kind: str, **fields: int) -> int:
            getattr(tflite, f"{kind}Start")(builder)
            for name, value in fields.items():
                getattr(tflite, f"{kind}Add{name}")(builder, value)
            return int(getattr(tflite, f"{kind}End")(builder))

        buffers = [old(table) for table in _items(self._model, "Buffers")]
        tensors = [old(table) for table in _items(self._stored, "Tensors")]
        for added in self.tensors[len(tensors) :]:
            data = {} if added.data is None else {"Data": builder.CreateNumpyVector(added.data)}
            kind = getattr(tflite.TensorType, added.dtype.upper())
            tensors.append(
                new("Tensor", Shape=numbers(added.shape), Type=kind, Buffer=len(buffers))
            )
            buffers.append(new("Buffer", **data))
        codes, operators = [old(table) for table in self._codes], []
        for operator in self.operators:
            if operator.stored:
                operators.append(old(operator.stored))
                continue
            fields = {"Inputs": numbers(operator.inputs), "Outputs": numbers(operator.outputs)}
            if operator.kind in (*FUSING, "GATHER"):  # The parser takes their options for granted.
                options = f"{operator.kind.title()}Options"
                fields["BuiltinOptionsType"] = getattr(tflite.BuiltinOptions, options)
                fields["BuiltinOptions"] = new(
                    options, **({"Axis": operator.axis} if operator.axis else {})
                )
            operators.append(new("Operator", OpcodeIndex=len(codes), **fields))
            code = getattr(tflite.BuiltinOperator, operator.kind)
            codes.append(new("OperatorCode", BuiltinCode=code, DeprecatedBuiltinCode=code))
        graph = new(
            "SubGraph",
            Tensors=tables(tensors),
            Operators=tables(operators),
            Inputs=numbers(self.inputs),
            Outputs=numbers(self.outputs),
        )
        model = new(
            "Model",
            Version=self._model.Version(),
            OperatorCodes=tables(codes),
            Subgraphs=tables([graph]),
            Buffers=tables(buffers),
        )
        builder.Finish(model, b"TFL3")
        return bytes(builder.Output())
