"""Small steps that many rewrites take."""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from hal.graph import nodes
from hal.graph.building.builder import Builder
from hal.graph.rewrites.table import (
    EXACT_IN_FLOAT,
    FLOAT,
    INT32,
    dtype,
    is_float,
    known,
    rank,
    require,
    shape,
    size,
)
from hal.tensors import Array


def filled(value: ir.Value, sizes: Sequence[int], fill: float = 0) -> Array:
    return np.full(sizes, fill, dtype(value).numpy())


def along(items: Array, axis: int, count: int) -> Array:
    """A vector, shaped to broadcast along one of `count` axes."""
    return items.reshape([-1] + [1] * (count - axis - 1))


def around(value: ir.Value, axis: int) -> list[int]:
    """The shape with the axes before this one merged, and those after it."""
    sizes = shape(value)
    return [math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])]


def reshape(b: Builder, value: ir.Value, sizes: Sequence[int]) -> ir.Value:
    result = b.Reshape(value, np.array(sizes, np.int64))
    if nodes.non_negative(value):
        result.meta["non_negative"] = True
    return result


def restore(b: Builder, node: ir.Node, value: ir.Value) -> ir.Value:
    """The value, in the shape of the node's output."""
    return reshape(b, value, shape(node.outputs[0]))


def move_axis(b: Builder, value: ir.Value, source: int, target: int) -> ir.Value:
    order = list(range(rank(value)))
    order.insert(target % len(order), order.pop(source))
    return b.Transpose(value, perm=order)


def cut(b: Builder, value: ir.Value, axis: int, start: int, stop: int) -> ir.Value:
    whole = start == 0 and stop == known(value.shape)[axis]
    return value if whole else b.Slice(value, [start], [stop], [axis])


def take(b: Builder, value: ir.Value, indices: Array, axis: int = 0) -> ir.Value:
    if indices.ndim == 1 and np.array_equal(indices, np.arange(size(value, axis))):
        return value
    return b.Gather(value, indices.astype(np.int32), axis=axis)


def take_or_fill(
    b: Builder, value: ir.Value, indices: Array, axis: int, fill: float = 0
) -> ir.Value:
    """Like `take`, but an index of -1 gives `fill`."""
    if (indices < 0).any():
        sizes = shape(value)
        indices = np.where(indices < 0, sizes[axis], indices)
        sizes[axis] = 1
        value = b.Concat(value, filled(value, sizes, fill), axis=axis)
    return take(b, value, indices, axis)


def as_float(b: Builder, value: ir.Value) -> ir.Value:
    return b.Cast(value, to=FLOAT)


def as_indices(b: Builder, value: ir.Value) -> ir.Value:
    """Whole numbers that the caller knows not to be negative, for a Gather."""
    result = b.Cast(value, to=INT32)
    result.meta["non_negative"] = True
    return result


def counting(count: int) -> Array:
    """0, 1, 2... as floats, in which every runtime can do arithmetic."""
    require(count <= EXACT_IN_FLOAT)
    return np.arange(count, dtype=np.float32)


def add_up(b: Builder, terms: Iterable[ir.Value]) -> ir.Value:
    return functools.reduce(b.Add, terms)


def scaled(b: Builder, value: ir.Value, factor: float) -> ir.Value:
    require(is_float(value) or factor == int(factor))
    return value if factor == 1 else b.Mul(value, factor)
