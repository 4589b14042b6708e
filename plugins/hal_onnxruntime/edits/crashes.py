"""Keeping from each kernel the operands on which it ends the process or leaves its result unset.

A check has to act before its node runs, so it is part of the graph: a bad operand pushes an index
out of range, which is an error of the input like any other. Where shapes or constants rule the
fault out, there is no check.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin.graph import Editor, Splicer, attribute, dimensions, is_used, operand, take_over
from hal_onnxruntime.edits.adapt import DEFINED
from hal_onnxruntime.edits.loading import stored
from hal_onnxruntime.edits.qdq import dequantiser

_INT64 = ir.DataType.INT64
_FIRST_WITH_WHERE, _FIRST_WITH_ALLOWZERO = 9, 14
_INFERRED = "unk__"  # How ONNX names a size that it can't trace to an input.


def fail_if(b: Splicer, faulty: ir.Value, problem: str) -> None:
    """Make the first operand of the node that `b` serves wait until no item is `faulty`."""
    index, x = next((index, value) for index, value in enumerate(b.serves.inputs) if value)
    nothing = b.Gather([0], b.ReduceSum(b.Cast(faulty, to=_INT64), keepdims=0))
    b.nodes[-1].name = b.editor.fresh(f"hal: {problem}.")  # The driver finds it in the error.
    checked = b.Reshape(x, b.Add(b.Shape(x), nothing))
    checked.type, checked.shape = x.type, x.shape
    b.serves.replace_input_with(index, checked)


def _is_empty(b: Splicer, value: ir.Value) -> ir.Value:
    return b.Equal(b.Size(value), 0)


def _is_hollow(b: Splicer, value: ir.Value, axis: int) -> ir.Value:
    """Whether the value is empty, though it has slices along the axis."""
    return b.Xor(_is_empty(b, value), b.Equal(b.Gather(b.Shape(value), axis), 0))


def _may_be_empty(value: ir.Value | None, axes: Sequence[int] | None = None) -> bool:
    """On one of these axes, or on any."""
    sizes = dimensions(value)
    if sizes is not None and axes is not None:
        sizes = tuple(sizes[axis] for axis in axes if -len(sizes) <= axis < len(sizes))
    return sizes is None or not all(isinstance(size, int) and size for size in sizes)


def _not_empty(b: Splicer, node: Any, index: int, axes: Sequence[int] | None = None) -> None:
    if (x := operand(node, index)) and _may_be_empty(x, axes):
        sizes = b.Shape(x) if axes is None else b.Gather(b.Shape(x), axes)
        fail_if(b, b.Equal(sizes, 0), f"{node.op_type} takes no empty input")


def _has_pixels(b: Splicer, node: Any) -> None:
    """An empty batch does no harm."""
    if not _may_be_empty(x := node.inputs[0], range(2, 64)):
        return
    if node.op_type == "InstanceNormalization" and b.editor.opset >= _FIRST_WITH_ALLOWZERO:
        # The kernel is given an empty image as an empty batch, on which it reads nothing.
        sizes, filled = b.Shape(x), b.Cast(b.Greater(b.Size(x), 0), to=_INT64)
        batch, rest = b.Slice(sizes, [0], [1]), b.Slice(sizes, [1], [64])
        safe = b.Reshape(x, b.Concat(b.Mul(batch, filled), rest, axis=0), allowzero=1)
        b.replace(b.Reshape(*b.again(node, safe, *node.inputs[1:]), sizes, allowzero=1))
    else:
        fail_if(b, _is_hollow(b, x, 0), f"{node.op_type} takes no empty image")


def _has_steps(b: Splicer, node: Any) -> None:
    """After no steps the final states are zeros, which is right unless they started otherwise."""
    started = any(operand(node, index) is not None for index in (5, 6))
    _not_empty(b, node, 0, (0, 1) if started and any(map(is_used, node.outputs[1:])) else (1,))
    cell = node.outputs[2] if len(node.outputs) > 2 else None
    if started or not (cell and is_used(cell) and _may_be_empty(x := node.inputs[0], [0])):
        return
    if cell.dtype is None or b.editor.opset < _FIRST_WITH_WHERE:
        _not_empty(b, node, 0, [0])
    else:  # The kernel leaves the cell state unset.
        uses, after = list(cell.uses()), b.editor.at(node)
        take_over(cell, after.Where(_is_empty(after, x), 0, cell), uses)
        node.graph.insert_after(node, after.nodes)


def _has_batch(b: Splicer, node: Any) -> None:
    if b.editor.opset < 9:  # That form of Scan has a batch axis first.
        _not_empty(b, node, len(node.inputs) - 1, (0, 1))


def _has_slices(b: Splicer, node: Any) -> None:
    if (axis := attribute(node, "axis")) is not None and _may_be_empty(x := node.inputs[0]):
        fail_if(b, _is_hollow(b, x, axis), f"{node.op_type} can't compare empty slices")


def _has_frames(b: Splicer, node: Any) -> None:
    length = operand(node, 3)
    if length is None or np.all(stored(length)):
        _not_empty(b, node, 2)
    else:
        fail_if(b, b.Equal(b.Cast(length, to=_INT64), 0), "STFT takes no frames of length 0")


def possibly_empty_sum(node: Any, second: int = 1) -> int | None:
    """The axis of its first operand that a matrix product sums, unless that can't be empty."""
    if operand(node, second) is None:
        return None
    axis = -2 if attribute(node, "transA") else -1
    rows = -1 if attribute(node, "transB") else -2
    known = dimensions(node.inputs[second]) or ()
    rows = max(rows, -len(known)) if known else rows
    free = _may_be_empty(node.inputs[0], [axis]) and _may_be_empty(node.inputs[second], [rows])
    return axis if free else None


