"""Arithmetic, comparisons, logic and casts.

Every integer type is computed as int32: narrower ones must wrap, and wider ones must fit.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin.graph import attribute, constant, static_shape
from hal_mindspore_lite.dialect.operands import dims, fixed, is_float, listed, operand, rank
from hal_mindspore_lite.dialect.table import ANY, FLOATS, NUMBERS, operator, unless
from hal_mindspore_lite.dialect.writer import (
    BOOL,
    FLOAT,
    INT32,
    Operand,
    Writer,
    computed_as,
    shape_arithmetic,
)

# Short of 2**31 by more than float32's rounding can hide.
_SAFELY_INT32 = 2.0**31 - 2.0**12
_EXACT_IN_FLOAT = 2.0**24
_HALF_OVERFLOWS = 65520.0
_ROUND_LOG_4 = 1.38671875  # With so few bits that its multiples are exact.
_KERNELS_LOG_2 = 0.693147


def _type_range(value: ir.Value) -> "np.iinfo[Any]":
    assert value.dtype is not None
    return np.iinfo(value.dtype.numpy())


def _wrapped(w: Writer, x: str, result: ir.Value) -> str:
    limits = _type_range(result)
    if limits.bits >= 32:
        return x
    period = 2**limits.bits
    shifted = w.op("Add", w.op("Mod", x, period, fmod=1), period - limits.min)
    return w.op("Add", w.op("Mod", shifted, period, fmod=1), limits.min)


def _needs_range_check(result: ir.Value) -> bool:
    return result.dtype != INT32 and _type_range(result).bits >= 32 and not shape_arithmetic(result)


def _check_range(w: Writer, estimate: Operand, node: ir.Node) -> None:
    """`estimate` is the node's result, computed in float32."""
    lowest = -_SAFELY_INT32 if _type_range(node.outputs[0]).min else -0.999
    outside = w.op("Or", w.op("Less", estimate, lowest), w.op("Greater", estimate, _SAFELY_INT32))
    w.integer_alarm(outside, f"node {node.name!r} overflows its 32-bit integers")


def may_overflow(w: Writer, node: ir.Node, op: str, *operands: Operand, **attributes: Any) -> str:
    """Write an operation whose integer result can leave its type. CumSum's axis isn't data."""
    result = w.op(op, *operands, **attributes)
    if is_float(node.outputs[0]):
        return result
    if _needs_range_check(node.outputs[0]):
        floats = [x if isinstance(x, int) else w.cast(x, FLOAT) for x in operands]
        _check_range(w, w.op(op, *floats, **attributes), node)
    return _wrapped(w, result, node.outputs[0])


@operator("And Not Or", ANY)
@operator("Greater Less LessOrEqual", NUMBERS)
@operator("Ceil Erf Floor Sin", FLOATS)
def _as_it_is(w: Writer, node: ir.Node) -> str:
    return w.op(node.op_type, *node.inputs)


def _safe_to_fuse(w: Writer, value: ir.Value, node: ir.Node) -> Operand:
    """The converter folds a constant into the layer before it with no care for broadcasting."""
    array, producer = constant(value), value.producer()
    if array is not None and array.ndim and rank(node.outputs[0]) == 4:
        return array.reshape((1,) * (4 - array.ndim) + array.shape)  # Or a row goes by channel.
    if producer is not None and producer.op_type == "MatMul":
        columns = tuple(dims(value)[-1:])
        others = (other for other in map(constant, node.inputs) if other is not None)
        if any(other.shape not in (columns, (1, *columns)) for other in others):
            return w.copy(value)
    return value


@operator("Abs Add Mul Neg Sub", NUMBERS)
def _ring(w: Writer, node: ir.Node) -> str:
    operands = [_safe_to_fuse(w, value, node) for value in filter(None, node.inputs)]
    return may_overflow(w, node, node.op_type, *operands)


@operator("Equal Xor", ANY)
def _equal(w: Writer, node: ir.Node) -> str:
    equal = w.op("Equal", w.number(operand(node)), w.number(operand(node, 1)))
    return w.op("Not", equal) if node.op_type == "Xor" else equal


def _divisor(w: Writer, node: ir.Node) -> Operand:
    """An integer divisor with no zero in it, which could end the process."""
    divisor = operand(node, 1)
    if (array := constant(divisor)) is not None and array.all():
        return divisor
    zero = w.op("Equal", divisor, 0)
    w.alarm(w.cast(zero, FLOAT), f"node {node.name!r} divides an integer by zero")
    return w.op("Add", divisor, w.cast(zero, INT32))


