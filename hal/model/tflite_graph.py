"""Editing a TensorFlow Lite graph, and writing it again with other operators and outputs."""

import contextlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import flatbuffers
import numpy as np
import tflite

from hal.errors import ModelError
from hal.model.skeleton import Operator, Tensor
from hal.model.source import Model
from hal.model.tflite_format import Subgraph, items, name_of, stored_data
from hal.tensors import Array

_VERSION = 3  # Of the schema.
_ALIGNMENT = 16  # Of the weights in a file.
_OPTIONS = {name.upper().removesuffix("OPTIONS"): name for name in vars(tflite.BuiltinOptions)}
# The operators whose class of options isn't named after them.
_SHARED_OPTIONS = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"), "POOL2D"),
    **dict.fromkeys(("MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM"), "REDUCER"),
    "L2_NORMALIZATION": "L2NORM",
    "RANDOM_UNIFORM": "RANDOM",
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
    """The main graph as a `Skeleton`, all of which may be changed."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content + bytes(-len(content) % _ALIGNMENT))
        self.has_subgraphs = self._model.SubgraphsLength() > 1
        self.has_variables = any(x.IsVariable() for x in items(self._graph, "Tensors"))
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

    @staticmethod
    def blank() -> bytes:
        """A model with nothing in it, to add to."""
        writer = _Writer(b"", None)
        return writer.file([writer.subgraph([], [], [], [])], {})

    def add_tensor(self, shape: Sequence[int], like: int) -> int:
        """It has the type and the quantisation of the tensor `like`."""
        index, other = len(self.tensors), self.tensors[like]
        name = f"{other.name}/hal{index}"
        self.tensors.append(replace(other, name=name, shape=list(shape), data=None, free_axes=()))
        self._quantised_like[index] = self._quantised_like.get(like, like)
        return index

    def add_constant(self, values: Array) -> int:
        """Add a constant tensor, and give its number."""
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

    def reshaped(self, index: int, shape: list[int], user: Operator) -> int:
        """Add a tensor that is another in this shape, with -1 for any size, before `user`."""
        inputs = [index, self.add_constant(np.array(shape, np.int32))]
        result = self.add_tensor(list(map(abs, shape)), index)
        self.operators.insert(
            self._position(user), Operator("RESHAPE", inputs, [result], user.node)
        )
        return result

    def total(self, index: int, user: Operator) -> int:
        """Add a tensor that has the sum of another's values, and is computed before `user`."""
        if not (rank := len(self.tensors[index].shape)):
            return index
        inputs = [index, self.add_constant(np.arange(rank, dtype=np.int32))]
        result, node = self.add_tensor([1] * rank, index), (f"{user.node[0]}/guard", "SUM")
        summing = Operator("SUM", inputs, [result], node, {"keep_dims": True})
        self.operators.insert(self._position(user), summing)
        return result

    def serialised(self, metadata: Mapping[str, str] | None = None) -> bytes:
        """New tables in front of the old file, to which they refer for all that is unchanged.

        It has no signatures, and no metadata but this.
        """
        writer = _Writer(self._content, self._model)
        tensors = self._tensors(writer)
        operators = [self._written(writer, x, range(len(tensors))) for x in self.operators]
        _, *others = map(writer.old, items(self._model, "Subgraphs"))
        main = writer.subgraph(tensors, operators, self.inputs, self.outputs)
        return writer.file([main, *others], metadata or {})

    def with_main(self, number: int, unused: set[int]) -> bytes:
        """The stored file with this subgraph as its main one, and the `unused` ones emptied."""
        writer = _Writer(self._content, self._model)
        stored = list(map(writer.old, items(self._model, "Subgraphs")))
        # The rest keep their numbers, by which loops and branches refer to them.
        last = max({*range(len(stored))} - unused, default=0)
        empty = writer.subgraph([], [], [], [])
        others = [empty if at in unused else stored[at] for at in range(1, last + 1)]
        return writer.file([stored[number], *others], {})

    def serialised_by_operator(
        self, metadata: Mapping[str, str] | None = None
    ) -> tuple[bytes, list[dict[str, Any]]]:
        """A model with a subgraph for each operator, and each one's `node`, `inputs` and `outputs`.

        Those two have the numbers of this graph's tensors, and are the subgraph's first ones. An
        operator that decodes weights goes with those that use them. The graph has no subgraphs.
        """
        writer, steps, subgraphs = _Writer(self._content, self._model), [], []
        tensors, computed = self._tensors(writer), set(self.inputs)
        decoding: dict[int, list[Operator]] = {}
        for operator in self.operators:
            piece = [x for index in dict.fromkeys(operator.inputs) for x in decoding.get(index, ())]
            piece.append(operator)
            inputs = list(dict.fromkeys(x for x in operator.inputs if x in computed))
            decodes = operator.kind in ("DENSIFY", "DEQUANTIZE") and not inputs
            if decodes and operator.outputs[0] not in self.outputs:
                decoding[operator.outputs[0]] = piece
                continue
            computed.update(outputs := [x for x in operator.outputs if x >= 0])
            used = [*inputs, *outputs, *(x for each in piece for x in each.inputs + each.outputs)]
            places = {x: at for at, x in enumerate(dict.fromkeys(x for x in used if x >= 0))}
            operators = [self._written(writer, each, places) for each in piece]
            ends = ([places[x] for x in side] for side in (inputs, outputs))
            subgraphs.append(writer.subgraph([tensors[x] for x in places], operators, *ends))
            steps.append({"node": operator.node, "inputs": inputs, "outputs": outputs})
        return writer.file(subgraphs, metadata or {}), steps

    def _tensors(self, writer: "_Writer") -> list[int]:
        stored = list(items(self._graph, "Tensors"))
        tensors = []
        for index, tensor in enumerate(self.tensors):
            old = stored[index] if index < len(stored) else None
            if old and (tensor.name, tensor.shape) == (name_of(old), list(items(old, "Shape"))):
                tensors.append(writer.old(old))
                continue
            fields = {
                "Name": writer.CreateString(tensor.name),
                "Shape": writer.numbers(tensor.shape),
                "Buffer": writer.buffer(tensor.data),
            }
            if tensor.scale and (like := self._quantised_like.get(index, index)) < len(stored):
                fields["Quantization"] = writer.old(stored[like].Quantization())
            elif tensor.scale:
                fields["Quantization"] = writer.new(
                    "QuantizationParameters",
                    Scale=writer.CreateNumpyVector(np.array([tensor.scale], "<f4")),
                    ZeroPoint=writer.CreateNumpyVector(np.array([tensor.zero_point], "<i8")),
                )
            if tensor.free_axes:
                sizes = [-1 if at in tensor.free_axes else n for at, n in enumerate(tensor.shape)]
                fields["ShapeSignature"] = writer.numbers(sizes)
            kind = getattr(tflite.TensorType, tensor.dtype.upper())
            tensors.append(writer.new("Tensor", Type=kind, **fields))
        return tensors

    def _written(
        self, writer: "_Writer", operator: Operator, places: Mapping[int, int] | range
    ) -> int:
        """`places` has the number that each tensor gets."""
        sides = {"inputs": operator.inputs, "outputs": operator.outputs}
        ends = {
            name.title(): writer.numbers([x if x < 0 else places[x] for x in side])
            for name, side in sides.items()
        }
        _, table = self._stored.get(id(operator), (None, None))
        if table and operator == replace(self._operator(table), **sides):  # type: ignore[arg-type]
            return writer.rewired(table, ends)
        name = _SHARED_OPTIONS.get(operator.kind, operator.kind.replace("_", ""))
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
        code = getattr(tflite.BuiltinOperator, operator.kind, tflite.BuiltinOperator.CUSTOM)
        short = min(code, tflite.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
        fields = {"BuiltinCode": code, "DeprecatedBuiltinCode": short}
        if code == tflite.BuiltinOperator.CUSTOM:
            fields["CustomCode"] = writer.CreateString(operator.kind)
        writer.codes.append(writer.new("OperatorCode", **fields))
        return writer.new("Operator", OpcodeIndex=len(writer.codes) - 1, **ends)


class _Writer(flatbuffers.Builder):  # type: ignore[misc]
    """Builds a file backwards, from a copy of another at its end."""

    def __init__(self, content: bytes, model: Any) -> None:
        super().__init__(0)
        self._size, self._version = len(content), model.Version() if model else _VERSION
        self.aligned(content)
        self.codes = list(map(self.old, items(model, "OperatorCodes"))) if model else []
        self._buffers: list[int] = []
        for table in items(model, "Buffers") if model else ():
            if table.Size():  # Weights that are stored by their offset in the file would move.
                self.buffer(stored_data(table, content))
            else:
                self._buffers.append(self.old(table))
        if not self._buffers:
            self.buffer(None)  # The first stands for no data.

    def aligned(self, content: bytes) -> int:
        self.Prep(_ALIGNMENT, len(content))
        return int(self.CreateByteVector(content))

    def buffer(self, data: Array | None) -> int:
        """Gives the new buffer's number."""
        fields = {} if data is None else {"Data": self.aligned(data.tobytes())}
        self._buffers.append(self.new("Buffer", **fields))
        return len(self._buffers) - 1

    def old(self, table: Any) -> int:
        return int(self._size - getattr(table, "_tab", table).Pos)

    def rewired(self, operator: Any, fields: dict[str, int]) -> int:
        """An old operator, with other `Inputs` and `Outputs`."""
        for name in ("BuiltinOptions", "BuiltinOptions2"):
            if options := getattr(operator, name)():
                fields[name] = self.old(options)
                fields[f"{name}Type"] = getattr(operator, f"{name}Type")()
        if operator.CustomOptionsLength():
            fields["CustomOptions"] = self.aligned(operator.CustomOptionsAsNumpy().tobytes())
        if operator.IntermediatesLength():
            fields["Intermediates"] = self.numbers(list(items(operator, "Intermediates")))
        return self.new("Operator", OpcodeIndex=operator.OpcodeIndex(), **fields)

    def subgraph(
        self, tensors: list[int], operators: list[int], inputs: list[int], outputs: list[int]
    ) -> int:
        return self.new(
            "SubGraph",
            Name=self.CreateString("main"),
            Tensors=self.tables(tensors),
            Operators=self.tables(operators),
            Inputs=self.numbers(inputs),
            Outputs=self.numbers(outputs),
        )

    def file(self, subgraphs: list[int], metadata: Mapping[str, str]) -> bytes:
        entries = []
        for name, text in metadata.items():
            buffer = self.buffer(np.frombuffer(text.encode(), np.uint8))
            entries.append(self.new("Metadata", Name=self.CreateString(name), Buffer=buffer))
        model = self.new(
            "Model",
            Version=self._version,
            OperatorCodes=self.tables(self.codes),
            Subgraphs=self.tables(subgraphs),
            Buffers=self.tables(self._buffers),
            Metadata=self.tables(entries),
        )
        self.Finish(model, b"TFL3")
        return bytes(self.Output())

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
