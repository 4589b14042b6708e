"""Convolutions and pools."""

import math

import numpy as np
from onnx_ir import Node, Value

from hal.graph.building.builder import Builder
from hal.graph.building.defaults import spans
from hal.graph.nodes import attribute, attributes, constant
from hal.graph.rewrites.steps import (
    as_float,
    counting,
    filled,
    reshape,
    restore,
    take,
    take_or_fill,
)
from hal.graph.rewrites.table import (
    INT64,
    MAX_WORKING_ITEMS,
    Maybe,
    Values,
    dtype,
    is_float,
    known,
    rank,
    require,
    rewrites,
    shape,
    size,
)
from hal.tensors import Array

_POOLS = ("AveragePool", "LpPool", "MaxPool")


def _pads(node: Node) -> tuple[list[int], list[int]]:
    require(attribute(node, "auto_pad") == "NOTSET")
    pads = known(attribute(node, "pads"))
    return pads[: len(pads) // 2], pads[len(pads) // 2 :]


def _with_bias(b: Builder, y: Value, bias: Maybe) -> Value:
    return y if bias is None else b.Add(y, reshape(b, bias, [-1] + [1] * (rank(y) - 2)))


def _lowest(x: Value) -> float:
    return -np.inf if is_float(x) else float(dtype(x).min)


@rewrites("Conv", "ConvTranspose", *_POOLS)
def in_two_dimensions(b: Builder, node: Node, x: Value, *weights: Value) -> Value:
    require(len(node.outputs) == 1)
    require(rank(x) == 3)
    (before,), (after,) = _pads(node)
    neutral = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 0}
    changes = {k: [n, *attribute(node, k)] for k, n in neutral.items() if k in node.attributes}
    inputs = [b.Unsqueeze(value, [2]) for value in (x, *weights[:1])]
    (y,) = b.again(node, *inputs, *weights[1:], pads=[0, before, 0, after], **changes)
    return b.Squeeze(y, [2])


@rewrites("Conv", "ConvTranspose")
def bias_apart(b: Builder, node: Node, x: Value, w: Value, bias: Maybe = None) -> Value:
    require(bias is not None and constant(bias) is None)
    return _with_bias(b, b.again(node, x, w)[0], bias)


@rewrites("Conv")
def padded_first(b: Builder, node: Node, x: Value, *weights: Value) -> Values:
    before, after = _pads(node)
    require(any(before + after))
    padded = b.Pad(x, [0, 0, *before, 0, 0, *after])
    return b.again(node, padded, *weights, pads=[0] * 2 * len(before))


@rewrites("Conv", "ConvTranspose")
def group_by_group(b: Builder, node: Node, x: Value, w: Value, bias: Maybe = None) -> Value:
    count = attribute(node, "group")
    require(count > 1)
    parts = b.ops("Split", count, x, axis=1, num_outputs=count)
    kernels = b.ops("Split", count, w, axis=0, num_outputs=count)
    results = [b.again(node, *pair, group=1)[0] for pair in zip(parts, kernels, strict=True)]
    return _with_bias(b, b.Concat(*results, axis=1), bias)


def _positions(node: Node) -> list[Array]:
    """For each spatial axis, where each tap of each window falls: [taps, windows]."""
    settings = (attribute(node, name) for name in ("kernel_shape", "dilations", "strides"))
    axes = zip(*settings, _pads(node)[0], shape(node.outputs[0])[2:], strict=True)
    return [
        np.arange(taps)[:, None] * dilation + np.arange(windows) * stride - pad
        for taps, dilation, stride, pad, windows in axes
    ]


def _window_map(node: Node, x: Value) -> Array:
    """Which item of a channel each tap of each window reads, or -1 for padding."""
    taps, outputs = math.prod(attribute(node, "kernel_shape")), shape(node.outputs[0])[2:]
    require(math.prod(shape(x)[:2]) * taps * math.prod(outputs) <= MAX_WORKING_ITEMS)
    flat = np.zeros((1, 1), np.int64)
    for places, length in zip(_positions(node), shape(x)[2:], strict=True):
        outer, inner = flat[:, None, :, None], places[None, :, None, :]
        inside = (outer >= 0) & (inner >= 0) & (inner < length)
        flat = np.where(inside, outer * length + inner, -1).reshape(len(flat) * len(places), -1)
    return flat


def _windows(b: Builder, node: Node, x: Value, fill: float = 0) -> Value:
    """The items of every window: [channels of all images, taps, windows]."""
    channels, places = math.prod(shape(x)[:2]), _window_map(node, x)
    items = take_or_fill(b, reshape(b, x, [channels, -1]), places.reshape(-1), 1, fill)
    return reshape(b, items, [channels, *places.shape])


