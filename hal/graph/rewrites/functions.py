"""Activations and the functions of analysis, in forms that neither overflow nor cancel."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from onnx_ir import Node, Value

from hal.graph.building.builder import Builder
from hal.graph.nodes import attribute
from hal.graph.rewrites.steps import scaled
from hal.graph.rewrites.table import FLOAT, Maybe, Values, array, dtype, require, rewrites

# A minimax fit of atanh(erf(x)) / x in powers of x squared, for x up to 4, where erf rounds to 1.
_ERF = (
    1.12837927,
    0.102769055,
    -1.91826995e-4,
    -6.19789608e-4,
    8.76399136e-5,
    -5.66903999e-6,
    1.41894627e-7,
)
_LARGE = 1e9  # Adding 1 to it changes nothing in float32, and its square is still finite.


def _odd_polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    square = b.Mul(x, x)
    total = b.Mul(square, coefficients[-1])
    for coefficient in coefficients[-2:0:-1]:
        total = b.Mul(b.Add(total, coefficient), square)
    return b.Mul(b.Add(total, coefficients[0]), x)


def _erf(b: Builder, x: Value) -> Value:
    return b.Tanh(_odd_polynomial(b, b.Clip(x, -4, 4), _ERF))


def _tanh(b: Builder, x: Value) -> Value:
    """Lambert's continued fraction at half the argument, then the doubling formula."""
    half = b.Mul(b.Clip(x, -10, 10), 0.5)
    square, tail = b.Mul(half, half), b.constant(21, np.float32)
    for odd in range(19, 0, -2):
        tail = b.Add(b.Div(square, tail), odd)
    small = b.Div(half, tail)
    return b.Div(b.Mul(small, 2), b.Add(b.Mul(small, small), 1))


def _atan(b: Builder, x: Value) -> Value:
    """Halving the angle three times leaves one for which a short series is enough."""
    x = b.Clip(x, -_LARGE, _LARGE)
    for _ in range(3):
        x = b.Div(x, b.Add(b.Sqrt(b.Add(b.Mul(x, x), 1)), 1))
    return _odd_polynomial(b, x, [8 * (-1) ** k / (2 * k + 1) for k in range(5)])


def _excess(b: Builder, x: Value) -> Value:
    return b.Log(b.Max(b.Div(x, _LARGE), 1))


def _asinh(b: Builder, x: Value) -> Value:
    near = b.Min(b.Abs(x), _LARGE)
    square = b.Mul(near, near)
    inner = b.Add(near, b.Div(square, b.Add(b.Sqrt(b.Add(square, 1)), 1)))
    return b.Mul(b.Sign(x), b.Add(b.Log1p(inner), _excess(b, b.Abs(x))))


def _acosh(b: Builder, x: Value) -> Value:
    over = b.Sub(b.Min(x, _LARGE), 1)
    return b.Add(b.Log1p(b.Add(over, b.Mul(b.Sqrt(over), b.Sqrt(b.Add(over, 2))))), _excess(b, x))


# Their constants suit float32 alone.
_FOR_FLOAT32 = {"Erf": _erf, "Tanh": _tanh, "Atan": _atan, "Asinh": _asinh, "Acosh": _acosh}


@rewrites(*_FOR_FLOAT32)
def approximation(b: Builder, node: Node, x: Value) -> Value:
    require(dtype(x) == FLOAT)
    return _FOR_FLOAT32[node.op_type](b, x)


def _log1p(b: Builder, x: Value) -> Value:
    """Takes back what rounding added to 1 + x, where that matters."""
    near = b.Clip(x, -0.5, 1)
    rounded = b.Add(near, 1)
    return b.Sub(b.Log(b.Add(x, 1)), b.Div(b.Sub(b.Sub(rounded, 1), near), rounded))


def _cos(b: Builder, x: Value) -> Value:
    sine = b.Sin(b.Mul(x, 0.5))
    return b.Sub(1, b.Mul(b.Mul(sine, sine), 2))


