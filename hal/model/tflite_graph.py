"""Reading a TensorFlow Lite graph, and writing it again with other operators and outputs."""

import contextlib
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import flatbuffers
import numpy as np
import tflite

from hal.errors import ModelError
from hal.model.skeleton import Operator, Skeleton, Tensor
from hal.model.source import Model
from hal.model.tflite_format import TYPES, enum_names, getters, items, kind_of, options_of
from hal.tensors import Array

_ALIGNMENT = 16  # Of the weights in a file.
_ACTIVATIONS = enum_names(tflite.ActivationFunctionType) | {0: ""}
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


def _read_options(table: Any) -> dict[str, Any]:
    """Numbers and lists of them, by the schema's names."""
    options = {}
    for get in getters(table.__class__) if table else ():
        name, value = get.__name__.removesuffix("AsNumpy"), get(table)
        if not name.endswith(("Length", "IsNone")):
            is_list = name != get.__name__
            key = re.sub("(?<=.)(?=[A-Z])", "_", name).lower()
            options[key] = (value.tolist() if np.ndim(value) else []) if is_list else value
    return options


class TFLiteGraph(Skeleton):
    """The main graph, all of which may be changed."""

    def __init__(self, content: bytes) -> None:
        self._content = content + bytes(-len(content) % _ALIGNMENT)
        self._model = tflite.Model.GetRootAs(self._content)
        self._graph, *self._others = items(self._model, "Subgraphs")
        self._codes = list(items(self._model, "OperatorCodes"))
        self.has_subgraphs = bool(self._others)
        self.tensors = [self._tensor(table) for table in items(self._graph, "Tensors")]
        stored = [(self._operator(table), table) for table in items(self._graph, "Operators")]
        self.operators = [operator for operator, _ in stored]
        self._stored = {id(operator): (operator, table) for operator, table in stored}
        self._quantised_like: dict[int, int] = {}
        self.inputs = list(items(self._graph, "Inputs"))
        self.outputs = list(items(self._graph, "Outputs"))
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

    def _tensor(self, table: Any) -> Tensor:
        buffer, quantisation = self._model.Buffers(table.Buffer()), table.Quantization()
        return Tensor(
            name=(table.Name() or b"").decode(),
            shape=list(items(table, "Shape")),
            dtype=TYPES.get(table.Type(), "unknown"),
            data=buffer.DataAsNumpy() if buffer.DataLength() and not table.Sparsity() else None,
            scale=float(np.max(quantisation.ScaleAsNumpy(), initial=0)) if quantisation else 0,
        )

    def _operator(self, table: Any) -> Operator:
        kind, options = kind_of(self._codes[table.OpcodeIndex()]), _read_options(options_of(table))
        inputs, outputs = list(items(table, "Inputs")), list(items(table, "Outputs"))
        activation = _ACTIVATIONS[options.pop("fused_activation_function", 0)]
        node = (self.tensors[outputs[0]].name, kind)
        return Operator(kind, inputs, outputs, node, options, activation)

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
        buffers = list(map(writer.old, items(self._model, "Buffers")))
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
            data = {} if tensor.data is None else {"Data": writer.aligned(tensor.data.tobytes())}
            buffers.append(writer.new("Buffer", **data))
        codes = list(map(writer.old, self._codes))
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
            Subgraphs=writer.tables([graph, *map(writer.old, self._others)]),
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
