"""Workarounds for kernels that are wrong only at the edges. A plugin picks those that it needs.

The rewrites here use the refused operator again, in a form for which `is_workaround` is true.
"""

from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.graph.building.builder import Builder
from hal.graph.building.editing import Editor, all_nodes
from hal.graph.nodes import attribute, non_negative, operand


def is_workaround(node: ir.Node) -> bool:
    """Whether one of the rewrites that work around a kernel made the node: then accept it."""
    return "workaround" in node.meta


def has_irregular_last_window(node: ir.Node) -> bool:
    """Whether a pool's `ceil_mode` can give a window that starts in the padding, which ONNX drops,
    or a dilated one that overhangs. Kernels often keep the first, and miscount the second."""
    kernel, steps = attribute(node, "kernel_shape"), attribute(node, "dilations")
    ends = attribute(node, "pads", kernel * 2)[len(kernel) :]
    late = (np.add(ends, attribute(node, "strides")) > kernel).any()
    return bool(attribute(node, "ceil_mode") and (late or max(steps) > 1))


def _rows_made(b: Builder, rows: ir.Value, trips: Any, going: Any) -> ir.Value:
    count = b.constant(2**31 - 1) if trips is None else b.Min(trips, 2**31 - 1)
    count = count if going is None else b.Where(going, count, 0)
    return b.Slice(rows, [0], b.Reshape(count, [1]))


def bound_loops(graph: ir.Graph) -> None:
    """For a Loop that never ends on a negative trip count, or gives stale rows for no trips."""
    editor = Editor(graph)
    for node in [node for node in all_nodes(graph) if node.op_type == "Loop"]:
        if node.inputs[0] and not non_negative(node.inputs[0]):
            editor.amend_input(node, 0, lambda b, trips: b.Max(trips, 0))
        trips, going, *carried = node.inputs
        for rows in node.outputs[len(carried) :]:
            editor.amend_output(rows, partial(_rows_made, rows=rows, trips=trips, going=going))


def _again(b: Builder, node: ir.Node, *inputs: Any) -> Any:
    result: Any = b.again(node, *inputs)[0]
    if result.producer():
        result.producer().meta["workaround"] = True
    return result


def reduce_to_infinity(b: Builder, node: Any) -> Any:
    """For a ReduceMax or ReduceMin that starts from a finite number, and never gives infinity."""
    x, *axes = node.inputs
    if not x.dtype.is_floating_point():
        return _again(b, node, x, *axes)
    sign = -1 if node.op_type == "ReduceMax" else 1
    marks = b.Where(b.Equal(x, sign * np.inf), np.float32(sign), np.float32(-sign))
    beyond = b.Greater(b.Mul(_again(b, node, marks, *axes), sign), 0)
    return b.Where(beyond, sign * np.inf, _again(b, node, x, *axes))


def strict_overlap(b: Builder, node: Any) -> Any:
    """For a NonMaxSuppression that also drops a box whose overlap equals the threshold."""
    overlap = b.Add(b.Mul(operand(node, 3) or b.constant(0, np.float32), 1 + 2**-23), 1e-30)
    return _again(b, node, *(operand(node, index) for index in range(3)), overlap, operand(node, 4))


def pad_then_crop(b: Builder, node: Any) -> Any:
    """For a Pad that writes out of bounds if negative pads remove more than there is."""
    x, pads, *others = node.inputs
    if x.shape is None:
        return None
    axes = b.Cast(operand(node, 3) or b.constant(range(len(x.shape))), to=ir.DataType.INT64)
    grown = _again(b, node, x, b.Max(pads, 0), *others)
    before, after = b.ops("Split", 2, b.Min(pads, 0), num_outputs=2)
    return b.Slice(grown, b.Neg(before), b.Add(b.Gather(b.Shape(grown), axes), after), axes)


def greater_as_less(graph: ir.Graph) -> None:
    """For kernels of Greater and GreaterOrEqual that are true for NaN."""
    for node in graph.all_nodes():
        if node.op_type in ("Greater", "GreaterOrEqual"):
            node.op_type = node.op_type.replace("Greater", "Less")
            for index, value in enumerate(node.inputs[::-1]):
                node.replace_input_with(index, value)
