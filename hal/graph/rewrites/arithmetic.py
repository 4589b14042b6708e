"""Arithmetic, rounding, comparisons and logic."""

import functools
import math
from collections.abc import Callable

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from hal.graph.building.builder import Builder
from hal.graph.nodes import attribute, constant
from hal.graph.rewrites.steps import (
    add_up,
    as_float,
    as_indices,
    counting,
    filled,
    reshape,
    restore,
)
from hal.graph.rewrites.table import (
    BOOL,
    EXACT_IN_FLOAT,
    FLOAT,
    Maybe,
    array,
    dtype,
    is_float,
    rank,
    require,
    rewrites,
    shape,
)


@rewrites("Sum", "Max", "Min")
def in_pairs(b: Builder, node: Node, *terms: Value) -> Value:
    require(len(terms) > 2 or node.op_type == "Sum")
    return functools.reduce(getattr(b, node.op_type.replace("Sum", "Add")), terms)


@rewrites("Mean")
def mean(b: Builder, node: Node, *terms: Value) -> Value:
    return b.Div(add_up(b, terms), len(terms))


@rewrites("Max")
def max_as_relu(b: Builder, node: Node, x: Value, *others: Value) -> Value:
    require(len(others) == 1 and array(others[0]).ndim == 0 and array(others[0]) == 0)
    return b.Relu(x)


@rewrites("Max", "Min")
def mirrored(b: Builder, node: Node, *terms: Value) -> Value:
    require(is_float(terms[0]))
    return b.Neg(b.op("Min" if node.op_type == "Max" else "Max", *map(b.Neg, terms)))


@rewrites("Max", "Min")
def chosen(b: Builder, node: Node, x: Value, y: Value, *others: Value) -> Value:
    require(not others)
    wins = b.Greater(x, y) if node.op_type == "Max" else b.Less(x, y)
    return b.Where(b.Or(wins, b.IsNaN(x)) if is_float(x) else wins, x, y)


@rewrites("Clip")
def clip(b: Builder, node: Node, x: Value, low: Maybe = None, high: Maybe = None) -> Value:
    x = x if low is None else b.Max(x, low)
    return x if high is None else b.Min(x, high)


@rewrites("Neg")
def negation(b: Builder, node: Node, x: Value) -> Value:
    return b.Mul(x, -1)


@rewrites("Abs")
def absolute(b: Builder, node: Node, x: Value) -> Value:
    return b.Max(x, b.Neg(x)) if dtype(x).is_signed() else x


@rewrites("Sub")
def subtraction(b: Builder, node: Node, x: Value, y: Value) -> Value:
    return b.Add(x, b.Neg(y))


@rewrites("Reciprocal")
def reciprocal(b: Builder, node: Node, x: Value) -> Value:
    return b.Div(1, x)


@rewrites("Sqrt")
def square_root(b: Builder, node: Node, x: Value) -> Value:
    return b.Pow(x, filled(x, [], 0.5))


@rewrites("Pow")
def small_power(b: Builder, node: Node, x: Value, exponent: Value) -> Value:
    require(array(exponent).size == 1)
    power = float(array(exponent).item())
    require(abs(power) in (0.5, 1, 2, 3, 4, 5, 6, 7, 8) and (is_float(x) or power >= 1))
    result = b.Sqrt(x) if abs(power) == 0.5 else functools.reduce(b.Mul, [x] * int(abs(power)))
    result = result if power > 0 else b.Reciprocal(result)
    return result if rank(exponent) <= rank(x) else restore(b, node, result)


@rewrites("Pow")
def power_of_one_type(b: Builder, node: Node, x: Value, exponent: Value) -> Value:
    require(is_float(x) and dtype(exponent) not in (dtype(x), ir.DataType.DOUBLE))
    return b.Pow(x, b.Cast(exponent, to=dtype(x)))


@rewrites("Pow")
def power_of_constant(b: Builder, node: Node, x: Value, exponent: Value) -> Value:
    require(is_float(x) and (array(x) > 0).all() and (array(x) != 1).all())
    return b.Exp(b.Mul(exponent, b.Log(x)))


@rewrites("Pow")
def power_by_logarithm(b: Builder, node: Node, x: Value, exponent: Value) -> Value:
    require(dtype(x) == dtype(exponent) == FLOAT)
    logarithm = b.Log(b.Abs(x))
    # 0 times infinity is NaN, while any x⁰ and any 1ⁿ are 1.
    trivial = b.Or(b.Equal(exponent, 0), b.Equal(logarithm, 0))
    magnitude = b.Exp(b.Where(trivial, 0, b.Mul(exponent, logarithm)))
    bounded = b.Clip(exponent, -EXACT_IN_FLOAT, EXACT_IN_FLOAT)
    odd = b.Sub(bounded, b.Mul(b.Floor(b.Mul(bounded, 0.5)), 2))
    sign = b.Where(b.Equal(bounded, b.Floor(bounded)), b.Sub(1, b.Mul(odd, 2)), np.nan)
    return b.Mul(magnitude, b.Where(b.Less(x, 0), sign, 1))


@rewrites("Sign")
def sign_by_clipping(b: Builder, node: Node, x: Value) -> Value:
    require(dtype(x) == FLOAT)
    for _ in range(2):  # One factor can't take the smallest float to 1.
        x = b.Clip(b.Mul(x, 2.0**100), -1, 1)
    return x


@rewrites("Sign")
def sign_of_integer(b: Builder, node: Node, x: Value) -> Value:
    require(dtype(x).is_integer())
    return b.Cast(b.Clip(as_float(b, x), -1, 1), to=dtype(x))