def has_terms(b: Splicer, node: Any, second: int = 1) -> None:
    """The integer kernels leave a sum of no terms unset. If the result is empty, that is right."""
    if axis := possibly_empty_sum(node, second):
        empty = b.Cast(b.Equal(b.Shape(b.serves.inputs[0]), 0), to=_INT64)
        own = b.Gather(empty, axis)
        only_that = b.Greater(b.Add(own, own), b.ReduceSum(empty, keepdims=0))
        fail_if(b, only_that, f"{node.op_type} can't sum an empty axis")


def _has_terms_if_fused(b: Splicer, node: Any) -> None:
    """The check goes before the DequantizeLinear, or there would be no fusion."""
    first = dequantiser(operand(node, 0))
    if first and first.outputs[0] is node.inputs[0] and dequantiser(operand(node, 1)):
        has_terms(b.editor.before(first), node)


def _fit_together(b: Splicer, node: Any, positions: Sequence[int], axis: int) -> None:
    """These kernels don't compare an empty operand's shape with the others', bar this axis.

    Only sizes that the caller chooses are checked. Those that the graph computes fit by design,
    unless it is only ONNX's definition of an operator that computes them.
    """
    values = [value for index in positions if (value := operand(node, index))]
    shapes = [dimensions(value) or () for value in values]
    if len(values) < 2 or not all(-len(shape) <= axis < len(shape) for shape in shapes):
        return
    others = [[s for at, s in enumerate(shape) if at != axis % len(shape)] for shape in shapes]
    computed = any(str(size).startswith(_INFERRED) for sizes in others for size in sizes)
    if computed and DEFINED not in node.metadata_props:
        return
    pairs = map(set, zip(*others, strict=False))
    if not any(None in s or (len(s) > 1 and (0 in s or str in map(type, s))) for s in pairs):
        return
    hollow = functools.reduce(b.Or, (_is_hollow(b, value, axis) for value in values))
    all_empty = functools.reduce(b.And, (_is_empty(b, value) for value in values))
    problem = f"{node.op_type} got an empty input whose shape doesn't fit the others"
    fail_if(b, b.And(hollow, b.Not(all_empty)), problem)


def _has_channels(b: Splicer, node: Any) -> None:
    """With a fixed count of none, it becomes a Conv of no groups."""
    if (dimensions(node.inputs[0]) or ())[1:2] == (0,):
        _not_empty(b, node, 0)
    else:
        _fit_together(b, node, (0, 3), -1)


