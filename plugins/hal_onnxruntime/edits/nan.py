"""Keeping NaN from the kernels that hide it, with the core's value-range analysis."""

import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import Array
from hal.plugin.graph import (
    Hazards,
    Marks,
    Splicer,
    attribute,
    dimensions,
    is_float,
    is_used,
    named,
    operand,
    subgraphs,
    take_over,
)
from hal_onnxruntime.edits.checks import FLOAT, Checks
from hal_onnxruntime.edits.loading import stored
from hal_onnxruntime.suspects import EXTREMES, RECURRENT, REFUSING, SCALING, SCATTERS, STEPS

# The runtime's own operators, by one of ONNX's that makes NaN no sooner than they do.
_ALIKE = dict.fromkeys(("FusedConv", "FusedGemm", "FusedMatMul", "NhwcConv"), "MatMul")
_ALIKE |= dict.fromkeys(
    """Attention BiasGelu DynamicQuantizeLSTM DynamicQuantizeMatMul EmbedLayerNormalization FastGelu
    Gelu MatMulIntegerToFloat MatMulNBits MultiHeadAttention QAttention QEmbedLayerNormalization
    QuickGelu RotaryEmbedding SimplifiedLayerNormalization SkipLayerNormalization
    SkipSimplifiedLayerNormalization""".split(),  # noqa: SIM905
    "Gelu",
)
_ALIKE["DequantizeLinear"] = "DequantizeLinear"
_GIVES_NO_FLOATS = re.compile(
    "Arg.*|Equal|Greater.*|Is.*|Less.*|Non.*|Shape|Size|.*Integer|QLinear.*|QuantizeLinear"
)


def _likely_type(node: Any, place: int) -> ir.DataType:
    kind = node.op_type
    if kind == "Cast":
        return ir.DataType(attribute(node, "to"))
    if _GIVES_NO_FLOATS.fullmatch(kind) or (kind == "TopK" and place):
        return ir.DataType.INT64
    if kind == "DynamicQuantizeLinear":
        return FLOAT if place == 1 else ir.DataType.UINT8
    if node.domain or subgraphs(node) or not node.inputs or kind in ("ConstantOfShape", *_ALIKE):
        return FLOAT
    like = node.inputs[-1 if kind in ("CastLike", "OneHot", "Where") else 0]
    return (like and like.dtype) or FLOAT


def _quantises(node: ir.Node) -> bool:
    """Most of the small floats keep NaN."""
    dtype: Any = node.outputs[0].dtype
    return node.op_type == "QuantizeLinear" and bool(dtype.is_integer() or dtype.bitwidth < 8)


def _scales(node: ir.Node) -> bool:
    rounds = node.op_type == "MatMulNBits" and attribute(node, "accuracy_level") == 4
    return rounds or node.op_type in SCALING


def _ranks(node: ir.Node) -> bool:
    """Whether a NaN in its operands can't be put back into its results."""
    if node.op_type == "MaxPool":
        return any(map(is_used, node.outputs[1:]))
    scatters = node.op_type in SCATTERS and attribute(node, "reduction") in ("max", "min")
    return scatters or node.op_type in REFUSING


def _ranked(node: ir.Node) -> list[Any]:
    """The operands whose NaN it hides. Interpolation passes on those of the image."""
    averages = node.op_type == "RoiAlign" and attribute(node, "mode", "avg") == "avg"
    samples = averages or node.op_type in ("DeformConv", "GridSample")
    if samples:
        return [node.inputs[2 if node.op_type == "DeformConv" else 1]]
    return list(filter(is_float, node.inputs))


def _clamps_gates(node: ir.Node) -> bool:
    """The kernels clamp a gate as they add its bias, and in most of the unusual activations."""
    if node.op_type not in RECURRENT or node.domain:
        return False
    usual = {name.lower() for name in attribute(node, "activations", ())} <= {"sigmoid", "tanh"}
    biased = node.op_type != "RNN" and operand(node, 3) is not None
    return biased or not usual or "clip" in node.attributes


def _shows_anyway(node: Any, on_device: bool) -> bool:
    x, y = node.inputs[0], node.outputs[0]
    if node.op_type == "Sign" and x.dtype == FLOAT:
        return not on_device
    # As in a Softmax that is spelt out, where the maximum is only taken from its own operand.
    users = [(user.op_type, *user.inputs) for user in y.consumers()]
    return not y.is_graph_output() and set(users) == {("Sub", x, y)}


