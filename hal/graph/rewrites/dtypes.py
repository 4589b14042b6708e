"""Computing in another dtype, where that gives the same result, and quantization."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from hal.graph.building.builder import Builder
from hal.graph.nodes import attribute, attributes
from hal.graph.rewrites.layout import MOVES
from hal.graph.rewrites.steps import as_float, reshape, take
from hal.graph.rewrites.table import (
    BOOL,
    EXACT_IN_FLOAT,
    FLOAT,
    INT32,
    INT64,
    Maybe,
    Values,
    axis_of,
    dtype,
    is_float,
    rank,
    require,
    rewrites,
    shape,
    size,
)

_HALVES = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
_SHORT = {ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16}
# What these give depends on the dtype itself, not only on the values.
_TYPED = {"BitCast", "Cast", "CastLike", "DequantizeLinear", "EyeLike", "QuantizeLinear"}
_EXACT = {
    *MOVES,
    *("ArgMax", "ArgMin", "Clip", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("Max", "MaxPool", "Min", "ReduceMax", "ReduceMin", "Relu", "Sign", "TopK", "Where"),
    *("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"),
}


def through_float32(b: Builder, node: Node) -> Values:
    """For any operator on half floats, and those that only pick values on short integers."""
    narrow = set(_HALVES)
    if node.op_type in _EXACT and attribute(node, "reduction", "none") == "none":
        narrow |= {*_SHORT, BOOL}
    require(node.op_type not in _TYPED)
    inputs = list(node.inputs)
    for index, value in enumerate(inputs):
        is_condition = (node.op_type, index) in (("Where", 0), ("Compress", 1))
        if value is not None and value.dtype in narrow and not is_condition:
            inputs[index] = as_float(b, value)
    require(inputs != list(node.inputs))
    results = zip(b.again(node, *inputs), node.outputs, strict=True)
    return [b.Cast(result, to=dtype(output)) for result, output in results]


@rewrites("Abs", "Add", "Div", "Mul", "Neg", "Sub")
def short_arithmetic(b: Builder, node: Node, *terms: Value) -> Value:
    kind = dtype(terms[0])
    require(kind in _SHORT)
    floats = [as_float(b, term) for term in terms]
    if node.op_type == "Div":
        x, y = floats  # The half keeps an exact quotient from landing just below itself.
        whole = b.Floor(b.Div(b.Add(b.Abs(x), 0.5), b.Abs(y)))
        result = b.Mul(whole, b.Clip(b.Mul(x, y), -1, 1))
    elif node.op_type == "Mul" and kind.bitwidth == 16:
        x, y = floats  # Byte by byte, since the whole product could need 32 bits.
        high = b.Floor(b.Mul(y, 1 / 256))
        upper = b.Mul(_wrapped(b, b.Mul(x, high), 0, 256), 256)
        result = b.Add(upper, b.Mul(x, b.Sub(y, b.Mul(high, 256))))
    else:
        result = b.op(node.op_type, *floats)
    return b.Cast(_wrapped(b, result, int(kind.min), 2**kind.bitwidth), to=kind)


def _wrapped(b: Builder, x: Value, low: int, span: int) -> Value:
    return b.Sub(x, b.Mul(b.Floor(b.Mul(b.Sub(x, low), 1 / span)), span))


@rewrites("Cast")
def cast_to_bool(b: Builder, node: Node, x: Value) -> Value:
    require(attribute(node, "to") == BOOL)
    if is_float(x):
        return b.Not(b.Equal(x, 0))
    return b.Greater(b.Abs(as_float(b, x)), 0)


@rewrites("Cast")
def cast_through_float32(b: Builder, node: Node, x: Value) -> Value:
    target = dtype(node.outputs[0])
    require(FLOAT not in (dtype(x), target) and target != ir.DataType.STRING)
    # A narrower integer keeps the low bits, which a cast from a float doesn't promise.
    holds = target.is_integer() and target.min <= 0 and target.bitwidth > dtype(x).bitwidth
    holds = holds and (target.is_signed() or not dtype(x).is_signed())
    exact = dtype(x) in _SHORT and (holds or target.is_floating_point())
    require(
        dtype(x) in (*_HALVES, BOOL) or exact or (target in _HALVES and dtype(x) in (INT32, INT64))
    )
    return b.again(node, as_float(b, x))[0]


@rewrites("Cast")
def cast_through_int32(b: Builder, node: Node, x: Value) -> Value:
    target = dtype(node.outputs[0])
    require(INT32 not in (dtype(x), target) and target != ir.DataType.STRING)
    require(dtype(x) in (*_SHORT, BOOL) or target in _SHORT)
    return b.again(node, b.Cast(x, to=INT32))[0]


def _spread(b: Builder, node: Node, x: Value, parameter: Value) -> Value:
    """A scale or a zero point in floats, ready to broadcast against `x`."""
    parameter = as_float(b, parameter)
    if math.prod(shape(parameter)) == 1:
        return reshape(b, parameter, [])
    axis = axis_of(node, x)
    if block := attribute(node, "block_size"):
        return take(b, parameter, np.arange(size(x, axis)) // block, axis)
    return reshape(b, parameter, [-1] + [1] * (rank(x) - axis - 1))


@rewrites("DequantizeLinear")
def dequantize(b: Builder, node: Node, x: Value, scale: Value, zero: Maybe = None) -> Value:
    steps = as_float(b, x)
    if zero is not None:
        steps = b.Sub(steps, _spread(b, node, x, zero))
    return b.Cast(b.Mul(steps, _spread(b, node, x, scale)), to=dtype(node.outputs[0]))


@rewrites("QuantizeLinear")
def quantize(b: Builder, node: Node, x: Value, scale: Value, zero: Maybe = None) -> Value:
    kind = dtype(node.outputs[0])
    require(kind.is_integer() and kind.bitwidth <= 16)
    precision = attribute(node, "precision") or dtype(scale)
    ratio = b.Div(as_float(b, x), _spread(b, node, x, scale))
    steps = b.Round(as_float(b, b.Cast(ratio, to=precision)))
    if zero is not None:
        steps = b.Add(steps, _spread(b, node, x, zero))
    return b.Cast(b.Clip(steps, kind.min, kind.max), to=kind)


def centred(b: Builder, x: Value, zero: Maybe, trailing: int, to: ir.DataType = FLOAT) -> Value:
    """`x` less its zero point, which may have one item for each place along an axis."""
    x = b.Cast(x, to=to)
    return x if zero is None else b.Sub(x, _lined_up(b, b.Cast(zero, to=to), trailing))


def _lined_up(b: Builder, parameter: Value, trailing: int) -> Value:
    if math.prod(shape(parameter)) == 1:
        return reshape(b, parameter, [])
    return reshape(b, parameter, [-1] + [1] * trailing) if rank(parameter) == 1 else parameter


def _product(b: Builder, node: Node, to: ir.DataType, x: Value, w: Value, *zeros: Maybe) -> Value:
    x_zero, w_zero = (*zeros, None, None)[:2]
    if "Conv" in node.op_type:
        operands = centred(b, x, x_zero, 0, to), centred(b, w, w_zero, rank(w) - 1, to)
        return b.Conv(*operands, **attributes(node))
    return b.MatMul(centred(b, x, x_zero, 1, to), centred(b, w, w_zero, 0, to))


@rewrites("ConvInteger", "MatMulInteger")
def integer_product(b: Builder, node: Node, x: Value, w: Value, *zeros: Maybe) -> Value:
    terms = math.prod(shape(w)[1:]) if node.op_type == "ConvInteger" else size(x, -1)
    exact = terms * 255**2 <= EXACT_IN_FLOAT
    return b.Cast(_product(b, node, FLOAT if exact else INT32, x, w, *zeros), to=INT32)


@rewrites("QLinearConv", "QLinearMatMul")
def quantized_product(b: Builder, node: Node, *inputs: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    kind = dtype(y_zero)
    require(kind in _SHORT)
    total = _product(b, node, FLOAT, x, w, x_zero, w_zero)
    channels = rank(w) - 2 if node.op_type == "QLinearConv" else 0
    for item in bias:
        total = b.Add(total, _lined_up(b, as_float(b, item), channels))
    rows, columns = _lined_up(b, as_float(b, x_scale), 1), as_float(b, w_scale)
    factor = b.Mul(rows, _lined_up(b, columns, channels))
    steps = b.Round(b.Mul(total, b.Div(factor, _lined_up(b, as_float(b, y_scale), 1))))
    steps = b.Add(steps, _lined_up(b, as_float(b, y_zero), 1))
    return b.Cast(b.Clip(steps, kind.min, kind.max), to=kind)
