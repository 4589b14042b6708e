"""Reductions, running totals and ranking."""

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np
from onnx_ir import Node, Value

from hal.graph.building.builder import Builder
from hal.graph.nodes import attribute, integers, operand
from hal.graph.rewrites.steps import (
    along,
    around,
    as_float,
    as_indices,
    counting,
    cut,
    filled,
    move_axis,
    reshape,
    restore,
)
from hal.graph.rewrites.table import (
    INT64,
    MAX_WORKING_ITEMS,
    Maybe,
    Values,
    axis_of,
    dtype,
    ints,
    is_float,
    rank,
    require,
    require_room,
    rewrites,
    shape,
    size,
)

_COMBINERS = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}
_BASIC = (*_COMBINERS, "ReduceMean")


def _axes(node: Node, x: Value) -> list[int]:
    given = [] if operand(node, 1) is None else ints(node.inputs[1])
    if not given and not attribute(node, "noop_with_empty_axes"):
        return list(range(rank(x)))
    return sorted({axis % rank(x) for axis in given})


def _reduce(b: Builder, op_type: str, node: Node, x: Value, keepdims: int | None = None) -> Value:
    axes = _axes(node, x)
    keepdims = attribute(node, "keepdims") if keepdims is None else keepdims
    return b.op(op_type, x, axes, keepdims=keepdims) if axes else x


@rewrites(*_BASIC)
def explicit_axes(b: Builder, node: Node, x: Value, axes: Maybe = None) -> Value:
    wanted = _axes(node, x)
    require(integers(axes) != wanted or not wanted or attribute(node, "noop_with_empty_axes"))
    return _reduce(b, node.op_type, node, x)


@rewrites("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare")
def through_sum(b: Builder, node: Node, x: Value, *_: Maybe) -> Value:
    require_room(x)
    if node.op_type != "ReduceLogSum":
        x = b.Abs(x) if node.op_type == "ReduceL1" else b.Mul(x, x)
    total = _reduce(b, "ReduceSum", node, x)
    last = {"ReduceL2": "Sqrt", "ReduceLogSum": "Log"}.get(node.op_type, "Identity")
    return b.op(last, total)


@rewrites("ReduceLogSumExp")
def log_sum_exp(b: Builder, node: Node, x: Value, *_: Maybe) -> Value:
    require(is_float(x))
    require_room(x)
    largest = float(ml_dtypes.finfo(dtype(x).numpy()).max)
    peak = b.Clip(_reduce(b, "ReduceMax", node, x, 1), -largest, largest)
    total = b.Add(b.Log(_reduce(b, "ReduceSum", node, b.Exp(b.Sub(x, peak)), 1)), peak)
    axes = _axes(node, x)
    return total if attribute(node, "keepdims") or not axes else b.Squeeze(total, axes)


def _as_rows(b: Builder, node: Node, x: Value) -> Value:
    """A matrix with a row for each item of the output."""
    axes = _axes(node, x)
    kept = [axis for axis in range(rank(x)) if axis not in axes]
    length = math.prod(size(x, axis) for axis in axes)
    require(length)
    return reshape(b, b.Transpose(x, perm=kept + axes) if rank(x) else x, [-1, length])


@rewrites(*_BASIC)
def over_rows(b: Builder, node: Node, x: Value, *_: Maybe) -> Value:
    rows = _as_rows(b, node, x)
    return restore(b, node, b.op(node.op_type, rows, [1]) if size(rows, 1) > 1 else rows)


@rewrites("ReduceMean")
def mean_through_sum(b: Builder, node: Node, x: Value, *_: Maybe) -> Value:
    require_room(x)
    count = math.prod(size(x, axis) for axis in _axes(node, x))
    return b.Div(_reduce(b, "ReduceSum", node, x), count)


@rewrites("ReduceSum")
def sum_as_product(b: Builder, node: Node, x: Value, *_: Maybe) -> Value:
    rows = _as_rows(b, node, x)
    return restore(b, node, b.MatMul(rows, filled(x, [size(rows, 1), 1], 1)))


@rewrites("ReduceMax", "ReduceMin")
def opposite_extreme(b: Builder, node: Node, x: Value, *_: Maybe) -> Value:
    require(is_float(x))
    other = "ReduceMin" if node.op_type == "ReduceMax" else "ReduceMax"
    return b.Neg(_reduce(b, other, node, b.Neg(x)))


@rewrites(*_COMBINERS)
def by_halving(b: Builder, node: Node, x: Value, *_: Maybe) -> Value:
    rows = _as_rows(b, node, x)
    while (length := size(rows, 1)) > 1:
        half = length // 2
        pairs = b.op(
            _COMBINERS[node.op_type], cut(b, rows, 1, 0, half), cut(b, rows, 1, half, 2 * half)
        )
        rows = b.Concat(pairs, cut(b, rows, 1, 2 * half, length), axis=1)
    return restore(b, node, rows)


@rewrites("GlobalAveragePool", "GlobalMaxPool")
def global_pool(b: Builder, node: Node, x: Value) -> Value:
    op_type = "ReduceMax" if node.op_type == "GlobalMaxPool" else "ReduceMean"
    return b.op(op_type, x, list(range(2, rank(x)))) if rank(x) > 2 else x


