"""Keeping NaN from the kernels that would make a finite number of it, such as most of Relu's.

A plugin goes through its graph in order. For a node whose kernel hides NaN it asks whether an
operand is `doubtful`, and then either writes an exact form or calls `require`.

Checking what comes out of a convolution or a matrix product would undo its fusion with the
activation. So their results are assumed to be within SAFE_MAGNITUDE, and once a kernel relies on
that, their operands are checked instead. For most networks that leaves one check, of the input.
The assumption ends where `growth` finds that weights could make such numbers overflow.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from hal.errors import UnsupportedError, printable
from hal.graph.analysis import masking, ranges
from hal.graph.analysis.growth import Growth
from hal.graph.analysis.ranges import LARGEST, SAFE_MAGNITUDE, ValueRange
from hal.graph.nodes import PRODUCTS, RESHAPES, constant, is_float, named
from hal.tensors import Array

# If NaN or infinity goes into one of these, one comes out, so the check can be made earlier.
_PASSING_ON = {"Add", "BatchNormalization", "Concat", "Div", "LayerNormalization", "Mul", "Pad"}
_PASSING_ON |= {"ReduceMean", "Sub", "Transpose", *RESHAPES}
# An overflow that goes into one of these comes out again, or makes no difference.
_KEEPING_OVERFLOW = {"Add", "Concat", "Identity", "MaxPool", "Mul", "Pad", "Relu", "Shape", "Slice"}
_KEEPING_OVERFLOW |= {"Split", "Sub", "Transpose", *RESHAPES}
_LARGEST_HALF = float(np.finfo(np.float16).max)
_Step = tuple[ir.Value, float, bool]
"""A value, the limit that it is to stay within, and whether it is itself checked for that."""
_GROWING = {*PRODUCTS, "Add", "AveragePool", "Div", "GlobalAveragePool", "LayerNormalization"}
_GROWING |= {"Mul", "PRelu", "Sub"}
# NaN or infinity in an operand leaves one of them in the result. A divisor is the exception.
_SHOWING = {*_GROWING, *RESHAPES, "Abs", "BatchNormalization", "Concat", "Expand", "Gelu", "Log"}
_SHOWING |= {"HardSwish", "Identity", "InstanceNormalization", "LeakyRelu", "Neg", "Pad", "Sqrt"}
_SHOWING |= {"Cast", "ReduceMean", "ReduceSum", "Tile", "Transpose"}


@dataclass(frozen=True)
class RangeCheck:
    """A value that must hold no NaN, and no number of a size over `limit`, on any run."""

    value: ir.Value
    limit: float
    problem: str
    """What to tell the caller if it does."""


class Hazards:
    """Works out which values to check, so that no NaN reaches a kernel that would hide it.

    Go through the nodes in order. Call `require` for each operand of such a kernel, and then
    `note` for every node. `watches` then has the checks. `add_guards` does all this in one call.
    """

    SAFE_MAGNITUDE, FINITE, NOT_NAN = SAFE_MAGNITUDE, LARGEST, math.inf
    """Limits for `require`."""

    def __init__(
        self,
        graph: ir.Graph,
        fp16: bool = False,
        read: Callable[[ir.Value], Array | None] = constant,
    ) -> None:
        """With `fp16`, values are also watched for an overflow that fp32 wouldn't have.

        `read` gives a constant's numbers. One that it doesn't give may hold anything.
        """
        self._fp16 = fp16
        self._read = read
        self._growth = Growth(self.range_of, read)
        self._masked = masking.masked_values(graph)
        self._overflowing: set[ir.Node] = set()
        self._watches: dict[ir.Value, RangeCheck] = {}
        self._ranges: dict[ir.Value, ValueRange] = {}
        # For a node whose range rests on an assumption: the values and their limit.
        self._trusted: dict[ir.Node, tuple[list[ir.Value], float]] = {}
        self._relied_on: set[ir.Value] = set()
        if fp16:
            _require_fp16_weights(graph)
            for value in filter(is_float, graph.inputs):
                self._ranges[value] = ValueRange(-_LARGEST_HALF, _LARGEST_HALF)
                self._watch_for_overflow(value)

    @property
    def watches(self) -> list[RangeCheck]:
        """The checks that the plugin has to make, once it has been through the graph."""
        return list(self._watches.values())

    def range_of(self, value: ir.Value) -> ValueRange:
        """What the value can hold, provided that `rely_on` is called for it."""
        if value not in self._ranges:
            self._ranges[value] = ranges.of_source(value, self._read)
        return self._ranges[value]

    def doubtful(self, value: ir.Value) -> bool:
        """Whether it can hold NaN or infinity."""
        return not self.range_of(value).within(LARGEST)

    def is_masked(self, value: ir.Value) -> bool:
        """Whether the model may yet mask a NaN in it. If so, pass that on: don't refuse it."""
        return value in self._masked

    def note(self, node: ir.Node) -> None:
        """Call it for each node in order, after any other call about the node."""
        if results := list(filter(is_float, node.outputs)):
            self._ranges.update(dict.fromkeys(results, self._result_range(node)))
        if self._fp16:
            losing = () if node.op_type in _KEEPING_OVERFLOW else filter(None, node.inputs)
            for value in (*losing, *(value for value in results if value.is_graph_output())):
                self._watch_for_overflow(value)

    def _result_range(self, node: ir.Node) -> ValueRange:
        bounds, unsafe = ranges.of_result(node, self.range_of), self._beyond(node, SAFE_MAGNITUDE)
        if ranges.operator_of(node) in PRODUCTS and self._can_check(unsafe, node):
            bounds, self._trusted[node] = ranges.ANY_SAFE, (unsafe, SAFE_MAGNITUDE)
        elif node.op_type == "Mul" and bounds.infinite and not self._beyond(node, LARGEST):
            # An attention mask of integers times the lowest float, which is small to check.
            bounds, self._trusted[node] = bounds.cut_to(LARGEST), (list(node.outputs), LARGEST)
        if overflowed := self._growth.note(node, bounds):
            self._overflowing.add(node)
            if bounds.within(SAFE_MAGNITUDE):
                self._trusted.pop(node, None)
                return overflowed
        return bounds

    def _can_check(self, operands: list[ir.Value], node: ir.Node) -> bool:
        """Not weights, and not for a NaN that arises in a row which the model goes on to mask."""
        if any(value.const_value is not None for value in operands):
            return False
        steps = (step for value in operands for step in self._trace(value, SAFE_MAGNITUDE))
        arises = (checked and not value.is_graph_input() for value, _, checked in steps)
        return not (self.is_masked(node.outputs[0]) and any(arises))

    def assume_not_nan(self, value: ir.Value) -> None:
        """The plugin has a check of its own that keeps NaN out of this value."""
        self._ranges[value] = self.range_of(value)._replace(nan=False)

    def _beyond(self, node: ir.Node, limit: float) -> list[ir.Value]:
        return [x for x in filter(None, node.inputs) if not self.range_of(x).within(limit)]

    def assumptions(self, value: ir.Value) -> list[ir.Value]:
        """The values that `rely_on` would start to watch."""
        return [x for x, _, checked in self._trust(value, set(self._relied_on)) if checked]

    def rely_on(self, value: ir.Value, user: ir.Node) -> None:
        """Make the value's range hold, by checking all that it assumed."""
        self._enforce(self._trust(value, self._relied_on), user)

    def require(self, value: ir.Value, user: ir.Node, limit: float = NOT_NAN) -> None:
        """Have a run fail if the value holds NaN, or a number beyond the limit."""
        node = value.producer()
        if limit == math.inf and node and ranges.replaces_nan(node) and node.inputs[1]:
            value = node.inputs[1]  # Whatever the other operand holds, no NaN gets through.
        self._enforce(self._trace(value, limit), user)
        self.rely_on(value, user)

    def _enforce(self, steps: Iterator[_Step], user: ir.Node) -> None:
        for value, limit, checked in steps:
            self._ranges[value] = self.range_of(value).cut_to(limit)
            if checked:
                self.watch(value, user, limit)

    def _trust(self, value: ir.Value, met: set[ir.Value]) -> Iterator[_Step]:
        pending = [value]
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is None or value in met or not is_float(value):
                continue
            met.add(value)
            trusted, limit = self._trusted.get(node, ([], 0.0))
            for other in trusted:
                yield from [(value, limit, True)] if other is value else self._trace(other, limit)
            pending.extend(filter(None, node.inputs))

    def _trace(self, value: ir.Value, limit: float) -> Iterator[_Step]:
        """Back to where to check: as early as may be, which spares later layers their own check."""
        pending, met = [value], set()
        while pending:
            value = pending.pop()
            if value in met or self.range_of(value).within(limit):
                continue
            met.add(value)
            node = value.producer()
            earlier = node is not None and limit == SAFE_MAGNITUDE and self._passes_on(node)
            if node is not None and earlier:
                pending.extend(self._beyond(node, limit))
            yield value, limit, not earlier

    def _passes_on(self, node: ir.Node) -> bool:
        unsafe = self._beyond(node, SAFE_MAGNITUDE)
        return (
            node.op_type in _PASSING_ON
            and node not in self._overflowing
            and (node.op_type != "Mul" or len(unsafe) < 2)
            and all(value.const_value is None for value in unsafe)
            and ranges.of_result(node, lambda x: self.range_of(x).cut_to(SAFE_MAGNITUDE)).within(
                SAFE_MAGNITUDE
            )
        )

    def watch(self, value: ir.Value, user: ir.Node, limit: float = NOT_NAN) -> None:
        """Check this very value, with no assumption about earlier ones."""
        beyond = f"NaN, infinity or a number beyond {limit:.2g}"
        held = {math.inf: "NaN", LARGEST: "NaN or infinity"}.get(limit, beyond)
        problem = f"{_place(value)} {held}, which {named(user)} would hide"
        self._keep(RangeCheck(value, limit, problem))

    def _watch_for_overflow(self, value: ir.Value) -> None:
        if is_float(value) and value.const_value is None and not self.doubtful(value):
            problem = f"{_place(value)} NaN or a number that overflows fp16: run it in fp32"
            self._keep(RangeCheck(value, _LARGEST_HALF, problem))

    def _keep(self, watch: RangeCheck) -> None:
        if watch.value not in self._watches or watch.limit < self._watches[watch.value].limit:
            self._watches[watch.value] = watch


