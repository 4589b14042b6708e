"""Edited copies of a model, which show what rounding can do to it. Importing this imports onnx."""

import contextlib
import copy
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper

from hal.model import Model
from hal.model.onnx_format import nested
from hal.model.protos import bodies, free_names
from hal.session.verification.tolerance import FP16

STEPS = ("Cast", "Ceil", "Floor", "Round", "Sign")
COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
SELECTIONS = ("ArgMax", "ArgMin", "TopK")
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_INTEGERS = [getattr(TensorProto, f"{u}INT{bits}") for u in ("", "U") for bits in (8, 16, 32, 64)]
# These only move values about, and so round nothing.
_EXACT = """Abs Clip Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity If
Loop Max MaxPool Min Neg Pad ReduceMax ReduceMin Relu Reshape Slice SpaceToDepth Split Squeeze Tile
TopK Transpose Unsqueeze Where""".split()  # noqa: SIM905
# Kernels approximate these, with an error that doesn't shrink with the result.
_APPROXIMATED = "Cos Elu Erf Gelu Log LogSoftmax Sigmoid Sin Softplus Tanh".split()  # noqa: SIM905
# These round inside their sums, even of whole numbers. Noise on the operand stands for that.
_SUMS = """BatchNormalization Conv ConvTranspose Einsum Gemm GroupNormalization
InstanceNormalization LayerNormalization MatMul""".split()  # noqa: SIM905
# Their error is a share of the largest result, also in bins that are 0 for any input.
_FOURIER = ("DFT", "STFT")
_ABSOLUTE_SHARE = 1 / 16
_UNDERFLOW = 1e-36
_LARGEST_EXACT = 2**16
_FIRST_OPSET_WITH_WHERE = 9


@dataclass(frozen=True)
class Decision:
    """A discontinuous node, whose result can jump for the least change in what enters it."""

    op_type: str
    attributes: dict[str, Any]
    operands: tuple[str, ...]
    """The names under which a probe gives what enters it."""
    outputs: tuple[str, ...]
    exact: bool
    """No arithmetic comes before it, so it has no rounding to magnify."""


def own(name: str) -> str:
    """What a probe calls its own result for a decision that is forced on it."""
    return f"hal:own:{name}"


def given(name: str) -> str:
    """What a probe calls an input: one of the model's, or a forced decision."""
    return f"hal:given:{name}"


def _types(graph: onnx.GraphProto) -> dict[str, int]:
    values = (*graph.input, *graph.value_info, *graph.output)
    return {value.name: value.type.tensor_type.elem_type for value in values}


def _follow_data(graph: onnx.GraphProto, data: set[str]) -> set[str]:
    """With the values computed from these. Arithmetic on shapes and weights is left out."""
    data = set(data)
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and not data.isdisjoint(free_names(node)):
            data.update(filter(None, node.output))
    return data


def _decides(node: onnx.NodeProto, types: dict[str, int]) -> bool:
    if node.domain or not node.input or not all(map(types.get, node.output)):
        return False
    if node.op_type in (*SELECTIONS, "NonMaxSuppression"):
        return True
    if node.op_type == "Cast" and types[node.output[0]] not in (*_INTEGERS, TensorProto.BOOL):
        return False
    return node.op_type in (*STEPS, *COMPARISONS) and any(
        types.get(name) in _FLOATS for name in node.input
    )


class _Noise:
    """Monte Carlo arithmetic: each result is moved at random, by about what rounding could."""

    def __init__(self, level: float) -> None:
        self._level = level
        self._seeds = random.Random(0)
        self._count = 0
        self._nodes: list[onnx.NodeProto] = []

    def _op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        self._count += 1
        name = f"hal:noise:{self._count}"
        self._nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def _random(self, like: str, middle: float, reach: float) -> str:
        seed = float(self._seeds.getrandbits(24))
        return self._op(
            "RandomUniformLike", like, low=middle - reach, high=middle + reach, seed=seed
        )

    def _moved(self, source: str, target: str, dtype: int, op_type: str) -> list[onnx.NodeProto]:
        """`op_type` made the value, or is nothing for an operand of a sum."""
        self._nodes, level, x = [], self._level, source
        if dtype == TensorProto.FLOAT16:
            level, x = max(level, FP16.noise), self._op("Cast", source, to=TensorProto.FLOAT)
        moved = self._op("Mul", x, self._random(x, 1.0, level))
        if op_type in (*_APPROXIMATED, *_FOURIER):
            error = self._random(x, 0.0, level * _ABSOLUTE_SHARE)
            if op_type in _FOURIER:
                error = self._op("Mul", error, self._op("ReduceMax", self._op("Abs", x)))
            moved = self._op("Add", moved, error)
        elif op_type in ("Exp", "Softmax"):  # Kernels underflow at different points.
            moved = self._op("Add", moved, self._random(x, 0.0, _UNDERFLOW))
        elif op_type:  # Small whole numbers are exact, as masks must be.
            size = self._op("Abs", x)
            limit = self._op(
                "Constant", value=onnx.numpy_helper.from_array(np.array(_LARGEST_EXACT, "f"))
            )
            whole = self._op("Min", self._op("Floor", size), limit)
            moved = self._op("Where", self._op("Greater", size, whole), moved, x)
        if dtype == TensorProto.FLOAT16:
            self._op("Cast", moved, to=dtype)
        self._nodes[-1].output[0] = target
        return self._nodes

    def add_to(self, graph: onnx.GraphProto, data: set[str]) -> None:
        data, types, nodes = _follow_data(graph, data), _types(graph), []
        noisy = {n for n, kind in types.items() if kind in (TensorProto.FLOAT, TensorProto.FLOAT16)}
        for node in graph.node:
            for body in bodies(node.attribute):
                self.add_to(body, data | {value.name for value in body.input})
            # Not where both are computed: the product of two masks is exact.
            places = [i for i, name in enumerate(node.input) if name in data and name in noisy]
            if node.op_type in _SUMS and len(places) == 1:
                name, summed = node.input[places[0]], f"hal:summed:{self._count}"
                nodes += self._moved(name, summed, types[name], "")
                node.input[places[0]] = summed
            nodes.append(node)
            is_input = node.op_type == "Identity" and node.input[0] == given(node.output[0])
            for index, name in enumerate(node.output):
                rounds = name in data and (is_input or node.op_type not in _EXACT)
                if rounds and name in noisy:
                    node.output[index] = exact = f"hal:exact:{name}"
                    nodes += self._moved(exact, name, types[name], node.op_type)
        _replace_nodes(graph, nodes)