@rewrites("Conv")
def as_matrix_product(b: Builder, node: Node, x: Value, w: Value, bias: Maybe = None) -> Value:
    groups, depth = attribute(node, "group"), math.prod(shape(w)[1:])
    columns = reshape(b, _windows(b, node, x), [size(x, 0), groups, depth, -1])
    product = b.MatMul(reshape(b, w, [1, groups, -1, depth]), columns)
    return _with_bias(b, restore(b, node, product), bias)


@rewrites("ConvTranspose")
def as_convolution(b: Builder, node: Node, x: Value, w: Value, bias: Maybe = None) -> Value:
    """Spreads the input out with zeros, and mirrors the kernel."""
    groups, (inputs, outputs, *kernel) = attribute(node, "group"), shape(w)
    reach, target = spans(attributes(node)), shape(node.outputs[0])[2:]
    axes = zip(attribute(node, "strides"), _pads(node)[0], reach, target, strict=True)
    for axis, (stride, pad, span, length) in enumerate(axes, start=2):
        source, between = np.divmod(np.arange(length + span - 1) + pad - span + 1, stride)
        real = (between == 0) & (source >= 0) & (source < size(x, axis))
        x = take_or_fill(b, x, np.where(real, source, -1), axis)
    taps = math.prod(kernel)
    w = b.Transpose(reshape(b, w, [groups, inputs // groups, outputs, taps]), perm=[0, 2, 1, 3])
    w = reshape(b, take(b, w, np.arange(taps)[::-1], 3), [groups * outputs, -1, *kernel])
    return b.Conv(x, w, bias, group=groups, dilations=attribute(node, "dilations"))


def _divisors(node: Node, x: Value) -> Array:
    """How many items each window of an AveragePool counts."""
    counts = np.ones(())
    axes = zip(_positions(node), shape(x)[2:], *_pads(node), strict=True)
    for places, length, before, after in axes:
        # Implementations disagree on how to count a dilated window that overhangs the padding.
        dilated = max(attribute(node, "dilations")) > 1 and attribute(node, "count_include_pad")
        require(not dilated or places.max() < length + after)
        low, high = (
            (-before, length + after) if attribute(node, "count_include_pad") else (0, length)
        )
        counts = np.multiply.outer(counts, ((places >= low) & (places < high)).sum(axis=0))
    return np.maximum(counts, 1).astype(dtype(x).numpy())


@rewrites("AveragePool", "MaxPool")
def pool_without_padding(b: Builder, node: Node, x: Value) -> Value:
    require(len(node.outputs) == 1)
    before, after = _pads(node)
    require(any(before + after) or attribute(node, "ceil_mode"))
    ends = zip(_positions(node), shape(x)[2:], strict=True)
    pads = [0, 0, *before, 0, 0, *(max(int(places.max()) + 1 - n, 0) for places, n in ends)]
    padded = b.Pad(x, pads, _lowest(x) if node.op_type == "MaxPool" else None) if any(pads) else x
    (y,) = b.again(node, padded, pads=[0] * 2 * len(before), ceil_mode=0)
    if node.op_type == "MaxPool":
        return y
    correction = math.prod(attribute(node, "kernel_shape")) / _divisors(node, x)
    return y if (correction == 1).all() else b.Mul(y, correction)


@rewrites("AveragePool")
def average_of_windows(b: Builder, node: Node, x: Value) -> Value:
    return b.Div(restore(b, node, b.ReduceSum(_windows(b, node, x), [1])), _divisors(node, x))


@rewrites("LpPool")
def norm_of_windows(b: Builder, node: Node, x: Value) -> Value:
    p = attribute(node, "p")
    total = b.ReduceSum(_windows(b, node, b.Pow(b.Abs(x), filled(x, [], p))), [1])
    return restore(b, node, b.Pow(total, filled(x, [], 1 / p)))


@rewrites("MaxPool")
def largest_of_windows(b: Builder, node: Node, x: Value) -> Values:
    windows = _windows(b, node, x, _lowest(x))
    largest = b.ReduceMax(windows, [1])
    if len(node.outputs) == 1:
        return [restore(b, node, largest)]
    sizes, places = shape(x), _window_map(node, x)
    numbers = counting(math.prod(sizes)).reshape(-1, *sizes[2:])
    if attribute(node, "storage_order"):
        flipped = numbers.reshape(-1, *sizes[:1:-1])
        numbers = flipped.transpose(0, *range(flipped.ndim - 1, 0, -1))
    candidates = b.constant(numbers.reshape(len(numbers), -1)[:, np.maximum(places, 0)])
    hits = b.Mul(as_float(b, b.Equal(windows, largest)), (places >= 0).astype(np.float32))
    found = b.GatherElements(candidates, b.ArgMax(hits, axis=1), axis=1)
    return [restore(b, node, largest), b.Cast(restore(b, node, found), to=INT64)]