def _place(value: ir.Value) -> str:
    maker = value.producer()
    return f"{named(maker)} gave" if maker else f"{value.name!r} holds"


def _require_fp16_weights(graph: ir.Graph) -> None:
    for value in filter(is_float, graph.initializers.values()):
        sizes = np.abs(np.asarray(constant(value)))
        if (largest := sizes.max(initial=0, where=np.isfinite(sizes))) > _LARGEST_HALF:
            problem = f"{value.name!r} holds {largest:g}, which fp16 can't: run the model in fp32"
            raise UnsupportedError(printable(problem))


def overflow_witnesses(
    graph: ir.Graph, hazards: Hazards, halved: Collection[ir.Node], also: Collection[ir.Node]
) -> Iterator[ir.Value]:
    """Few values, which are all finite unless one of the `halved` nodes overflowed.

    It is for a device on which the infinity travels as IEEE says.
    `also` are further nodes that show an overflow in their operand. `hazards` has noted all nodes.
    """

    def shows(node: ir.Node, place: int) -> bool:
        usual = not node.domain and node.op_type in _SHOWING and (node.op_type, place) != ("Div", 1)
        return (usual or node in also) and is_float(node.outputs[0])

    carrying: dict[ir.Value | None, bool] = {}
    for node in graph:
        grows = node in halved and node.op_type in _GROWING
        if grows or any(x in carrying and shows(node, n) for n, x in enumerate(node.inputs)):
            carrying[node.outputs[0]] = node in halved or not hazards.doubtful(node.outputs[0])
    seen = set()
    for value, is_finite in reversed(carrying.items()):
        uses = value.uses() if value else ()
        if any(shows(node, place) and node.outputs[0] in seen for node, place in uses):
            seen.add(value)
        elif value and is_finite:
            seen.add(value)
            yield value
