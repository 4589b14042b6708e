"""Letting a model mask an index that was made from NaN, as it does for a padded row.

An index can't be NaN. So a mark goes along with it: a float tensor of its shape, which is above
zero where the index came from NaN. Only the marks that the model's masks leave are an error.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.graph.building.builder import Builder
from hal.graph.building.draft import Draft, Names
from hal.graph.nodes import (
    RESHAPES,
    SHAPES,
    Origin,
    attribute,
    dimensions,
    is_float,
    named,
    origin,
    reads,
    subgraphs,
)
from hal.model.guards import Guard

_FLOAT = ir.DataType.FLOAT
_ZERO = np.array(0, np.float32)
_SELECTING = {"Compress", "Gather", "GatherElements", "GatherND", "Slice", "Split"}
_MOVING = {*_SELECTING, *RESHAPES, "Expand", "Identity", "Tile", "Transpose"}
_ELEMENTWISE = {"Abs", "Add", "Cast", "CastLike", "Clip", "Div", "Equal", "Greater", "Less", "Max"}
_ELEMENTWISE |= {"GreaterOrEqual", "LessOrEqual", "Min", "Mod", "Neg", "Not", "Or", "Sub", "Xor"}


def _looks_up(node: ir.Node) -> bool:
    """Whether each of its indices is known to give its own part of the result."""
    if node.op_type == "Gather":
        return attribute(node, "axis", 0) == 0 and bool(dimensions(node.inputs[0]))
    return node.op_type == "GatherElements"


def _carries(node: ir.Node, place: int) -> bool:
    if node.domain:
        return False
    if node.op_type in _MOVING:
        return place == 0 or (place == 1 and _looks_up(node))
    return node.op_type in (*_ELEMENTWISE, "And", "Concat", "Mul", "Where")


def _masks(node: Any, place: int) -> bool:
    if node.op_type in ("And", "Mul"):
        stored = node.inputs[1 - place].const_value
        return stored is None or stored.size > 1
    return place > 0 if node.op_type == "Where" else place == 0 and node.op_type in _SELECTING


def _readers(value: ir.Value) -> list[tuple[ir.Node, int]]:
    return [use for use in value.uses() if use.node.op_type not in SHAPES]


class Marks:
    """Follows an index that was made from NaN, to tell whether the model masks it in the end."""

    OUTPUT = "hal:unmasked_nan"
    """How the name of an output starts that holds marks, which `Hazards` goes by."""

    def __init__(self, nodes: Sequence[ir.Node], outputs: Collection[ir.Value]) -> None:
        """`nodes` are those of one graph, in order."""
        self._nodes = list(nodes)
        self._marks: dict[ir.Value, ir.Value] = {}
        # The values from which every way to an output leads through a mask.
        self._maskable: set[ir.Value] = set()
        for value in (value for node in reversed(self._nodes) for value in node.outputs):
            if value not in outputs and all(
                user.graph is value.graph
                and _carries(user, place)
                and (_masks(user, place) or self._maskable.issuperset(user.outputs))
                for user, place in _readers(value)
            ):
                self._maskable.add(value)
        self._sizes: set[ir.Value] = set()
        for node in self._nodes:
            given = (value for value in reads(node) if value.const_value is None)
            if node.op_type in SHAPES or (node.inputs and self._sizes.issuperset(given)):
                self._sizes.update(node.outputs)

    def makes_indices(self, node: ir.Node) -> bool:
        """Whether it makes indices or integers, in which a NaN can't show, of data in floats."""
        x = node.inputs[0] if node.inputs and not node.domain else None
        if not is_float(x) or x in self._sizes or "refusal" in node.meta:
            return False
        if node.op_type in ("Cast", "CastLike"):
            return (dtype := node.outputs[0].dtype) is not None and dtype.is_integer()
        return node.op_type in ("ArgMax", "ArgMin", "Hardmax", "TopK")

    def is_masked(self, node: ir.Node) -> bool:
        """Whether it makes indices that the model masks."""
        return self.makes_indices(node) and any(
            _readers(value) and value in self._maskable for value in node.outputs
        )

    def carry(
        self, maker: Callable[[ir.Node], Builder], found: dict[ir.Node, ir.Value]
    ) -> list[tuple[ir.Value, str]]:
        """Give the marks that must be zero, each with what to tell the caller if not.

        `found` has, for each node that `is_masked`, whether each item of its operand is NaN.
        """
        left, causes = [], dict[ir.Value | None, str]()
        for node in self._nodes:
            marked = [value for value in node.inputs if value in self._marks]
            if node in found:
                cause = f"{named(node)} got NaN, which it would hide and the model doesn't mask"
                marks = self._started(maker(node), node, found[node])
            elif marked and node.op_type not in SHAPES:
                cause, marks = causes[marked[0]], self._carried(maker(node), node)
            else:
                continue
            for value, mark in zip(node.outputs, marks, strict=True):
                if value in self._maskable:
                    self._marks[value], causes[value] = mark, cause
                else:
                    left.append((mark, cause))
        return left

    def _started(self, b: Builder, node: Any, is_nan: ir.Value) -> list[ir.Value]:
        mark = b.Cast(is_nan, to=_FLOAT)
        if node.op_type.startswith("Cast"):
            return [self._summed(b, node, [mark, *self._marks_among(node)])]
        picks = node.op_type.startswith("Arg")
        axes = np.array([attribute(node, "axis", 0 if picks else -1)])
        rows = b.ReduceSum(mark, axes, keepdims=attribute(node, "keepdims", 1))
        return [rows] if picks else [self._summed(b, node, [rows])] * len(node.outputs)

    def _carried(self, b: Builder, node: Any) -> list[ir.Value]:
        first, *others = node.inputs
        if node.op_type == "Concat":
            return b.again(node, *(self._whole(b, value) for value in node.inputs))
        if node.op_type in _MOVING:
            moved = b.again(node, self._marks[first], *others) if first in self._marks else []
            if not others or others[0] not in self._marks:
                return moved
            return [self._summed(b, node, [*moved, self._looked_up(b, node)])]
        if node.op_type == "Where":
            chosen = b.Where(first, *(self._marks.get(x, _ZERO) for x in others))
            terms = [chosen, self._marks[first]] if first in self._marks else [chosen]
        elif node.op_type in ("And", "Mul"):
            pairs = [(first, others[0]), (others[0], first)]
            terms = [
                b.Mul(self._marks[value], self._keeps(b, other))
                for value, other in pairs
                if value in self._marks
            ]
        else:
            terms = self._marks_among(node)
        return [self._summed(b, node, terms)]

    def _marks_among(self, node: ir.Node) -> list[ir.Value]:
        return [self._marks[value] for value in node.inputs if value and value in self._marks]

    def _looked_up(self, b: Builder, node: Any) -> ir.Value:
        mark, more = self._marks[node.inputs[1]], len(dimensions(node.inputs[0]) or ()) - 1
        if node.op_type != "Gather" or not more:
            return mark
        shape = b.Concat(b.Shape(mark), np.ones(more, np.int64), axis=0)
        return b.Reshape(mark, shape)

    def _keeps(self, b: Builder, factor: ir.Value) -> ir.Value:
        """Zero only where the factor is truly zero."""
        size = b.Abs(b.Cast(factor, to=_FLOAT))
        kept = b.Cast(b.Greater(size, _ZERO), to=_FLOAT)
        return b.Add(kept, self._marks[factor]) if factor in self._marks else kept

    def _whole(self, b: Builder, value: ir.Value) -> ir.Value:
        return self._marks.get(value) or b.Expand(_ZERO, b.Shape(value))

    def _summed(self, b: Builder, node: ir.Node, terms: list[ir.Value]) -> ir.Value:
        total = terms[0]
        for term in terms[1:]:
            total = b.Add(total, term)
        return b.Expand(total, b.Shape(node.outputs[0]))