def _remainder(w: Writer, x: ir.Value, divisor: Operand) -> str:
    """It has the sign of x, whatever `fmod` says. The least int32 by -1 would end the process."""
    return w.op("Mod", x, divisor if is_float(x) else w.op("Abs", divisor), fmod=1)


@operator("Div", NUMBERS)
def _div(w: Writer, node: ir.Node) -> str:
    x = operand(node)
    if is_float(x):
        return w.op("Div", *node.inputs)
    if (
        len(divisors := listed(node, 1)) == 1
        and divisors[0] > 0
        and rank(x) >= rank(operand(node, 1))
    ):
        return w.op("Div", x, divisors[0])
    # The integer kernel takes only one divisor. An exact multiple divides exactly as a float.
    divisor = _divisor(w, node)
    multiple = w.cast(w.op("Sub", x, _remainder(w, x, divisor)), FLOAT)
    inexact = w.op("LessOrEqual", _EXACT_IN_FLOAT, w.op("Abs", multiple))
    w.integer_alarm(inexact, f"node {node.name!r} divides an integer of over 24 bits")
    quotient = w.cast(w.op("Round", w.op("Div", multiple, w.cast(divisor, FLOAT))), INT32)
    return _wrapped(w, quotient, node.outputs[0])


def _mod_has_kernel(node: ir.Node) -> bool:
    return not is_float(operand(node)) or bool(attribute(node, "fmod", 0))


@operator("Mod", NUMBERS, unless(_mod_has_kernel, "it takes floats only with fmod=1"))
def _mod(w: Writer, node: ir.Node) -> str:
    x = operand(node)
    divisor = operand(node, 1) if is_float(x) else _divisor(w, node)
    remainder = _remainder(w, x, divisor)
    if attribute(node, "fmod", 0):
        return remainder
    signs = w.op("Mul", w.cast(remainder, FLOAT), w.cast(divisor, FLOAT))
    return w.op("Add", remainder, w.op("Mul", w.cast(w.op("Less", signs, 0.0), INT32), divisor))


def extreme(w: Writer, node: ir.Node, steps: list[tuple[str, ir.Value]]) -> str:
    """The node's first input after each Max or Min with another. The kernels can drop a NaN."""
    result, values = w.name(operand(node)), list(filter(None, node.inputs))
    for op, other in steps:
        result = w.op(op, result, other)
    for value in values:
        if not w.needs_exact_form(node, value) or not steps:
            continue
        if static_shape(value) is not None and static_shape(value) == static_shape(node.outputs[0]):
            result = w.keeping_nan(value, result)
        else:
            result = w.op("Add", result, only_nan(w, value))
    return result


def only_nan(w: Writer, x: Operand) -> str:
    """NaN where x is, and zero elsewhere."""
    return w.op("Where", w.op("Equal", x, x), 0.0, x)


@operator("Max Min", NUMBERS)
def _extreme(w: Writer, node: ir.Node) -> str:
    return extreme(w, node, [(node.op_type, other) for other in filter(None, node.inputs[1:])])


def exp(w: Writer, x: Operand) -> str:
    """The kernel is off by up to 2e-5, and stops at exp(±88), short of both zero and infinity.

    It is right for small numbers and gives powers of two exactly, so x is split into those.
    """
    within = w.op("Clip", x, min=-120.0, max=120.0)
    count = w.op("Round", w.op("Mul", within, 1 / math.log(4)))
    rest = w.op("Sub", within, w.op("Mul", count, _ROUND_LOG_4))
    rest = w.op("Sub", rest, w.op("Mul", count, math.log(4) - _ROUND_LOG_4))
    result = w.op("Exp", w.op("Mul", rest, 0.25))
    for _ in range(2):
        result = w.op("Mul", result, result)
    power = w.op("Exp", w.op("Mul", count, _KERNELS_LOG_2))
    return w.keeping_nan(x, w.op("Mul", w.op("Mul", result, power), power))


def log(w: Writer, x: Operand) -> str:
    """The kernel fails the run unless all values are positive, and is wrong for infinity."""
    ordinary = w.op("And", w.op("Greater", x, 0.0), w.op("Less", x, math.inf))
    special = w.op(
        "Where", w.op("Equal", x, 0.0), -math.inf, w.op("Where", w.op("Less", x, 0.0), math.nan, x)
    )
    return w.op("Where", ordinary, w.op("Log", w.op("Where", ordinary, x, 1.0)), special)


