"""Gathering and scattering. The core has checked that the indices are in range."""

import math

import numpy as np
from onnx_ir import Node, Value

from hal.graph.building.builder import Builder
from hal.graph.nodes import attribute, non_negative
from hal.graph.rewrites.steps import (
    along,
    around,
    as_float,
    as_indices,
    counting,
    cut,
    reshape,
    restore,
    scaled,
)
from hal.graph.rewrites.table import (
    EXACT_IN_FLOAT,
    INT32,
    MAX_WORKING_ITEMS,
    Values,
    array,
    axis_of,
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

_MAX_RUNS = 64


def _places(b: Builder, indices: Value, length: int | Array) -> Value:
    """The indices counted from the start, as floats. Even a bad one ends up within the tensor."""
    require(np.max(length) <= EXACT_IN_FLOAT)
    count, places = np.asarray(length, np.float32), as_float(b, indices)
    if not non_negative(indices):
        places = b.Add(places, b.Mul(b.Clip(b.Neg(places), 0, 1), count))
    return b.Min(b.Max(places, 0), count - 1)


@rewrites("Gather", "GatherElements", "ScatterElements")
def from_the_start(b: Builder, node: Node, x: Value, indices: Value, *rest: Value) -> Values:
    require(not non_negative(indices))
    places = _places(b, indices, size(x, attribute(node, "axis")))
    return b.again(node, x, as_indices(b, places), *rest)


@rewrites("Gather", "GatherElements", "ScatterElements")
def from_the_start_in_integers(
    b: Builder, node: Node, x: Value, indices: Value, *rest: Value
) -> Values:
    require(not non_negative(indices))
    behind = b.Cast(b.Less(indices, 0), to=dtype(indices))
    places = b.Add(indices, b.Mul(behind, size(x, attribute(node, "axis"))))
    places.meta["non_negative"] = True
    return b.again(node, x, places, *rest)


@rewrites("Gather")
def gather_as_slices(b: Builder, node: Node, x: Value, indices: Value) -> Value:
    axis = axis_of(node, x)
    places = array(indices).reshape(-1) % size(x, axis)
    breaks = np.flatnonzero(np.diff(places) != 1) + 1
    require(len(breaks) < _MAX_RUNS)
    parts = [cut(b, x, axis, int(run[0]), int(run[-1]) + 1) for run in np.split(places, breaks)]
    joined = b.Concat(*parts, axis=axis)
    return b.Squeeze(joined, [axis]) if rank(indices) == 0 else restore(b, node, joined)


@rewrites("Gather")
def gather_rows(b: Builder, node: Node, x: Value, indices: Value) -> Value:
    """As rows of a matrix, by a vector of indices."""
    axis = axis_of(node, x)
    require((rank(x), attribute(node, "axis"), rank(indices)) != (2, 0, 1))
    outer, length, inner = around(x, axis)
    if outer > 1:
        x = b.Transpose(reshape(b, x, [outer, length, inner]), perm=[1, 0, 2])
    rows = b.Gather(reshape(b, x, [length, outer * inner]), reshape(b, indices, [-1]))
    if outer > 1:
        rows = b.Transpose(reshape(b, rows, [-1, outer, inner]), perm=[1, 0, 2])
    return restore(b, node, rows)


def _element_rows(b: Builder, node: Node, x: Value, indices: Value) -> tuple[Value, Value]:
    axis, sizes = axis_of(node, x), shape(x)
    window = [slice(1 if i == axis else n) for i, n in enumerate(shape(indices))]
    starts = counting(math.prod(sizes)).reshape(sizes)[tuple(window)]
    steps = scaled(b, _places(b, indices, sizes[axis]), math.prod(sizes[axis + 1 :]))
    return reshape(b, x, [-1, 1]), reshape(b, b.Add(steps, starts), [-1])


def _nd_rows(b: Builder, node: Node, x: Value, indices: Value) -> tuple[Value, Value]:
    sizes, first, depth = shape(x), attribute(node, "batch_dims", 0), size(indices, -1)
    batches, indexed = math.prod(sizes[:first]), sizes[first : first + depth]
    starts = counting(batches * math.prod(indexed))[:: math.prod(indexed), None]
    strides = np.array([math.prod(indexed[i + 1 :]) for i in range(depth)], np.float32)
    places = _places(b, reshape(b, indices, [batches, -1, depth]), np.array(indexed))
    rows = b.Add(b.ReduceSum(b.Mul(places, strides), [2], keepdims=0), starts)
    return reshape(b, x, [batches * math.prod(indexed), -1]), reshape(b, rows, [-1])


def _rows(b: Builder, node: Node, x: Value, indices: Value) -> tuple[Value, Value]:
    """The data as a matrix, and the row that each index means, as a float."""
    return (_nd_rows if node.op_type.endswith("ND") else _element_rows)(b, node, x, indices)


@rewrites("GatherElements", "GatherND")
def as_gather(b: Builder, node: Node, x: Value, indices: Value) -> Value:
    matrix, rows = _rows(b, node, x, indices)
    return restore(b, node, b.Gather(matrix, as_indices(b, rows)))


_COMBINED = {
    "add": ("Add", "ReduceSum", 0),
    "mul": ("Mul", "ReduceProd", 1),
    "max": ("Max", "ReduceMax", -np.inf),
    "min": ("Min", "ReduceMin", np.inf),
}


@rewrites("ScatterElements", "ScatterND")
def scatter(b: Builder, node: Node, x: Value, indices: Value, updates: Value) -> Value:
    """Compares every row with every index, so it is only for small tensors."""
    matrix, rows = _rows(b, node, x, indices)
    (height, width), count = shape(matrix), size(rows, 0)
    require(height * width * count <= MAX_WORKING_ITEMS)
    own, updates = counting(height + count), reshape(b, updates, [count, width])
    hits = b.Equal(reshape(b, rows, [1, count]), own[:height, None])
    if attribute(node, "reduction") == "none":
        last = b.ReduceMax(b.Mul(as_float(b, hits), own[height:]), [1], keepdims=0)
        sources = as_indices(b, b.Max(last, own[:height]))
        return restore(b, node, b.Gather(b.Concat(matrix, updates, axis=0), sources))
    combine, reduce, neutral = known(_COMBINED.get(attribute(node, "reduction")))
    require(is_float(x) or math.isfinite(neutral))
    terms = b.Where(reshape(b, hits, [height, count, 1]), updates, neutral)
    return restore(b, node, b.op(combine, matrix, b.op(reduce, terms, [1], keepdims=0)))


@rewrites("OneHot")
def one_hot(b: Builder, node: Node, indices: Value, depth: Value, values: Value) -> Value:
    count, axes = int(array(depth).item()), rank(indices) + 1
    axis, classes = attribute(node, "axis") % axes, counting(count)
    places = as_float(b, b.Cast(indices, to=INT32) if is_float(indices) else indices)
    places = b.Add(places, b.Mul(b.Clip(b.Neg(places), 0, 1), count))
    hot = b.Equal(b.Unsqueeze(places, [axis]), along(classes, axis, axes))
    return b.Where(hot, cut(b, values, 0, 1, 2), cut(b, values, 0, 0, 1))
