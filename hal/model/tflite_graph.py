"""Editing a TensorFlow Lite graph, and writing it again with other operators and outputs."""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import flatbuffers
import numpy as np
import tflite

from hal.errors import ModelError
from hal.model.skeleton import Operator, Tensor
from hal.model.source import Model
from hal.model.tflite_format import Subgraph, items, stored_data
from hal.tensors import Array

_ALIGNMENT = 16  # Of the weights in a file.
_OPTIONS = {name.upper().removesuffix("OPTIONS"): name for name in vars(tflite.BuiltinOptions)}
# The operators whose class of options isn't named after them.
_SHARED_OPTIONS = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"), "POOL2D"),
    **dict.fromkeys(("MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM"), "REDUCER"),
    "L2_NORMALIZATION": "L2NORM",
}
_SAME_NAME = """ABS ADD CAST CEIL COS DIV ELU EQUAL EXP FLOOR GATHER GELU GREATER HARD_SWISH
LEAKY_RELU LESS LOG LOG_SOFTMAX MUL NEG PAD POW REDUCE_MAX REDUCE_MIN RELU RELU6 RESHAPE ROUND RSQRT
SHAPE SIGN SIN SLICE SOFTMAX SPLIT SQRT SQUARE SQUARED_DIFFERENCE SQUEEZE SUB TANH TILE TRANSPOSE"""
_OTHER_NAMES = {
    "Add": "ADD_N",
    "AveragePool": "AVERAGE_POOL_2D",
    "Cast": "DEQUANTIZE",
    "Concat": "CONCATENATION PACK",
    "Conv": "CONV_2D CONV_3D DEPTHWISE_CONV_2D",
    "ConvTranspose": "TRANSPOSE_CONV",
    "Embedding": "EMBEDDING_LOOKUP",
    "Equal": "NOT_EQUAL",
    "GatherND": "GATHER_ND",
    "Greater": "GREATER_EQUAL",
    "Less": "LESS_EQUAL",
    "MatMul": "BATCH_MATMUL FULLY_CONNECTED",
    "Max": "MAXIMUM",
    "MaxPool": "MAX_POOL_2D",
    "Min": "MINIMUM",
    "Pad": "MIRROR_PAD PADV2 SPACE_TO_BATCH_ND",
    "PRelu": "PRELU",
    "ReduceMean": "MEAN",
    "ReduceSum": "SUM",
    "Reshape": "EXPAND_DIMS",
    "Resize": "RESIZE_BILINEAR",
    "Sigmoid": "LOGISTIC",
    "Slice": "BATCH_TO_SPACE_ND RESIZE_NEAREST_NEIGHBOR STRIDED_SLICE",
    "Split": "SPLIT_V UNPACK",
    "Transpose": "DEPTH_TO_SPACE REVERSE_V2 SPACE_TO_DEPTH",
    "Where": "SELECT SELECT_V2",
}


def _camel(name: str) -> str:
    return name.title().replace("_", "")


