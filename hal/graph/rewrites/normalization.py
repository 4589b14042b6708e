"""Normalizations. A variance is taken about the mean, since mean(x²) - mean(x)² cancels."""

import ml_dtypes
from onnx_ir import Node, Value

from hal.graph.building.builder import Builder
from hal.graph.nodes import attribute
from hal.graph.rewrites.steps import add_up, around, cut, filled, move_axis, reshape, restore
from hal.graph.rewrites.table import (
    Maybe,
    Values,
    axis_of,
    dtype,
    rank,
    require,
    require_room,
    rewrites,
    shape,
    size,
)


def _moments(b: Builder, x: Value, axes: list[int]) -> tuple[Value, Value, Value]:
    """The mean, the deviations from it, and the variance."""
    require_room(x)
    mean = b.ReduceMean(x, axes)
    deviations = b.Sub(x, mean)
    return mean, deviations, b.ReduceMean(b.Mul(deviations, deviations), axes)


def _spread(b: Builder, node: Node, variance: Value) -> Value:
    return b.Sqrt(b.Add(variance, attribute(node, "epsilon")))


def _per_channel(b: Builder, x: Value, parameter: Value) -> Value:
    return reshape(b, b.Cast(parameter, to=dtype(x)), [-1] + [1] * (rank(x) - 2))


@rewrites("LayerNormalization")
def layer_norm(b: Builder, node: Node, x: Value, scale: Value, bias: Maybe = None) -> Values:
    mean, deviations, variance = _moments(b, x, list(range(axis_of(node, x), rank(x))))
    spread = _spread(b, node, variance)
    y = b.Mul(b.Div(deviations, spread), scale)
    statistics = [b.Cast(v, to=attribute(node, "stash_type")) for v in (mean, b.Reciprocal(spread))]
    return [y if bias is None else b.Add(y, bias), *statistics]


@rewrites("RMSNormalization")
def rms_norm(b: Builder, node: Node, x: Value, scale: Value) -> Value:
    require_room(x)
    power = b.ReduceMean(b.Mul(x, x), list(range(axis_of(node, x), rank(x))))
    return b.Mul(b.Cast(b.Div(x, _spread(b, node, power)), to=dtype(scale)), scale)


@rewrites("GroupNormalization", "InstanceNormalization")
def group_norm(b: Builder, node: Node, x: Value, scale: Value, bias: Value) -> Value:
    groups = b.Reshape(x, [0, attribute(node, "num_groups", 0), -1])
    _, deviations, variance = _moments(b, groups, [2])
    y = b.Reshape(b.Div(deviations, _spread(b, node, variance)), b.Shape(x))
    return b.Add(b.Mul(y, _per_channel(b, x, scale)), _per_channel(b, x, bias))


@rewrites("BatchNormalization")
def batch_norm(b: Builder, node: Node, x: Value, *parameters: Value) -> Values:
    scale, bias, mean, variance = (_per_channel(b, x, parameter) for parameter in parameters)
    running = []
    if attribute(node, "training_mode"):
        mean, _, variance = _moments(b, x, [0, *range(2, rank(x))])
        momentum = attribute(node, "momentum")
        for old, new in zip(parameters[2:], (mean, variance), strict=True):
            update = b.Cast(reshape(b, new, [-1]), to=dtype(old))
            running.append(b.Add(b.Mul(old, momentum), b.Mul(update, 1 - momentum)))
    factor = b.Div(scale, _spread(b, node, variance))
    return [b.Add(b.Mul(b.Sub(x, mean), factor), bias), *running]


@rewrites("MeanVarianceNormalization")
def standardized(b: Builder, node: Node, x: Value) -> Value:
    _, deviations, variance = _moments(b, x, attribute(node, "axes"))
    return b.Div(deviations, b.Add(b.Sqrt(variance), attribute(node, "epsilon")))


@rewrites("LpNormalization")
def unit_length(b: Builder, node: Node, x: Value) -> Value:
    require(attribute(node, "p") in (1, 2))
    norm = b.op(f"ReduceL{attribute(node, 'p')}", x, [attribute(node, "axis")])
    divisor = b.Max(norm, float(ml_dtypes.finfo(dtype(x).numpy()).tiny))
    return b.Mul(b.Div(x, divisor), b.Sign(norm))  # The norm of tiny numbers can round to 0.


@rewrites("LRN")
def local_response(b: Builder, node: Node, x: Value) -> Value:
    require_room(x)
    width, channels = attribute(node, "size"), size(x, 1)
    squares = reshape(b, b.Mul(x, x), around(x, 1))
    padded = b.Pad(squares, [0, (width - 1) // 2, 0, 0, width // 2, 0])
    total = restore(b, node, add_up(b, (cut(b, padded, 1, i, i + channels) for i in range(width))))
    base = b.Add(b.Mul(total, attribute(node, "alpha") / width), attribute(node, "bias"))
    return b.Div(x, b.Pow(base, filled(x, [], attribute(node, "beta"))))


@rewrites("LogSoftmax")
def log_softmax(b: Builder, node: Node, x: Value) -> Value:
    """The largest term is 1. Summing the others apart keeps a tiny loss from rounding to 0."""
    axes = [axis_of(node, x)]
    shifted = b.Sub(x, b.ReduceMax(x, axes))
    terms = b.Exp(shifted)
    ones = b.Floor(terms)
    others = b.Add(b.ReduceSum(b.Sub(terms, ones), axes), b.Sub(b.ReduceSum(ones, axes), 1))
    return b.Sub(shifted, b.Log1p(others))


@rewrites("Softmax")
def softmax_of_rows(b: Builder, node: Node, x: Value) -> Value:
    axis = axis_of(node, x)
    moved = move_axis(b, x, axis, -1)
    rows = b.Softmax(reshape(b, moved, [-1, size(x, axis)]), axis=-1)
    return move_axis(b, reshape(b, rows, shape(moved)), rank(x) - 1, axis)
