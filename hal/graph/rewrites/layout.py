"""Operators that only move items about."""

import itertools
import math
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from hal.graph.building.builder import Builder
from hal.graph.building.folding import MAX_FOLDED_ITEMS
from hal.graph.building.inference import input_kind
from hal.graph.nodes import attribute, dimensions, integers, operand
from hal.graph.rewrites.steps import (
    around,
    as_float,
    counting,
    cut,
    filled,
    reshape,
    restore,
    take,
    take_or_fill,
)
from hal.graph.rewrites.table import (
    BOOL,
    Maybe,
    Values,
    array,
    axis_of,
    dtype,
    ints,
    known,
    rank,
    require,
    rewrites,
    shape,
    size,
)

MOVES = (
    *("CenterCropPad", "Compress", "Concat", "DepthToSpace", "Expand", "Gather", "GatherElements"),
    *("GatherND", "Pad", "ReverseSequence", "ScatterElements", "ScatterND", "Slice"),
    *("SpaceToDepth", "Split", "TensorScatter", "Tile", "Transpose", "Trilu"),
)


@rewrites("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
def plain_reshape(b: Builder, node: Node, x: Value, *_: Maybe) -> Value:
    sizes = known(dimensions(node.outputs[0]))
    require(sum(not isinstance(n, int) for n in sizes) <= 1 and 0 not in sizes)
    return reshape(b, x, [n if isinstance(n, int) else -1 for n in sizes])


@rewrites("Identity")
def times_one(b: Builder, node: Node, x: Value) -> Value:
    return b.And(x, x) if dtype(x) == BOOL else b.Mul(x, 1)


@rewrites("Flatten")
def flatten(b: Builder, node: Node, x: Value) -> Value:
    axis = attribute(node, "axis")
    axis += rank(x) if axis < 0 else 0
    require(axis in (0, 1))
    return b.Reshape(x, [0 if axis else 1, -1])


@rewrites("EyeLike")
def eye(b: Builder, node: Node, x: Value) -> Value:
    rows, columns = shape(x)
    return b.constant(np.eye(rows, columns, attribute(node, "k")), dtype(node.outputs[0]).numpy())


@rewrites("Split")
def split(b: Builder, node: Node, x: Value, given: Maybe = None) -> Values:
    axis = axis_of(node, x)
    lengths = integers(given) or [size(part, axis) for part in node.outputs]
    edges = itertools.accumulate(lengths, initial=0)
    return [cut(b, x, axis, start, stop) for start, stop in itertools.pairwise(edges)]


@rewrites("Concat")
def concat_in_three_axes(b: Builder, node: Node, *parts: Value) -> Value:
    axis = axis_of(node, parts[0])
    require((rank(parts[0]), attribute(node, "axis")) != (3, 1))
    return restore(b, node, b.Concat(*(reshape(b, p, around(p, axis)) for p in parts), axis=1))


@rewrites("Concat")
def concat_in_halves(b: Builder, node: Node, *parts: Value) -> Values:
    require(len(parts) > 2)
    while len(parts) > 2:
        parts = tuple(b.again(node, *parts[i : i + 2])[0] for i in range(0, len(parts), 2))
    return b.again(node, *parts)


@rewrites("Transpose")
def transpose_fewer_axes(b: Builder, node: Node, x: Value) -> Value:
    """Leaves out axes of one, and merges those that stay together."""
    sizes = shape(x)
    kept = [axis for axis, n in enumerate(sizes) if n > 1]
    runs: list[list[int]] = []
    for axis in (axis for axis in attribute(node, "perm") if axis in kept):
        if runs and kept.index(axis) == kept.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    require(len(runs) < len(sizes))
    if len(runs) > 1:
        before = sorted(runs)
        merged = reshape(b, x, [math.prod(sizes[axis] for axis in run) for run in before])
        x = b.Transpose(merged, perm=[before.index(run) for run in runs])
    return restore(b, node, x)


@rewrites("Transpose")
def transpose_in_steps(b: Builder, node: Node, x: Value) -> Value:
    """Brings one axis at a time to its place, which never needs more than four."""
    sizes, order = shape(x), list(range(rank(x)))
    require(len(sizes) > 4)
    for place, axis in enumerate(attribute(node, "perm")):
        if (now := order.index(axis)) != place:
            groups = order[:place], order[place:now], [axis], order[now + 1 :]
            x = reshape(b, x, [math.prod(sizes[i] for i in group) for group in groups])
            x = b.Transpose(x, perm=[0, 2, 1, 3])
            order.insert(place, order.pop(now))
    return restore(b, node, x)


def _ranges(node: Node) -> dict[int, range]:
    """What a Slice keeps of each axis that it changes."""
    x, starts, ends, axes, steps = (operand(node, i) for i in range(5))
    count, ranges = len(ints(starts)), {}
    for axis, start, end, step in zip(
        range(count) if axes is None else ints(axes),
        ints(starts),
        ints(ends),
        [1] * count if steps is None else ints(steps),
        strict=True,
    ):
        length = size(known(x), axis)
        kept = range(length)[max(start, -length) : end : step]
        if kept != range(length):
            ranges[axis % rank(known(x))] = kept
    return ranges


@rewrites("Slice")
def plain_slice(b: Builder, node: Node, x: Value, *_: Maybe) -> Value:
    """With every axis named and every bound in range, and a Gather for what has a step."""
    ranges, sizes = _ranges(node), shape(x)
    plain = {axis: kept for axis, kept in ranges.items() if kept.step == 1 or len(kept) == 1}
    if plain:
        spans = [plain.get(axis, range(n)) for axis, n in enumerate(sizes)]
        bounds = [span[0] for span in spans], [span[-1] + 1 for span in spans]
        x = b.Slice(x, *bounds, list(range(len(sizes))), [1] * len(sizes))
    for axis in sorted(ranges.keys() - plain.keys()):
        x = take(b, x, np.array(ranges[axis]), axis)
    return x


@rewrites("Slice")
def slice_in_three_axes(b: Builder, node: Node, x: Value, *_: Maybe) -> Value:
    require(rank(x) > 3)
    for axis, kept in _ranges(node).items():
        sizes = shape(x)
        sizes[axis] = len(kept)
        end = kept.stop if kept.stop >= 0 else -size(x, axis) - 1
        part = b.Slice(reshape(b, x, around(x, axis)), [kept.start], [end], [1], [kept.step])
        x = reshape(b, part, sizes)
    return x


def _widths(node: Node, x: Value) -> list[tuple[int, int]]:
    pads, axes = ints(node.inputs[1]), operand(node, 3)
    widths = [(0, 0)] * rank(x)
    for index, axis in enumerate(range(rank(x)) if axes is None else ints(axes)):
        widths[axis] = pads[index], pads[index + len(pads) // 2]
    return widths


@rewrites("Pad")
def plain_pad(
    b: Builder, node: Node, x: Value, _: Value, fill: Maybe = None, *axes: Maybe
) -> Values:
    """With every axis named, and a Slice for negative pads."""
    widths = _widths(node, x)
    require(axes or np.min(widths) < 0 or not np.any(widths))
    for axis, (before, after) in enumerate(widths):
        if min(before, after) < 0:
            require(size(x, axis) + min(before, 0) + min(after, 0) >= 0)
            x = cut(b, x, axis, max(-before, 0), size(x, axis) + min(after, 0))
    pads = np.maximum(widths, 0).T.reshape(-1)
    return b.again(node, x, pads, fill) if pads.any() else [x]


@rewrites("Pad")
def pad_by_joining(b: Builder, node: Node, x: Value, _: Value, fill: Maybe = None) -> Value:
    mode, widths = attribute(node, "mode"), _widths(node, x)
    require(np.min(widths) >= 0 and mode in ("constant", "edge", "reflect", "wrap"))
    fill = b.constant(filled(x, [])) if fill is None else reshape(b, fill, [])
    for axis, width in enumerate(widths):
        sizes = shape(x)
        if mode == "constant":
            shapes = [[*sizes[:axis], n, *sizes[axis + 1 :]] for n in width]
            x = b.Concat(b.Expand(fill, shapes[0]), x, b.Expand(fill, shapes[1]), axis=axis)
        else:
            x = take(b, x, np.pad(np.arange(sizes[axis]), width, mode), axis)
    return x


@rewrites("Trilu")
def triangle(b: Builder, node: Node, x: Value, k: Maybe = None) -> Value:
    above = counting(size(x, -1)) - counting(size(x, -2))[:, None]
    offset = np.float32(0) if k is None else as_float(b, reshape(b, k, []))
    kept = b.op("GreaterOrEqual" if attribute(node, "upper") else "LessOrEqual", above, offset)
    return b.Where(kept, x, filled(x, []))


def by_gathering(b: Builder, node: Node) -> Values:
    """Runs the operator on the items' numbers, to learn where each goes. The last resort."""
    require(node.op_type in MOVES and attribute(node, "reduction", "none") == "none")
    require(node.op_type != "Gather" or rank(known(node.inputs[0])) > 1)
    inputs: list[Any] = list(node.inputs)
    pieces, count = [], 0
    for index, value in enumerate(inputs):
        if value is not None and input_kind(node.op_type, index) == input_kind(node.op_type, 0):
            items = math.prod(shape(value))
            require(count + items <= MAX_FOLDED_ITEMS)
            # From 1, so that the zeros which the operator itself adds stand out.
            inputs[index] = np.arange(count + 1, count + items + 1).reshape(shape(value))
            pieces.append(reshape(b, value, [items]))
            count += items
        elif value is not None:
            array(value)
    source = b.Concat(*pieces, axis=0)
    maps = [array(result) - 1 for result in b.again(node, *inputs)]
    return [reshape(b, take_or_fill(b, source, m.reshape(-1), 0), m.shape) for m in maps]
