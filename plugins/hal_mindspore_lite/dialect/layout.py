"""Operators that move data, or make and read shapes."""

import numpy as np
import onnx_ir as ir

from hal.plugin.graph import attribute, static_shape
from hal.plugin.graph import operand as optional
from hal_mindspore_lite.dialect.operands import (
    axis_of,
    dims,
    fixed,
    is_float,
    listed,
    operand,
    rank,
)
from hal_mindspore_lite.dialect.table import ANY, FLOATS, constants, operator, sizes, unless
from hal_mindspore_lite.dialect.writer import INT32, INT32_RANGE, Operand, Writer

_MAX_PAD_RANK = 6


def flipped(w: Writer, x: Operand, axis: int) -> str:
    return w.op("Slice", x, [-1], [INT32_RANGE.min], [axis], [-1])


@operator("Identity", ANY)
def _identity(w: Writer, node: ir.Node) -> str:
    return w.name(operand(node))


@operator("Reshape", ANY, sizes(1))
def _reshape(w: Writer, node: ir.Node) -> str:
    """`allowzero` crashes the converter, and means nothing where no tensor is empty."""
    x, shape = operand(node), static_shape(node.outputs[0])
    if shape == ():  # An empty shape hangs it.
        return w.op("Squeeze", w.reshape(x, [1]), axes=[0])
    return w.reshape(x, list(shape) if shape and static_shape(x) else operand(node, 1))


@operator("Squeeze Unsqueeze", ANY, constants(1))
def _squeeze(w: Writer, node: ir.Node) -> str:
    x = operand(node)
    count = max(rank(x), rank(node.outputs[0]))
    if rank(x) == rank(node.outputs[0]):
        return w.name(x)
    axes = listed(node, 1) or [axis for axis, size in enumerate(dims(x)) if size == 1]
    return w.op(node.op_type, x, axes=sorted(axis % count for axis in axes))


@operator("Transpose", ANY)
def _transpose(w: Writer, node: ir.Node) -> str:
    x = operand(node)
    order = list(attribute(node, "perm", None) or reversed(range(rank(x))))
    if order == sorted(order):
        return w.name(x)
    if rank(x) != 4:
        return w.op("Transpose", x, perm=order)
    # Kept apart from those that the converter puts around layers, with which it merges wrongly.
    return w.copy(w.op("Transpose", w.copy(x), perm=order))


@operator("Concat", ANY)
def _concat(w: Writer, node: ir.Node) -> str:
    return w.op("Concat", *node.inputs, axis=axis_of(node, 0))


@operator("Expand Tile", ANY, sizes(1))
def _repeat(w: Writer, node: ir.Node) -> str:
    if not rank(node.outputs[0]) or dims(operand(node, 1)) == [0]:
        return w.name(operand(node))
    return w.op(node.op_type, *node.inputs)


def _slice_bounds(node: ir.Node, axes: list[int], steps: list[int]) -> tuple[Operand, Operand]:
    """Constant bounds are brought into range here, which the kernel doesn't always do."""
    lengths = [dims(operand(node))[axis] for axis in axes]
    if fixed(node, 1) is None or fixed(node, 2) is None:
        return operand(node, 1), operand(node, 2)
    starts, ends = listed(node, 1), listed(node, 2)
    for at, (length, step) in enumerate(zip(lengths, steps, strict=True)):
        if length is not None:
            start, end, _ = slice(max(starts[at], -length), ends[at], step).indices(length)
            starts[at], ends[at] = start, end if end >= 0 else INT32_RANGE.min
    return starts, ends


@operator("Slice", ANY, sizes(1, 2), constants(3, 4))
def _slice(w: Writer, node: ir.Node) -> str:
    x = operand(node)
    axes = [axis % rank(x) for axis in listed(node, 3) or range(dims(operand(node, 1))[0] or 0)]
    if not axes:
        return w.name(x)
    steps = listed(node, 4) or [1] * len(axes)
    return w.like(x, w.op("Slice", w.number(x), *_slice_bounds(node, axes, steps), axes, steps))