def sqrt(w: Writer, x: Operand) -> str:
    return w.op("Pow", x, 0.5)  # The Sqrt kernel fails the run on a negative value.


@operator("Exp Log", FLOATS)
def _function(w: Writer, node: ir.Node) -> str:
    return {"Exp": exp, "Log": log}[node.op_type](w, operand(node))


@operator("Sqrt", FLOATS)
def _sqrt(w: Writer, node: ir.Node) -> str:
    x = operand(node)
    if w.hazards.doubtful(x):  # A power of minus infinity is positive.
        return w.op("Where", w.op("Less", x, 0.0), math.nan, sqrt(w, x))
    return sqrt(w, x)


@operator("Round", FLOATS)
def _round(w: Writer, node: ir.Node) -> str:
    """The kernel sends some ties away from zero. Half of a tie is no tie."""
    x = operand(node)
    nearest, even = w.op("Round", x), w.op("Mul", w.op("Round", w.op("Mul", x, 0.5)), 2.0)
    return w.op("Where", w.op("Equal", w.op("Abs", w.op("Sub", nearest, x)), 0.5), even, nearest)


def _one_exponent(node: ir.Node) -> bool:
    return len(listed(node, 1)) == 1 and rank(operand(node, 1)) <= rank(operand(node))


@operator("Pow", FLOATS, unless(_one_exponent, "it is right only for one constant exponent"))
def _pow(w: Writer, node: ir.Node) -> str:
    exponent = float(listed(node, 1)[0])
    if exponent == 2:
        return w.op("Mul", operand(node), operand(node))
    if exponent < 0 and exponent.is_integer():  # The kernel loses the sign of a zero.
        return w.op("Div", 1.0, w.op("Pow", operand(node), -exponent))
    return w.op("Pow", operand(node), exponent)


def _rounded_to_half(w: Writer, x: str) -> str:
    """A float16 is held as a float32. Float32's own rounding is made to drop the other bits."""
    scaled, size = w.op("Mul", x, 2.0**13 + 1), w.op("Abs", x)
    normal = w.op("Sub", scaled, w.op("Sub", scaled, x))
    subnormal = w.op("Sub", w.op("Add", x, 0.75), 0.75)  # There, float32 has steps of 2**-24.
    finite = w.op("Where", w.op("Less", size, 2.0**-14), subnormal, normal)
    return w.op("Where", w.op("Less", size, _HALF_OVERFLOWS), finite, w.op("Mul", x, math.inf))


@operator("Cast", ANY)
def _cast(w: Writer, node: ir.Node) -> str:
    x, result = operand(node), node.outputs[0]
    source, target = computed_as(x), computed_as(result)
    if x.dtype == result.dtype:
        return w.name(x)
    if target == BOOL:  # The kernel has no form for integers, and makes NaN false.
        return w.op("Not", w.op("Equal", x, 0.0 if source == FLOAT else 0))
    cast = w.name(x) if source == target else w.cast(x, target)
    if result.dtype == ir.DataType.FLOAT16:
        return _rounded_to_half(w, cast)
    if target == FLOAT or source == BOOL:
        return cast
    w.hazards.require(x, node)
    always_fits = source == INT32 and result.dtype == ir.DataType.INT64
    if not always_fits and _needs_range_check(result):
        _check_range(w, x if source == FLOAT else w.cast(x, FLOAT), node)
    return _wrapped(w, cast, result)


@operator("Where", ANY)
def _where(w: Writer, node: ir.Node) -> str:
    """The kernel doesn't broadcast, except from a scalar choice."""
    result, values = node.outputs[0], [operand(node, position) for position in range(3)]
    condition, *choices = values
    operands = [condition, *map(w.number, choices)]
    shape = static_shape(result)
    if shape is None:
        for choice in filter(rank, choices):
            operands[0] = w.op("Expand", operands[0], w.op("Shape", choice))
    for position, value in enumerate(values):
        scalar = position and not rank(value) and fixed(node, position) is not None
        if shape is None and position and not scalar:
            operands[position] = w.op("Expand", operands[position], w.op("Shape", operands[0]))
        elif shape and not scalar and static_shape(value) != shape:
            operands[position] = w.op("Expand", operands[position], list(shape))
    return w.like(result, w.op("Where", *operands))
