"""Keeping NaN from the kernels that would make an ordinary number of it, such as most of Relu's.

A plugin goes through its graph in order. For a node whose kernel hides NaN it asks whether an
operand is `doubtful`, and then either writes an exact form or calls `require`.

Checking what comes out of a convolution or a matrix product would undo its fusion with the
activation. So their results count as ordinary, and once a kernel relies on that, their operands
are checked instead. For most networks that leaves one check, of the input.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from hal.errors import UnsupportedError, printable
from hal.graph import spans
from hal.graph.folding import RESHAPES
from hal.graph.nodes import constant, origin
from hal.graph.spans import LARGEST, ORDINARY, Span, is_float

_PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
# If NaN or infinity goes into one of these, one comes out, so the check can be made earlier.
_PASSING_ON = {"Add", "BatchNormalization", "Concat", "Div", "LayerNormalization", "Mul", "Pad"}
_PASSING_ON |= {"ReduceMean", "Sub", "Transpose", *RESHAPES}
# An overflow that goes into one of these comes out again, or makes no difference.
_KEEPING_OVERFLOW = {"Add", "Concat", "Identity", "MaxPool", "Mul", "Pad", "Relu", "Shape", "Slice"}
_KEEPING_OVERFLOW |= {"Split", "Sub", "Transpose", *RESHAPES}
_LARGEST_HALF = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class Watch:
    """A value that must hold no NaN, and no number of a size over `limit`, on any run."""

    value: ir.Value
    limit: float
    problem: str
    """What to tell the caller if it does."""


class Hazards:
    ORDINARY, FINITE, NOT_NAN = ORDINARY, LARGEST, math.inf
    """Limits for `require`."""

    def __init__(self, graph: ir.Graph, fp16: bool = False) -> None:
        """With `fp16`, values are also watched for an overflow that fp32 wouldn't have."""
        self._fp16 = fp16
        self._watches: dict[ir.Value, Watch] = {}
        self._spans: dict[ir.Value, Span] = {}
        # For a node whose span takes something on trust: the values and their limit.
        self._trusted: dict[ir.Node, tuple[list[ir.Value], float]] = {}
        self._relied_on: set[ir.Value] = set()
        if fp16:
            _require_fp16_weights(graph)
            for value in filter(is_float, graph.inputs):
                self._spans[value] = Span(-_LARGEST_HALF, _LARGEST_HALF)
                self._watch_for_overflow(value)

    @property
    def watches(self) -> list[Watch]:
        """The checks that the plugin has to make, once it has been through the graph."""
        return list(self._watches.values())

    def span(self, value: ir.Value) -> Span:
        """What the value can hold, provided that `rely_on` is called for it."""
        if value not in self._spans:
            self._spans[value] = spans.of_source(value)
        return self._spans[value]

    def doubtful(self, value: ir.Value) -> bool:
        """Whether it can hold NaN or infinity."""
        return not self.span(value).within(LARGEST)

    def note(self, node: ir.Node) -> None:
        """Call it for each node in order, after any other call about the node."""
        if results := list(filter(is_float, node.outputs)):
            self._spans.update(dict.fromkeys(results, self._span_of(node)))
        if self._fp16:
            losing = () if node.op_type in _KEEPING_OVERFLOW else filter(None, node.inputs)
            for value in (*losing, *(value for value in results if value.is_graph_output())):
                self._watch_for_overflow(value)

    def _span_of(self, node: ir.Node) -> Span:
        span, unusual = spans.of_result(node, self.span), self._beyond(node, ORDINARY)
        if node.op_type in _PRODUCTS and all(constant(value) is None for value in unusual):
            span, self._trusted[node] = spans.ANY_ORDINARY, (unusual, ORDINARY)
        elif node.op_type == "Mul" and span.infinite and not self._beyond(node, LARGEST):
            # An attention mask of integers times the lowest float, which is small to check.
            span, self._trusted[node] = span.cut_to(LARGEST), (list(node.outputs), LARGEST)
        return span

    def vouch_for(self, value: ir.Value) -> None:
        """The plugin has a check of its own that keeps NaN out of this value."""
        self._spans[value] = self.span(value)._replace(nan=False)

    def _beyond(self, node: ir.Node, limit: float) -> list[ir.Value]:
        return [x for x in filter(None, node.inputs) if not self.span(x).within(limit)]

    def rely_on(self, value: ir.Value, user: ir.Node) -> None:
        """Make the value's span hold, by checking all that it took on trust."""
        pending = [value]
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is None or value in self._relied_on or not is_float(value):
                continue
            self._relied_on.add(value)
            trusted, limit = self._trusted.get(node, ([], 0.0))
            for other in trusted:
                for source in [other] if other is value else self._sources(other, limit):
                    self._watch(source, limit, user)
            pending.extend(filter(None, node.inputs))

    def require(self, value: ir.Value, user: ir.Node, limit: float = NOT_NAN) -> None:
        """Have a run fail if the value holds NaN, or a number beyond the limit."""
        if not self.span(value).within(limit):
            for source in self._sources(value, limit):
                self._watch(source, limit, user)
        self.rely_on(value, user)

    def _sources(self, value: ir.Value, limit: float) -> Iterator[ir.Value]:
        """Where to check: as early as may be, which spares later layers a check of their own."""
        pending = [value]
        while pending:
            value = pending.pop()
            if (span := self.span(value)).within(limit):
                continue
            self._spans[value] = span.cut_to(limit)
            node = value.producer()
            if node is not None and limit == ORDINARY and self._passes_on(node):
                pending.extend(self._beyond(node, limit))
            else:
                yield value

    def _passes_on(self, node: ir.Node) -> bool:
        unusual = self._beyond(node, ORDINARY)
        return (
            node.op_type in _PASSING_ON
            and (node.op_type != "Mul" or len(unusual) < 2)
            and all(constant(value) is None for value in unusual)
            and spans.of_result(node, lambda x: self.span(x).cut_to(ORDINARY)).within(ORDINARY)
        )

    def _watch(self, value: ir.Value, limit: float, user: ir.Node) -> None:
        beyond = f"NaN, infinity or a number beyond {limit:.2g}"
        held = {math.inf: "NaN", LARGEST: "NaN or infinity"}.get(limit, beyond)
        self._keep(Watch(value, limit, f"{_place(value)} {held}, which {_named(user)} would hide"))

    def _watch_for_overflow(self, value: ir.Value) -> None:
        if is_float(value) and constant(value) is None and not self.doubtful(value):
            problem = f"{_place(value)} NaN or a number that overflows fp16: run it in fp32"
            self._keep(Watch(value, _LARGEST_HALF, problem))

    def _keep(self, watch: Watch) -> None:
        if watch.value not in self._watches or watch.limit < self._watches[watch.value].limit:
            self._watches[watch.value] = watch


def _named(node: ir.Node) -> str:
    return f"node {origin(node).name!r} ({origin(node).op_type})"


def _place(value: ir.Value) -> str:
    maker = value.producer()
    return f"{_named(maker)} gave" if maker else f"{value.name!r} holds"


def _require_fp16_weights(graph: ir.Graph) -> None:
    for value in filter(is_float, graph.initializers.values()):
        sizes = np.abs(np.asarray(constant(value)))
        if (largest := sizes.max(initial=0, where=np.isfinite(sizes))) > _LARGEST_HALF:
            problem = f"{value.name!r} holds {largest:g}, which fp16 can't: run the model in fp32"
            raise UnsupportedError(printable(problem))
