"""Activation functions. Most of their kernels make an ordinary number of NaN."""

import math

import onnx_ir as ir

from hal.plugin.graph import attribute, static_shape
from hal_mindspore_lite.dialect.arithmetic import exp, extreme
from hal_mindspore_lite.dialect.operands import (
    axis_of,
    dims,
    fixed,
    is_float,
    listed,
    operand,
    rank,
)
from hal_mindspore_lite.dialect.reductions import largest
from hal_mindspore_lite.dialect.table import FLOATS, NUMBERS, operator, unless
from hal_mindspore_lite.dialect.writer import Writer


def _guarded(w: Writer, node: ir.Node, result: str) -> str:
    x = operand(node)
    return w.keeping_nan(x, result) if w.needs_exact_form(node, x) else result


@operator("Relu Sigmoid", FLOATS)
def _plain(w: Writer, node: ir.Node) -> str:
    return _guarded(w, node, w.op(node.op_type, operand(node)))


@operator("Tanh", FLOATS)
def _tanh(w: Writer, node: ir.Node) -> str:
    """The kernel jumps to ±1 at 5, and gives -1 for huge values, so it serves only near zero."""
    x = operand(node)
    far = w.op("Sub", w.op("Mul", w.op("Sigmoid", w.op("Mul", x, 2.0)), 2.0), 1.0)
    return _guarded(w, node, w.op("Where", w.op("Less", w.op("Abs", x), 1.0), w.op("Tanh", x), far))


@operator("LeakyRelu", FLOATS)
def _leaky_relu(w: Writer, node: ir.Node) -> str:
    """The converter's own default for alpha differs."""
    return w.op("LeakyRelu", operand(node), alpha=float(attribute(node, "alpha", 0.01)))


@operator("HardSigmoid", FLOATS)
def _hard_sigmoid(w: Writer, node: ir.Node) -> str:
    x, alpha, beta = operand(node), attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5:  # The kernel knows no others.
        return _guarded(w, node, w.op("HardSigmoid", x))
    line = w.op("Add", w.op("Mul", x, float(alpha)), float(beta))
    return _guarded(w, node, w.op("Clip", line, min=0.0, max=1.0))


@operator("HardSwish", FLOATS)
def _hard_swish(w: Writer, node: ir.Node) -> str:
    return w.op("Mul", operand(node), w.op("HardSigmoid", operand(node)))


@operator("Clip", NUMBERS)
def _clip(w: Writer, node: ir.Node) -> str:
    x, bounds = operand(node), listed(node, 1) + listed(node, 2)
    if is_float(x) and len(bounds) == 2 and -math.inf < bounds[0] < bounds[1] < math.inf:
        return _guarded(w, node, w.op("Clip", x, min=bounds[0], max=bounds[1]))
    steps = zip(("Max", "Min"), node.inputs[1:], strict=False)
    return extreme(w, node, [(op, bound) for op, bound in steps if bound is not None])


@operator("PRelu", FLOATS)
def _prelu(w: Writer, node: ir.Node) -> str:
    x, slope = operand(node), operand(node, 1)
    channels = dims(x)[1] if rank(x) == 4 else None
    per_channel = channels != 1 and static_shape(slope) in ((channels, 1, 1), (1, channels, 1, 1))
    if per_channel and (slopes := fixed(node, 1)) is not None:
        return _guarded(w, node, w.op("PRelu", x, slopes.reshape(-1, 1, 1)))
    return w.op("Where", w.op("Less", x, 0.0), w.op("Mul", x, slope), x)


@operator("Softmax", FLOATS, unless(lambda node: rank(operand(node)), "it needs an axis"))
def _softmax(w: Writer, node: ir.Node) -> str:
    x, axis = operand(node), axis_of(node, -1)
    if not w.needs_exact_form(node, x):
        return w.op("Softmax", x, axis=axis)
    powers = exp(w, w.op("Sub", x, largest(w, x, [axis], keepdims=1)))
    return w.op("Div", powers, w.op("ReduceSum", powers, axes=[axis], keepdims=1))