def _cosh(b: Builder, x: Value) -> Value:
    root = b.Exp(b.Mul(b.Abs(x), 0.5))
    return b.Add(b.Mul(b.Mul(root, 0.5), root), b.Mul(b.Exp(b.Neg(b.Abs(x))), 0.5))


def _asin(b: Builder, x: Value) -> Value:
    cosine = b.Sqrt(b.Mul(b.Sub(1, x), b.Add(x, 1)))
    return b.Mul(b.Atan(b.Div(x, b.Add(cosine, 1))), 2)


_IDENTITIES: dict[str, Callable[[Builder, Value], Value]] = {
    "Log1p": _log1p,
    "Expm1": lambda b, x: b.Mul(b.Tanh(b.Mul(x, 0.5)), b.Add(b.Exp(x), 1)),
    "Cos": _cos,
    "Tan": lambda b, x: b.Div(b.Sin(x), b.Cos(x)),
    "Asin": _asin,
    "Acos": lambda b, x: b.Mul(b.Atan(b.Sqrt(b.Div(b.Sub(1, x), b.Add(x, 1)))), 2),
    "Cosh": _cosh,
    "Sinh": lambda b, x: b.Mul(b.Tanh(x), b.Cosh(x)),
    "Atanh": lambda b, x: b.Mul(b.Sub(b.Log1p(x), b.Log1p(b.Neg(x))), 0.5),
    "Relu": lambda b, x: b.Max(x, 0),
    "Sigmoid": lambda b, x: b.Reciprocal(b.Add(b.Exp(b.Neg(x)), 1)),
    "Softplus": lambda b, x: b.Add(b.Relu(x), b.Log1p(b.Exp(b.Neg(b.Abs(x))))),
    "HardSwish": lambda b, x: b.Mul(x, b.HardSigmoid(x, alpha=1 / 6, beta=0.5)),
}


@rewrites(*_IDENTITIES)
def identity(b: Builder, node: Node, x: Value) -> Value:
    return _IDENTITIES[node.op_type](b, x)


@rewrites("HardSigmoid")
def hard_sigmoid(b: Builder, node: Node, x: Value) -> Value:
    return b.Clip(b.Add(b.Mul(x, attribute(node, "alpha")), attribute(node, "beta")), 0, 1)


@rewrites("LeakyRelu", "PRelu")
def leaky(b: Builder, node: Node, x: Value, slope: Maybe = None) -> Value:
    return b.Add(b.Relu(x), b.Mul(b.Min(x, 0), attribute(node, "alpha", slope)))


@rewrites("Celu", "Elu", "Selu")
def exponential_unit(b: Builder, node: Node, x: Value) -> Value:
    alpha = attribute(node, "alpha")
    below = b.Div(b.Min(x, 0), alpha) if node.op_type == "Celu" else b.Min(x, 0)
    total = b.Add(b.Relu(x), scaled(b, b.Sub(b.Exp(below), 1), alpha))
    return scaled(b, total, attribute(node, "gamma", 1))


@rewrites("Gelu")
def gelu(b: Builder, node: Node, x: Value) -> Value:
    if attribute(node, "approximate") == "tanh":
        slope = math.sqrt(2 / math.pi)
        gate = b.Tanh(_odd_polynomial(b, x, [slope, 0.044715 * slope]))
    else:
        gate = b.Erf(b.Mul(x, math.sqrt(0.5)))
    return b.Mul(b.Mul(x, 0.5), b.Add(gate, 1))


@rewrites("Dropout")
def dropout(
    b: Builder, node: Node, x: Value, ratio: Maybe = None, training: Maybe = None
) -> Values:
    require(training is None or not array(training) or (ratio is not None and not array(ratio)))
    return [x, *(b.Expand(np.array(True), b.Shape(x)) for _ in node.outputs[1:])]