def _pad_refusal(node: ir.Node) -> str | None:
    x, mode, pads = operand(node), attribute(node, "mode", "constant"), listed(node, 1)
    if optional(node, 3) is not None:
        return "it needs pads for every axis"
    if min(pads, default=0) < 0 or not 0 < rank(x) <= _MAX_PAD_RANK:
        return f"it can't crop, or pad a tensor of more than {_MAX_PAD_RANK} axes"
    within = all(not pad or pad < (size or 0) for pad, size in zip(pads, dims(x) * 2, strict=True))
    if mode == "constant" or (mode == "reflect" and within and rank(x) <= 4):
        return None
    return f"it gets this {mode} padding wrong"


@operator("Pad", FLOATS, constants(1, 2), _pad_refusal)
def _pad(w: Writer, node: ir.Node) -> str:
    x, pads, mode = operand(node), listed(node, 1), attribute(node, "mode", "constant")
    if not any(pads):
        return w.name(x)
    filling = [float(value) for value in listed(node, 2) or [0]] if mode == "constant" else []
    return w.op("Pad", x, pads, *filling, mode=mode)


@operator("Gather GatherElements", ANY)
def _gather(w: Writer, node: ir.Node) -> str:
    x = operand(node)
    return w.like(x, w.op(node.op_type, w.number(x), operand(node, 1), axis=axis_of(node, 0)))


def _indexed_sizes(node: ir.Node) -> list[int]:
    """Of the axes that GatherND or ScatterND indexes. Zero where one is unknown."""
    depth = dims(operand(node, 1))[-1]
    return [size or 0 for size in dims(operand(node))[:depth]] if depth else [0]


def _from_the_front(w: Writer, node: ir.Node) -> Operand:
    """The N-d kernels fail on a negative index, or skip it."""
    indices, lengths = operand(node, 1), _indexed_sizes(node)
    if (array := fixed(node, 1)) is not None:
        return np.where(array < 0, array + lengths, array)
    return w.op("Add", indices, w.op("Mul", w.cast(w.op("Less", indices, 0), INT32), lengths))


_FIXED_INDEXED_AXES = unless(lambda node: all(_indexed_sizes(node)), "it needs fixed sizes")


@operator(
    "GatherND",
    ANY,
    _FIXED_INDEXED_AXES,
    unless(lambda node: not attribute(node, "batch_dims", 0), "it ignores batch_dims"),
)
def _gather_nd(w: Writer, node: ir.Node) -> str:
    # An extra axis keeps the result from being a scalar, which the kernel can't give.
    indices = w.op("Unsqueeze", _from_the_front(w, node), axes=[0])
    return w.op("Squeeze", w.op("GatherND", operand(node), indices), axes=[0])


@operator(
    "ScatterND",
    ANY,
    _FIXED_INDEXED_AXES,
    unless(lambda node: attribute(node, "reduction", "none") == "none", "it ignores reduction"),
    unless(lambda node: rank(operand(node, 1)) > 1, "it needs a list of indices"),
)
def _scatter_nd(w: Writer, node: ir.Node) -> str:
    x, updates = operand(node), operand(node, 2)
    return w.like(x, w.op("ScatterND", w.number(x), _from_the_front(w, node), w.number(updates)))


@operator("Shape", ANY, unless(lambda node: rank(operand(node)), "it has no empty tensors"))
def _shape(w: Writer, node: ir.Node) -> str:
    """The converter ignores `start` and `end`."""
    x = operand(node)
    axes = list(range(rank(x)))[attribute(node, "start", 0) : attribute(node, "end", None)]
    shape = w.op("Shape", x)
    return shape if len(axes) == rank(x) else w.op("Gather", shape, axes, axis=0)


@operator("ConstantOfShape", ANY, sizes(0))
def _constant_of_shape(w: Writer, node: ir.Node) -> str:
    value = attribute(node, "value", None)
    return w.op("Expand", np.zeros(1) if value is None else np.asarray(value), operand(node))


def _counts_in_integers(node: ir.Node) -> bool:
    return not is_float(optional(node, 0))


@operator("Range", ANY, sizes(0, 1, 2), unless(_counts_in_integers, "it takes only integers"))
def _range(w: Writer, node: ir.Node) -> str:
    return w.op("Range", *node.inputs)