@rewrites("GlobalLpPool")
def global_norm(b: Builder, node: Node, x: Value) -> Value:
    p = attribute(node, "p")
    total = b.ReduceSum(b.Pow(b.Abs(x), filled(x, [], p)), list(range(2, rank(x))))
    return b.Pow(total, filled(x, [], 1 / p))


def _log_add_exp(b: Builder, x: Value, y: Value) -> Value:
    """Where the gap is NaN, so is the larger, or else both are the same infinity."""
    larger, gap = b.Where(b.Or(b.Greater(x, y), b.IsNaN(x)), x, y), b.Abs(b.Sub(x, y))
    return b.Add(larger, b.Log1p(b.Exp(b.Where(b.Less(gap, np.inf), b.Neg(gap), -np.inf))))


_RUNNING: dict[str, tuple[Callable[[Builder, Value, Value], Value], float]] = {
    "CumProd": (lambda b, x, y: b.Mul(x, y), 1),
    "CumSum": (lambda b, x, y: b.Add(x, y), 0),
    "LogCumSumExp": (_log_add_exp, -np.inf),
}


@rewrites(*_RUNNING)
def running(b: Builder, node: Node, x: Value, axis: Maybe = None) -> Value:
    """Combines each item with the one 1, 2, 4... places before it."""
    along_axis = axis_of(node, x) if axis is None else ints(axis)[0] % rank(x)
    outer, length, inner = sizes = around(x, along_axis)
    combine, neutral = _RUNNING[node.op_type]

    def shifted(items: Value, by: int) -> Value:
        blank = filled(x, [outer, by, inner], neutral)
        if attribute(node, "reverse"):
            return b.Concat(cut(b, items, 1, by, length), blank, axis=1)
        return b.Concat(blank, cut(b, items, 1, 0, length - by), axis=1)

    total = reshape(b, x, sizes)
    if attribute(node, "exclusive"):
        total = shifted(total, 1)
    for bit in range((length - 1).bit_length()):
        total = combine(b, total, shifted(total, 2**bit))
    return restore(b, node, total)


@rewrites("ArgMax", "ArgMin")
def position_in_rows(b: Builder, node: Node, x: Value) -> Value:
    axis = axis_of(node, x)
    rows = reshape(b, move_axis(b, x, axis, -1), [-1, size(x, axis)])
    return restore(b, node, b.again(node, rows, axis=1, keepdims=0)[0])


def _keeping_nan(b: Builder, result: Value, x: Value, axis: int) -> Value:
    """Comparisons skip a NaN, so it is put back wherever the axis has one."""
    if not is_float(x):
        return result
    peak = b.Cast(b.ReduceMax(x, [axis]), to=dtype(result))
    return b.Add(result, b.Mul(b.Clip(peak, 0, 1), 0))


@rewrites("ArgMax", "ArgMin")
def position_by_comparing(b: Builder, node: Node, x: Value) -> Value:
    axis = axis_of(node, x)
    places = along(counting(size(x, axis)), axis, rank(x))
    hits = as_float(b, b.Equal(x, b.op(node.op_type.replace("Arg", "Reduce"), x, [axis])))
    if attribute(node, "select_last_index"):
        found = b.ReduceMax(b.Mul(hits, places), [axis])
    else:
        found = b.Sub(places.max(), b.ReduceMax(b.Mul(hits, places.max() - places), [axis]))
    return b.Cast(restore(b, node, _keeping_nan(b, found, x, axis)), to=INT64)


@rewrites("Hardmax")
def hardmax(b: Builder, node: Node, x: Value) -> Value:
    axis = axis_of(node, x)
    places = along(counting(size(x, axis)), axis, rank(x))
    return b.Cast(b.Equal(as_float(b, b.ArgMax(x, axis=axis)), places), to=dtype(x))


@rewrites("TopK")
def top_by_counting(b: Builder, node: Node, x: Value, k: Value) -> Values:
    """An item's rank is the number that beat it, so this is only for short axes."""
    axis, (count,) = axis_of(node, x), ints(k)
    length, moved = size(x, axis), move_axis(b, x, axis, -1)
    require(math.prod(shape(x)) * length <= MAX_WORKING_ITEMS)
    places = counting(length)
    mine, theirs = reshape(b, moved, [-1, length, 1]), reshape(b, moved, [-1, 1, length])
    better = b.op("Greater" if attribute(node, "largest") else "Less", theirs, mine)
    earlier = b.Mul(as_float(b, b.Equal(theirs, mine)), np.tri(length, k=-1, dtype=np.float32))
    ranks = b.ReduceSum(b.Add(as_float(b, better), earlier), [2])
    chosen = b.Mul(as_float(b, b.Equal(ranks, places[:count])), places[:, None])
    found = reshape(b, b.ReduceMax(chosen, [1]), [*shape(moved)[:-1], count])
    found = move_axis(b, found, rank(x) - 1, axis)
    values = _keeping_nan(b, b.GatherElements(x, as_indices(b, found), axis=axis), x, axis)
    return [values, b.Cast(_keeping_nan(b, found, x, axis), to=INT64)]