@rewrites("Ceil", "Floor")
def rounded_the_other_way(b: Builder, node: Node, x: Value) -> Value:
    return b.Neg(b.op("Floor" if node.op_type == "Ceil" else "Ceil", b.Neg(x)))


@rewrites("Round")
def half_to_even(b: Builder, node: Node, x: Value) -> Value:
    require(dtype(x) == FLOAT)
    finite = b.Clip(x, -EXACT_IN_FLOAT, EXACT_IN_FLOAT)
    below = b.Floor(finite)
    odd = b.Sub(below, b.Mul(b.Floor(b.Mul(below, 0.5)), 2))
    side = b.Sign(b.Sub(b.Sub(finite, below), 0.5))
    return b.Add(b.Floor(x), b.Clip(b.Add(side, odd), 0, 1))


@rewrites("Mod")
def remainder(b: Builder, node: Node, x: Value, y: Value) -> Value:
    require(dtype(x).is_integer())  # In floats, this loses digits as the quotient grows.
    rest = b.Sub(x, b.Mul(b.Div(x, y), y))
    if attribute(node, "fmod") or not dtype(x).is_signed():
        return rest
    opposite = b.Clip(b.Neg(b.Mul(as_float(b, rest), as_float(b, y))), 0, 1)
    return b.Add(rest, b.Mul(y, b.Cast(opposite, to=dtype(x))))


@rewrites("BitwiseNot")
def complement(b: Builder, node: Node, x: Value) -> Value:
    return b.Sub(~filled(x, []), x)


_SWAPPED = {"Less": "Greater", "LessOrEqual": "GreaterOrEqual"}
_SWAPPED |= {second: first for first, second in _SWAPPED.items()}


@rewrites(*_SWAPPED)
def swapped(b: Builder, node: Node, x: Value, y: Value) -> Value:
    return b.op(_SWAPPED[node.op_type], y, x)


@rewrites("Greater")
def greater(b: Builder, node: Node, x: Value, y: Value) -> Value:
    return b.And(b.GreaterOrEqual(x, y), b.Not(b.LessOrEqual(x, y)))


@rewrites("Equal")
def equal(b: Builder, node: Node, x: Value, y: Value) -> Value:
    if dtype(x).is_integer():
        return b.Not(b.Or(b.Less(x, y), b.Greater(x, y)))
    return b.And(b.GreaterOrEqual(x, y), b.LessOrEqual(x, y))


@rewrites("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
def compared_as_floats(b: Builder, node: Node, x: Value, y: Value) -> Value:
    """Rounding a large integer can't take it past a small one."""
    bounds = [items for items in map(constant, (x, y)) if items is not None]
    require(dtype(x).is_integer() and bounds)
    require((np.abs(bounds[0].astype(np.float64)) < EXACT_IN_FLOAT).all())
    return b.op(node.op_type, as_float(b, x), as_float(b, y))


@rewrites("IsNaN")
def is_nan(b: Builder, node: Node, x: Value) -> Value:
    return b.Not(b.Equal(x, x))


@rewrites("IsNaN")
def is_unordered(b: Builder, node: Node, x: Value) -> Value:
    return b.Not(b.Or(b.Less(x, 1), b.Greater(x, 0)))


@rewrites("IsInf")
def is_infinite(b: Builder, node: Node, x: Value) -> Value:
    largest = float(ml_dtypes.finfo(dtype(x).numpy()).max)
    positive, negative = attribute(node, "detect_positive"), attribute(node, "detect_negative")
    if positive and negative:
        return b.Greater(b.Abs(x), largest)
    return b.Less(x, -largest) if negative else b.Greater(x, largest if positive else np.inf)


_ON_ONES_AND_ZEROS: dict[str, Callable[..., Value]] = {
    "Not": lambda b, x: b.Sub(1, x),
    "And": lambda b, x, y: b.Mul(x, y),
    "Or": lambda b, x, y: b.Add(x, y),
    "Xor": lambda b, x, y: b.Sub(x, y),
}


@rewrites("Xor")
def exclusive_or(b: Builder, node: Node, x: Value, y: Value) -> Value:
    return b.And(b.Or(x, y), b.Not(b.And(x, y)))


@rewrites(*_ON_ONES_AND_ZEROS)
def logic_in_floats(b: Builder, node: Node, *terms: Value) -> Value:
    result = _ON_ONES_AND_ZEROS[node.op_type](b, *(as_float(b, term) for term in terms))
    return b.Greater(b.Abs(result) if node.op_type == "Xor" else result, 0.5)


def _is_finite(value: Value) -> bool:
    items = constant(value)
    return not is_float(value) or (items is not None and bool(np.isfinite(items).all()))


@rewrites("Where")
def where_by_weights(b: Builder, node: Node, condition: Value, x: Value, y: Value) -> Value:
    """Only for what can't be infinite or NaN, which a weight of zero wouldn't hide."""
    require(_is_finite(x) and _is_finite(y))
    if dtype(x) == BOOL:
        return b.Or(b.And(condition, x), b.And(b.Not(condition), y))
    weight = b.Cast(condition, to=dtype(x))
    return b.Add(b.Mul(x, weight), b.Mul(y, b.Sub(1, weight)))


@rewrites("Where")
def where_by_index(b: Builder, node: Node, condition: Value, x: Value, y: Value) -> Value:
    split, total = math.prod(shape(x)), math.prod(shape(x)) + math.prod(shape(y))
    places = counting(total) if total <= EXACT_IN_FLOAT else np.arange(total, dtype=np.int32)
    index = b.Where(condition, places[:split].reshape(shape(x)), places[split:].reshape(shape(y)))
    both = b.Concat(reshape(b, x, [-1]), reshape(b, y, [-1]), axis=0)
    return restore(b, node, b.Gather(both, as_indices(b, reshape(b, index, [-1]))))
