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

import onnx_ir as ir

from hal.graph import spans
from hal.graph.folding import RESHAPES
from hal.graph.nodes import constant, origin
from hal.graph.spans import LARGEST, ORDINARY, Span, is_float

_PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
# If NaN or infinity goes into one of these, one comes out, so the check can be made earlier.
_PASSING_ON = {"Add", "BatchNormalization", "Concat", "Div", "LayerNormalization", "Mul", "Pad"}
_PASSING_ON |= {"ReduceMean", "Sub", "Transpose", *RESHAPES}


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

    def __init__(self) -> None:
        self._watches: dict[ir.Value, Watch] = {}
        self._spans: dict[ir.Value, Span] = {}
        # For a node whose span takes something on trust: the values and their limit.
        self._trusted: dict[ir.Node, tuple[list[ir.Value], float]] = {}
        self._relied_on: set[ir.Value] = set()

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
        results = list(filter(is_float, node.outputs))
        if not results:
            return
        span, unusual = spans.of_result(node, self.span), self._beyond(node, ORDINARY)
        if node.op_type in _PRODUCTS and all(constant(value) is None for value in unusual):
            span, self._trusted[node] = spans.ANY_ORDINARY, (unusual, ORDINARY)
        elif node.op_type == "Mul" and span.infinite and not self._beyond(node, LARGEST):
            # An attention mask of integers times the lowest float, which is small to check.
            span, self._trusted[node] = span.cut_to(LARGEST), (results, LARGEST)
        self._spans.update(dict.fromkeys(results, span))

    def vouch_for(self, value: ir.Value, limit: float = NOT_NAN) -> None:
        """The plugin has a check of its own that keeps this value within the limit."""
        self._spans[value] = self.span(value).cut_to(limit)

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
        if value in self._watches and self._watches[value].limit <= limit:
            return
        held = {math.inf: "NaN", LARGEST: "NaN or infinity"}.get(
            limit, f"NaN, infinity or a number beyond {limit:.2g}"
        )
        if maker := value.producer():
            where = f"node {origin(maker).name!r} ({origin(maker).op_type}) gave"
        else:
            where = f"{value.name!r} holds"
        hider = f"node {origin(user).name!r} ({origin(user).op_type})"
        self._watches[value] = Watch(value, limit, f"{where} {held}, which {hider} would hide")
