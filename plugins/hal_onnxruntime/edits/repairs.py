"""Nodes that ONNX Runtime gets wrong, or refuses for no good reason, and what to compute instead.

The graph stays in the opset that it came in, so these use only what old opsets have too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from hal.plugin.graph import Splicer, attribute, is_float, operand

Repair = Callable[[Splicer, Any], ir.Value | None]
"""Gives what replaces the node's output. If it doesn't apply, it adds no node and gives None."""


def _spans(node: Any) -> list[int]:
    kernel = attribute(node, "kernel_shape") or list(node.inputs[1].shape or ())[2:]
    if not all(isinstance(size, int) for size in kernel):
        return []
    return [(k - 1) * d + 1 for k, d in zip(kernel, attribute(node, "dilations"), strict=False)]


def _is_dilated(node: ir.Node) -> bool:
    return any(step > 1 for step in attribute(node, "dilations", ()))


def _pads_itself(node: ir.Node) -> bool:
    """It works out the padding as if there were no dilation."""
    return _is_dilated(node) and attribute(node, "auto_pad", "").startswith("SAME")


def _unpadded(b: Splicer, node: ir.Node, *inputs: ir.Value) -> ir.Value:
    changes = {"auto_pad": "VALID", "pads": None, "ceil_mode": None}
    return b.again(node, *inputs, op_type=node.op_type, **changes)[0]


def _padded_first(b: Splicer, node: Any) -> ir.Value | None:
    spans, (x, *weights) = _spans(node), node.inputs
    if b.editor.opset < 11 or not (spans and is_float(x)) or any(v.name for v in node.outputs[1:]):
        return None
    sizes = b.Shape(x)
    spare = b.Mod(b.Sub(sizes, [1]), [1, 1, *attribute(node, "strides", [1] * len(spans))])
    missing = b.Sub([0, 0, *(span - 1 for span in spans)], spare)
    total = b.Div(b.Add(missing, b.Abs(missing)), [2])  # Old opsets have no Max of integers.
    ends = [less := b.Div(total, [2]), b.Sub(total, less)]
    pads = b.Concat(*ends[:: 1 if attribute(node, "auto_pad") == "SAME_UPPER" else -1], axis=0)
    fill = -math.inf if node.op_type == "MaxPool" else 0
    result = _unpadded(b, node, b.Pad(x, pads, fill), *weights)
    if node.op_type == "AveragePool" and not attribute(node, "count_include_pad"):
        inside = b.Pad(b.Expand(b.constant(1, x.dtype.numpy()), sizes), pads)
        return b.Div(result, _unpadded(b, node, inside))
    return result


def _overhangs(node: ir.Node) -> bool:
    """It leaves what a dilated window has beyond the padding out of the count."""
    flags = attribute(node, "ceil_mode") and attribute(node, "count_include_pad")
    return bool(flags) and _is_dilated(node) and attribute(node, "auto_pad", "NOTSET") == "NOTSET"


def _whole_windows(b: Splicer, node: ir.Node) -> ir.Value:
    spans = _spans(node)
    pads = attribute(node, "pads", [0, 0] * len(spans))
    strides = attribute(node, "strides", [1] * len(spans))
    # Enough to round the number of windows up, and too little for one to start in the padding.
    axes = zip(pads[len(spans) :], strides, spans, strict=False)
    ends = [min(pad + stride - 1, span - 1) for pad, stride, span in axes]
    return _unpadded(b, node, b.Pad(node.inputs[0], [0, 0, *pads[: len(spans)], 0, 0, *ends]))


def _attends_unusually(node: ir.Node) -> bool:
    """It shows masked scores as finite, and fails on a mask that is shorter than the keys."""
    scores = any(value.name for value in node.outputs[3:])
    return scores or (operand(node, 3) is not None and operand(node, 6) is not None)


def _feeds_a_loss(node: ir.Node) -> bool:
    """It rounds the loss of a confident right answer to zero."""
    users = [user for value in node.outputs for user in value.consumers()]
    return any(
        user.op_type == "NegativeLogLikelihoodLoss"
        or (user.op_type in ("Reshape", "Transpose") and _feeds_a_loss(user))
        for user in users
    )


def _exact_log_softmax(b: Splicer, node: Any) -> ir.Value | None:
    """The logarithm of a probability near one is log1p of minus all the others."""
    if (dtype := node.inputs[0].dtype) is None:
        return None
    zero, half, one = (b.constant(number, dtype.numpy()) for number in (0, 0.5, 1))
    (rough,) = b.again(node, *node.inputs)
    chances = b.Exp(rough)
    likely = b.Greater(chances, half)
    rest = b.ReduceSum(b.Where(likely, zero, chances), [attribute(node, "axis", -1)])
    kept = b.Sub(one, rest)
    rounding = b.Sub(rest, b.Sub(one, kept))
    return b.Where(likely, b.Sub(b.Log(kept), b.Div(rounding, kept)), rough)


def _has_short_axes(node: ir.Node) -> bool:
    """It refuses int32 axes if they are constant."""
    return (axes := operand(node, 3)) is not None and axes.dtype == ir.DataType.INT32


def _long_axes(b: Splicer, node: ir.Node) -> ir.Value:
    return b.again(node, *node.inputs[:3], b.Cast(node.inputs[3], to=ir.DataType.INT64))[0]


_WINDOWS = ("AveragePool", "Conv", "LpPool", "MaxPool")
# The operators, the first opset that is affected, when they are, and the repair.
# Without a repair, ONNX's function body takes the node's place.
_FAULTS: list[tuple[Sequence[str], int, Callable[[ir.Node], bool], Repair | None]] = [
    (_WINDOWS, 1, _pads_itself, _padded_first),
    (["AveragePool"], 19, _overhangs, _whole_windows),
    (["Attention"], 23, _attends_unusually, None),
    (["SoftmaxCrossEntropyLoss"], 13, lambda node: True, None),
    (["LogSoftmax"], 13, _feeds_a_loss, _exact_log_softmax),
    (["Pad"], 18, _has_short_axes, _long_axes),
]


def faults_of(node: ir.Node, opset: int) -> list[Repair | None]:
    """The repair for each fault that the runtime has with this node."""
    return [
        repair
        for operators, since, is_faulty, repair in _FAULTS
        if not node.domain and node.op_type in operators and opset >= since and is_faulty(node)
    ]