def add_marks(draft: Draft) -> list[Guard]:
    """Keep NaN from the nodes whose indices are masked, and guard an output of the marks left."""
    marks = Marks(draft.nodes, set(draft.outputs.values()))
    b, found, cleaned = Builder(), {}, {}
    for node in draft.nodes:
        b.origin = origin(node)
        if marks.is_masked(node):
            found[node] = b.IsNaN(node.inputs[0])
            cleaned[node] = b.Where(found[node], 0, node.inputs[0])
        b.add(node)

    def maker(node: ir.Node) -> Builder:
        b.origin = origin(node)
        return b

    names, guards = Names(draft.outputs), []
    for mark, problem in marks.carry(maker, found):
        name = names.fresh(Marks.OUTPUT)
        draft.outputs[name] = b.ReduceSum(b.Reshape(mark, [-1]), [0])
        draft.origins[name] = b.origin or Origin(-1, name, "ReduceSum")
        guards.append(Guard(name, 0, 0, problem))
    for node, operand in cleaned.items():
        node.replace_input_with(0, operand)
    draft.nodes = b.nodes
    return guards


def masked_values(graph: ir.Graph) -> set[ir.Value]:
    """What marks are computed from, and floats that reach the outputs only through a Where."""
    found: set[ir.Value] = set()
    pending = [value for value in graph.outputs if (value.name or "").startswith(Marks.OUTPUT)]
    while pending:
        if (value := pending.pop()) not in found and (node := value.producer()):
            found.add(value)
            pending += filter(None, node.inputs)
            pending += [result for body in subgraphs(node) for result in body.outputs]
    chosen_from: set[ir.Value] = set()
    for value in (value for node in reversed(graph) for value in filter(is_float, node.outputs)):
        if not value.is_graph_output() and all(
            (user.op_type == "Where" and place) or chosen_from.issuperset(user.outputs)
            for user, place in _readers(value)
        ):
            chosen_from.add(value)
    return found | chosen_from