def quotient_fits(b: Splicer, node: Any) -> None:
    dtype = node.inputs[0].dtype or node.inputs[1].dtype
    if dtype not in (ir.DataType.INT32, _INT64):
        return
    pairs = list(zip(node.inputs, np.array([dtype.min, -1], dtype.numpy()), strict=True))
    if all((array := stored(value)) is None or trigger in array for value, trigger in pairs):
        both = b.And(*(b.Equal(*pair) for pair in pairs))
        fail_if(b, both, f"{dtype.min} divided by -1 overflows {dtype.name.lower()}")


def _skip_empty_einsum(b: Splicer, node: Any) -> None:
    """With an empty operand, the result is all zeros, and only its shape is wanted.

    Each of its sizes is an operand's. So it follows from runs with 2 and with 3 in place of 0.
    """
    if not any(map(_may_be_empty, node.inputs)):
        return
    shapes = [b.Shape(x) for x in node.inputs]
    zeros, usual = (
        Splicer(b.editor, ir.Graph([], [], nodes=[], name=name), node)
        for name in ("zeros", "usual")
    )

    def shape_with(b: Splicer, size: int) -> ir.Value:
        filled = (b.Add(s, b.Mul(b.Cast(b.Equal(s, 0), to=_INT64), size)) for s in shapes)
        return b.Shape(*b.again(node, *map(b.ConstantOfShape, filled)))

    sizes = zeros.Sub(zeros.Mul(shape_with(zeros, 2), 3), zeros.Mul(shape_with(zeros, 3), 2))
    if dtype := next((value.dtype for value in node.inputs if value.dtype), None):
        zero = b.constant(0, dtype.numpy())
    else:  # As after another domain's operator. A sum of none of its items has an operand's type.
        none = zeros.Slice(zeros.Reshape(node.inputs[0], [-1]), [0], [0])
        zero = zeros.ReduceSum(none, keepdims=0)
    results = {zeros: zeros.Expand(zero, sizes), usual: usual.again(node, *node.inputs)[0]}
    for branch, result in results.items():
        result.type = node.outputs[0].type
        branch.graph.outputs.append(result)
    empty = b.Equal(b.ReduceProd(b.Concat(*shapes, axis=0), keepdims=0), 0)
    b.replace(b.If(empty, then_branch=zeros.graph, else_branch=usual.graph))


_CHECKS: dict[str, Callable[[Splicer, Any], None]] = {
    "Attention": lambda b, n: None if n.domain else _fit_together(b, n, (0, 1, 2, 4, 5), -2),
    "CausalConvWithState": _has_channels,
    "Concat": lambda b, n: _fit_together(b, n, range(len(n.inputs)), attribute(n, "axis", 1)),
    "ConvInteger": lambda b, node: _not_empty(b, node, 1),
    "ConvTranspose": _has_pixels,
    "Div": quotient_fits,
    "DynamicQuantizeLSTM": lambda b, node: _not_empty(b, node, 0, (0, 1)),
    "DynamicQuantizeMatMul": has_terms,
    "Einsum": _skip_empty_einsum,
    "GRU": lambda b, node: _not_empty(b, node, 0),
    "Gemm": _has_terms_if_fused,
    "InstanceNormalization": _has_pixels,
    "Inverse": lambda b, node: _not_empty(b, node, 0, (-2, -1)),
    "LSTM": _has_steps,
    "MatMul": _has_terms_if_fused,
    "MatMulInteger": has_terms,
    "MatMulIntegerToFloat": has_terms,
    "MultiHeadAttention": lambda b, n: _not_empty(b, n, 0, [-1]) if n.inputs[0].shape else None,
    "QGemm": lambda b, node: has_terms(b, node, 3),
    "QLinearConv": lambda b, node: _not_empty(b, node, 3),
    "QLinearMatMul": lambda b, node: has_terms(b, node, 3),
    "STFT": _has_frames,
    "Scan": _has_batch,
    "SkipLayerNormalization": lambda b, node: _fit_together(b, node, (0, 1), -1),
    "Unique": _has_slices,
}


def avoid_crashes(editor: Editor) -> None:
    for node in [node for node in editor.graph.all_nodes() if node.op_type in _CHECKS]:
        _CHECKS[node.op_type](editor.before(node), node)