class TFLiteGraph(Subgraph):
    """The main graph, all of which may be changed."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content + bytes(-len(content) % _ALIGNMENT))
        self.has_subgraphs = self._model.SubgraphsLength() > 1
        stored = zip(self.operators, items(self._graph, "Operators"), strict=True)
        self._stored = {id(operator): (operator, table) for operator, table in stored}
        self._quantised_like: dict[int, int] = {}
        self.onnx_names = {kind: _camel(kind) for kind in _SAME_NAME.split()}
        self.onnx_names |= {x: name for name, kinds in _OTHER_NAMES.items() for x in kinds.split()}

    @classmethod
    @contextlib.contextmanager
    def reading(cls, model: Model) -> Iterator[Self]:
        """What trips over a malformed node inside is a ModelError: only using a file checks it."""
        content = model.read()
        try:
            yield cls(bytes(content))
        except (
            ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error
        ) as error:  # fmt: skip
            raise ModelError(f"{model.name} has a malformed node ({error!r})") from error

    def add_tensor(self, shape: Sequence[int], like: int) -> int:
        """It has the type and the quantisation of the tensor `like`."""
        index, other = len(self.tensors), self.tensors[like]
        name = f"{other.name}/hal{index}"
        self.tensors.append(replace(other, name=name, shape=list(shape), data=None))
        self._quantised_like[index] = self._quantised_like.get(like, like)
        return index

    def add_constant(self, values: Array) -> int:
        name, data = f"hal{len(self.tensors)}", np.frombuffer(values.tobytes(), np.uint8)
        self.tensors.append(Tensor(name, list(values.shape), values.dtype.name, data))
        return len(self.tensors) - 1

    def _position(self, operator: Operator) -> int:
        return next(at for at, other in enumerate(self.operators) if other is operator)

    def unfuse(self, operator: Operator) -> int:
        (result,) = operator.outputs
        between = self.add_tensor(self.tensors[result].shape, result)
        activation = Operator(operator.activation, [between], [result], operator.node)
        operator.outputs, operator.activation = [between], ""
        self.operators.insert(self._position(operator) + 1, activation)
        return between

    def column(self, indices: int, column: int, user: Operator) -> int:
        *rows, _ = self.tensors[indices].shape
        if (values := self.tensors[indices].values) is not None:
            return self.add_constant(values[..., column])
        inputs = [indices, self.add_constant(np.array([column], np.int32))]
        result = self.add_tensor([*rows, 1], indices)
        picking = Operator("GATHER", inputs, [result], user.node, {"axis": len(rows)})
        self.operators.insert(self._position(user), picking)
        return result

    def serialised(self) -> bytes:
        """New tables in front of the old file, to which they refer for all that is unchanged."""
        writer = _Writer(self._content)
        buffers = [  # Weights that are stored by their offset in the file would move.
            writer.buffer(stored_data(table, self._content)) if table.Size() else writer.old(table)
            for table in items(self._model, "Buffers")
        ]
        stored = list(items(self._graph, "Tensors"))
        tensors = []
        for index, tensor in enumerate(self.tensors):
            if index < len(stored) and tensor.shape == list(items(stored[index], "Shape")):
                tensors.append(writer.old(stored[index]))
                continue
            fields = {
                "Name": writer.CreateString(tensor.name),
                "Shape": writer.numbers(tensor.shape),
            }
            if tensor.scale:
                like = stored[self._quantised_like.get(index, index)]
                fields["Quantization"] = writer.old(like.Quantization())
            kind = getattr(tflite.TensorType, tensor.dtype.upper())
            tensors.append(writer.new("Tensor", Type=kind, Buffer=len(buffers), **fields))
            buffers.append(writer.buffer(tensor.data))
        codes = list(map(writer.old, items(self._model, "OperatorCodes")))
        _, *others = map(writer.old, items(self._model, "Subgraphs"))
        operators = [self._written(writer, operator, codes) for operator in self.operators]
        graph = writer.new(
            "SubGraph",
            Name=writer.CreateString(self._graph.Name() or b"main"),
            Tensors=writer.tables(tensors),
            Operators=writer.tables(operators),
            Inputs=writer.numbers(self.inputs),
            Outputs=writer.numbers(self.outputs),
        )
        model = writer.new(
            "Model",
            Version=self._model.Version(),
            OperatorCodes=writer.tables(codes),
            Subgraphs=writer.tables([graph, *others]),
            Buffers=writer.tables(buffers),
        )
        writer.Finish(model, b"TFL3")
        return bytes(writer.Output())

    def _written(self, writer: "_Writer", operator: Operator, codes: list[int]) -> int:
        _, table = self._stored.get(id(operator), (None, None))
        if table and operator == self._operator(table):
            return writer.old(table)
        name = _SHARED_OPTIONS.get(operator.kind, operator.kind.replace("_", ""))
        ends = {"Inputs": writer.numbers(operator.inputs)}
        ends["Outputs"] = writer.numbers(operator.outputs)
        if (kind := _OPTIONS.get(name)) and (operator.options or name != "RESHAPE"):
            fields = {
                _camel(key): writer.numbers(value) if isinstance(value, list) else value
                for key, value in operator.options.items()
            }
            if operator.activation:
                activation = getattr(tflite.ActivationFunctionType, operator.activation)
                fields["FusedActivationFunction"] = activation
            ends["BuiltinOptionsType"] = getattr(tflite.BuiltinOptions, kind)
            ends["BuiltinOptions"] = writer.new(kind, **fields)
        code = getattr(tflite.BuiltinOperator, operator.kind)
        short = min(code, tflite.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
        codes.append(writer.new("OperatorCode", BuiltinCode=code, DeprecatedBuiltinCode=short))
        return writer.new("Operator", OpcodeIndex=len(codes) - 1, **ends)


class _Writer(flatbuffers.Builder):  # type: ignore[misc]
    """Builds a file backwards, from a copy of another at its end."""

    def __init__(self, content: bytes) -> None:
        super().__init__(0)
        self._size = len(content)
        self.aligned(content)

    def aligned(self, content: bytes) -> int:
        self.Prep(_ALIGNMENT, len(content))
        return int(self.CreateByteVector(content))

    def buffer(self, data: Array | None) -> int:
        return self.new("Buffer", **{} if data is None else {"Data": self.aligned(data.tobytes())})

    def old(self, table: Any) -> int:
        return int(self._size - table._tab.Pos)

    def new(self, kind: str, **fields: Any) -> int:
        getattr(tflite, f"{kind}Start")(self)
        for name, value in fields.items():
            getattr(tflite, f"{kind}Add{name}")(self, value)
        return int(getattr(tflite, f"{kind}End")(self))

    def tables(self, offsets: list[int]) -> int:
        self.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.PrependUOffsetTRelative(offset)
        return int(self.EndVector())

    def numbers(self, values: list[int]) -> int:
        return int(self.CreateNumpyVector(np.array(values, "<i4")))
