"""Guards for a runtime whose kernels turn NaN into ordinary numbers, and for fp16 overflow."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.graph.analysis.hazards import Hazards
from hal.graph.building.builder import Builder
from hal.graph.guards.alarms import Alarms
from hal.graph.nodes import attribute, is_float, origin

_ELEMENTWISE = {"Celu", "Clip", "Exp", "HardSigmoid", "Max", "Min", "Relu"}


def _floats(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value and is_float(value)]


def _hides_nan(node: ir.Node, hiding: Collection[str]) -> bool:
    if node.op_type == "Cast":
        return not is_float(node.outputs[0])
    return node.op_type in hiding or attribute(node, "reduction") in ("max", "min")


def _mask_alone(hazards: Hazards, node: Any) -> tuple[Any, ...]:
    """An operation whose result is finite just where the Softmax's operand is. For attention it
    leaves the scores out, so that it is small and the layer's own nodes stay fused."""
    x = node.inputs[0]
    masking, last = x.producer(), (-1, len(x.shape or ()) - 1)
    if masking and masking.op_type in ("Add", "Where") and attribute(node, "axis") in last:
        kept: list[Any] = [
            np.float32(0)
            if is_float(v) and hazards.range_of(v).within(Hazards.SAFE_MAGNITUDE)
            else v
            for v in masking.inputs
        ]
        if x.dtype == ir.DataType.FLOAT and any(value and value.shape for value in kept):
            return (-1, masking.op_type, *kept)
    return attribute(node, "axis"), "Identity", x


def _is_only_chosen_from(value: ir.Value) -> bool:
    users = value.consumers()
    return bool(users) and all(
        user.op_type == "Where"
        or (user.op_type == "Cast" and _is_only_chosen_from(user.outputs[0]))
        for user in users
    )


def _guard_softmax(alarms: Alarms, hazards: Hazards, node: Any, seen: set[object]) -> None:
    """It gives zeros for NaN and infinity. A row of minus infinity rightly gives NaN."""
    x, y = node.inputs[0], node.outputs[0]
    hazards.rely_on(x, node)
    hazards.note(node)
    bounds, mended = hazards.range_of(x), any(user.op_type == "Equal" for user in y.consumers())
    if not (bounds.nan or bounds.high == math.inf or (bounds.low == -math.inf and not mended)):
        return
    # The model may choose around such rows. Their sum is 0, so dividing by it gives the NaN.
    if _is_only_chosen_from(y) or hazards.is_masked(y):
        axes = [attribute(node, "axis")]
        for added in alarms.amend_output(y, lambda b: b.Div(y, b.ReduceSum(y, axes))):
            hazards.note(added)
        return
    axis, *operation = _mask_alone(hazards, node)
    if (key := (node.graph, mended, axis, *operation)) not in seen:
        seen.add(key)
        b = alarms.builder()
        mask = b.Cast(b.op(*operation), to=ir.DataType.FLOAT)
        unmasked = b.Where(b.Greater(mask, -math.inf), np.float32(1), np.float32(0))
        counts = b.ReduceSum(b.Where(b.Less(mask, math.inf), unmasked, math.nan), [axis])
        problem = f"node {origin(node).name!r} (Softmax) got NaN, infinity or a row masked whole"
        alarms.forbid(b, b.Not(b.GreaterOrEqual(counts, int(not mended))), node.graph, problem)
    if not mended:
        hazards.assume_not_nan(y)


def _guard_elementwise(alarms: Alarms, hazards: Hazards, node: ir.Node) -> None:
    """Put the operands' NaNs back into the result."""
    for value in _floats(node):
        if not hazards.range_of(value).nan:
            hazards.rely_on(value, node)
    hazards.note(node)

    def keep_nan(b: Builder) -> ir.Value:
        result = node.outputs[0]
        for x in doubtful:
            result = b.Where(b.Equal(x, x), result, x)
        return result

    if doubtful := [value for value in _floats(node) if hazards.range_of(value).nan]:
        for added in alarms.amend_output(node.outputs[0], keep_nan):
            hazards.note(added)


def guard_nan(alarms: Alarms, nodes: list[ir.Node], hiding: Collection[str], fp16: bool) -> None:
    """`hiding` has the operators whose kernels hide NaN. Casts to integers always do.

    Activations get their NaN back. For the rest, a NaN that can reach one fails the run.
    """
    hazards, masks = Hazards(alarms.graph, fp16), set[object]()
    for node in nodes:
        if node.op_type == "Softmax" and "Softmax" in hiding:
            _guard_softmax(alarms, hazards, node, masks)
        elif node.op_type in _ELEMENTWISE and node.op_type in hiding:
            _guard_elementwise(alarms, hazards, node)
        else:
            limit = Hazards.FINITE if node.op_type == "QuantizeLinear" else Hazards.NOT_NAN
            for value in _floats(node) if _hides_nan(node, hiding) else ():
                hazards.require(value, node, limit)
            hazards.note(node)
    for watch in hazards.watches:
        alarms.bound(watch.value, -watch.limit, watch.limit, watch.problem)