def _undefined_rows(b: Splicer, x: ir.Value, nan: ir.Value, axes: list[int]) -> ir.Value:
    """Above zero for the rows of a Softmax that hold NaN or infinity, or only minus infinity."""

    def test(comparison: str, value: ir.Value, bound: float) -> ir.Value:
        return b.Cast(b.op(comparison, value, np.float32(bound)), to=FLOAT)

    spoilt = b.ReduceSum(b.Add(nan, test("Greater", x, Hazards.FINITE)), axes)
    open_places = b.ReduceSum(test("Greater", x, -np.inf), axes)
    return b.Add(spoilt, test("Less", open_places, 0.5))


class NanFlow:
    """For an annotated model. Call `protect`, add any other checks, and `finish`."""

    def __init__(self, checks: Checks, read: Callable[[Any], Array | None] = stored) -> None:
        self.checks = checks
        self.nodes = list(checks.graph.all_nodes())
        self._guessed: list[ir.Value] = []
        self._marked: set[ir.Node] = set()
        self._indexing: set[ir.Node] = set()
        self._passed_on: list[tuple[Any, ir.Value]] = []
        for node in self.nodes:
            self._describe(node)
        for graph in (checks.graph, *checks.graph.subgraphs()):
            self._mark(graph)
        self.hazards = Hazards(checks.graph, read=read)

    def _describe(self, node: ir.Node) -> None:
        if node.op_type in _ALIKE and (node.domain or node.op_type.startswith("Simplified")):
            node.meta["like"] = _ALIKE[node.op_type]
        for place, value in enumerate(node.outputs):
            if value.type is None:  # ONNX's inference ends at the runtime's own operators.
                value.dtype, value.meta["guessed"] = _likely_type(node, place), True
                self._guessed.append(value)

    def _flattens(self, node: ir.Node) -> bool:
        """Before opset 13, these take all axes from theirs on as one."""
        if self.checks.opset >= 13 or node.op_type not in ("Hardmax", "LogSoftmax", "Softmax"):
            return False
        return attribute(node, "axis", 1) not in (-1, len(dimensions(node.inputs[0]) or ()) - 1)

    def _mark(self, graph: ir.Graph) -> None:
        checks, marks, found = self.checks, Marks(list(graph), set(graph.outputs)), {}
        for node in filter(marks.makes_indices, list(graph)):
            self._indexing.add(node)
            if checks.is_reachable(node) and not self._flattens(node) and marks.is_masked(node):
                found[node] = checks.at(node).IsNaN(node.inputs[0])
        self._marked.update(found)
        for mark, problem in marks.carry(checks.at, found):
            checks.guard_sum(mark, 0, 0, problem)
            output = self.checks.graph.outputs[-1]
            output.name = f"{Marks.OUTPUT}_{output.name}"

    def protect(self, also: Collection[str] = ()) -> None:
        """Keep NaN from the CPU's kernels that hide it, and from a device's, which `also` names.

        Each check costs a device a copy, so there all of them are made as early as may be.
        """
        for node in self.nodes:
            if node not in self._marked and self.checks.is_reachable(node):
                self._protect(node, also)
            if node.op_type != "Constant":
                self.hazards.note(node)

    def _protect(self, node: Any, also: Collection[str]) -> None:
        hazards, kind = self.hazards, node.op_type
        operands = list(filter(is_float, node.inputs))
        if not operands:
            return
        if _scales(node) or _quantises(node):
            limit = Hazards.SAFE_MAGNITUDE if _scales(node) else Hazards.NOT_NAN
            for value in operands:
                if value.const_value is not None:
                    continue
                if also or self._can_require(value, node, limit):
                    hazards.require(value, node, limit)
                else:
                    self._check_beside(value, node, limit)
        elif _clamps_gates(node):
            self._protect_gates(node, operands)
        elif _ranks(node) or node in self._indexing:
            for value in filter(self._may_be_nan, _ranked(node)):
                if kind == "NonMaxSuppression" and value is node.inputs[0] and operand(node, 4):
                    self._watch_candidates(node)
                else:
                    self._watch(value, node)
        elif kind in also and kind.endswith("Softmax") and self._may_be_undefined(node):
            self._pass_on(node, operands)
        elif kind in (*EXTREMES, *STEPS, *also) and not _shows_anyway(node, bool(also)):
            doubtful = list(filter(self._may_be_nan, operands))
            if not doubtful:
                return
            if hazards.is_masked(node.outputs[0]) or not (also or self._needs_only_inputs(node)):
                self._pass_on(node, doubtful)
            else:
                for value in doubtful:
                    hazards.require(value, node)

    def _can_require(self, value: ir.Value, node: ir.Node, limit: float) -> bool:
        """Not if a check could land outside the node's subgraph, which may not run."""
        if node.graph is self.checks.graph:
            return True
        inside = all(x.graph is node.graph for x in self.hazards.assumptions(value))
        return inside and self.hazards.range_of(value).within(limit)

    def _check_beside(self, value: ir.Value, node: ir.Node, limit: float) -> None:
        copy = self.checks.at(node).Cast(value, to=FLOAT)
        copy.dtype = FLOAT
        held = "NaN" if limit == Hazards.NOT_NAN else "NaN or too large a number"
        self.checks.bound_size(copy, limit, f"{named(node)} got {held}, which it would hide")

    def _watch(self, value: ir.Value, node: ir.Node, limit: float = Hazards.NOT_NAN) -> None:
        if value.graph is node.graph:
            self.hazards.watch(value, node, limit)
        else:
            self._check_beside(value, node, limit)

    def _watch_candidates(self, node: Any) -> None:
        """A box is never looked at unless one of its scores is over the threshold."""
        b, (boxes, scores, _, _, threshold) = self.checks.at(node), node.inputs

        def count(marks: ir.Value, axis: int) -> ir.Value:
            return b.ReduceSum(b.Cast(marks, to=FLOAT), [axis], keepdims=0)

        over = b.Greater(scores, b.ReduceSum(threshold, keepdims=0))
        both = b.Mul(count(b.IsNaN(boxes), 2), count(over, 1))
        self.checks.guard_sum(both, 0, 0, f"{named(node)} got a box of NaN, which it would hide")

    def _protect_gates(self, node: Any, operands: list[ir.Value]) -> None:
        """Infinities count too, as they cancel to NaN in the sum for a gate."""
        b, lengths = self.checks.at(node), operand(node, 4)
        for value in operands:
            if not (self.hazards.doubtful(value) or self.hazards.assumptions(value)):
                continue
            if value is node.inputs[0] and lengths is not None and self.checks.opset >= 11:
                # The steps beyond a sequence's length are never read.
                count = b.Gather(b.Shape(value), 0)
                steps = b.Range(0, count, 1)
                ends = b.Cast(lengths, to=ir.DataType.INT64)
                read = b.Less(b.Reshape(steps, [0, 1, 1]), b.Reshape(ends, [0, 1]))
                kept = b.Where(read, b.floats(value), np.float32(0))
                self._check_beside(kept, node, Hazards.FINITE)
            elif value.const_value is None:
                self._watch(value, node, Hazards.FINITE)

    def _may_be_nan(self, value: ir.Value) -> bool:
        return self.hazards.range_of(value).nan or bool(self.hazards.assumptions(value))

    def _may_be_undefined(self, softmax: Any) -> bool:
        """A row that is masked whole holds no NaN, and yet it gives one."""
        return self.hazards.range_of(softmax.inputs[0]).infinite

    def _needs_only_inputs(self, node: Any) -> bool:
        """A second MaxPool would slow a network by far more than a check of its image does."""
        x = node.inputs[0]
        usual = node.op_type == "MaxPool" and x.dtype == FLOAT and not self.hazards.range_of(x).nan
        if not (usual and self._can_require(x, node, Hazards.NOT_NAN)):
            return False
        return all(value.is_graph_input() for value in self.hazards.assumptions(x))

    def _pass_on(self, node: Any, operands: list[ir.Value]) -> None:
        """Add minus zero to the result, or NaN wherever the node met one."""
        old, b = node.outputs[0], self.checks.at(node)
        if old.meta.get("guessed") or self._flattens(node):
            for value in operands:
                self._watch(value, node)
            return
        met, *others = (b.Cast(b.IsNaN(x), to=FLOAT) for x in operands)
        met = b.Sum(met, *others) if others else met
        if node.op_type in EXTREMES:
            largest = node.op_type.replace("Min", "Max")
            met = b.Relu(*b.again(node, met, *node.inputs[1:], op_type=largest))
        elif node.op_type.endswith("Softmax"):
            axes = [attribute(node, "axis", -1)]
            met = _undefined_rows(b, b.floats(operands[0]), met, axes)
        nan = b.Cast(b.Sqrt(b.Neg(met)), to=old.dtype)
        self._passed_on.append((old, nan))

    def finish(self) -> None:
        for watch in self.hazards.watches:
            self.checks.bound_size(watch.value, watch.limit, watch.problem)
        for old, nan in self._passed_on:
            uses = list(old.uses())
            take_over(old, self.checks.at(old.producer()).Add(old, nan), uses)
        for value in self._guessed:
            value.type = None