def _replace_nodes(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    count = len(graph.node)
    graph.node.extend(nodes)
    del graph.node[:count]


def _typed(proto: onnx.ModelProto) -> onnx.ModelProto:
    """With a type for each value that can be given one, and in an opset that has the noise."""
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto)
    if any(not x.domain and x.version < _FIRST_OPSET_WITH_WHERE for x in proto.opset_import):
        with contextlib.suppress(RuntimeError, onnx.version_converter.ConvertError):
            proto = onnx.version_converter.convert_version(proto, _FIRST_OPSET_WITH_WHERE)
    for value in (*proto.graph.value_info, *proto.graph.output):  # They may be stale.
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    return onnx.shape_inference.infer_shapes(proto)


class Probes:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._proto = _typed(model.proto())
        self._inputs = [spec.name for spec in model.description.inputs]
        graph = self._proto.graph
        self._types, data = _types(graph), _follow_data(graph, set(self._inputs))
        unrounded = {"", *self._inputs, *self._weights()}
        for node in graph.node:
            moves = node.op_type in (*_EXACT, "Constant") and not any(bodies(node.attribute))
            if moves and unrounded.issuperset(node.input):
                unrounded.update(node.output)
        self.decisions = [
            Decision(
                node.op_type,
                {item.name: helper.get_attribute_value(item) for item in node.attribute},
                tuple(
                    f"hal:operand:{index}:{node.output[0]}"
                    for index in range(2 if node.op_type in COMPARISONS else 1)
                ),
                tuple(node.output),
                unrounded.issuperset(node.input),
            )
            for node in graph.node
            if _decides(node, self._types) and node.output[0] in data
        ]

    def _declared(self, name: str, like: str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, self._types[like], None)

    def exposing(self, names: Collection[str]) -> onnx.ModelProto:
        """The model itself, with these values as further outputs."""
        proto = self._model.proto()
        proto.graph.output.extend(self._declared(name, name) for name in names)
        return proto

    def forcing(self, decisions: Sequence[Decision], noise: float) -> onnx.ModelProto:
        """It goes on from the decisions that it is given, and gives its own and their operands."""
        proto = copy.deepcopy(self._proto)
        graph, forced = proto.graph, {decision.outputs[0]: decision for decision in decisions}
        nodes = [helper.make_node("Identity", [given(name)], [name]) for name in self._inputs]
        for value in [value for value in graph.input if value.name in self._inputs]:
            graph.value_info.append(value)
            value.name = given(value.name)
        for node in graph.node:
            nodes.append(node)
            if not (decision := forced.get(next(iter(node.output), ""))):
                continue
            for operand, name in zip(node.input, decision.operands, strict=False):
                nodes.append(helper.make_node("Identity", [operand], [name]))
                graph.output.add(name=name)
            for index, name in enumerate(decision.outputs):
                node.output[index] = own(name)
                nodes.append(helper.make_node("Identity", [given(name)], [name]))
                graph.input.append(self._declared(given(name), name))
                graph.output.append(self._declared(own(name), name))
        _replace_nodes(graph, nodes)
        # Where the backend's order can't be seen, it is taken to be the sorted one.
        for node in nested(graph.node):
            if node.op_type == "TopK" and not node.output[0].startswith(own("")):
                for attribute in [item for item in node.attribute if item.name == "sorted"]:
                    attribute.i = 1
        if noise:
            _Noise(noise).add_to(graph, {value.name for value in graph.input} - self._weights())
        return proto

    def _weights(self) -> set[str]:
        return {tensor.name for tensor in self._proto.graph.initializer}
