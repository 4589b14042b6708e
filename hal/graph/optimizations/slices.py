"""Slice pushdown: where only the first or last position is read, compute only that one.

In a transformer this spares the last layer all but its keys and values. Axes count from the end
here, as broadcasting does.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from hal.graph.nodes import attribute, constant, integers, operand
from hal.graph.optimizations.dims import ELEMENTWISE, Dims
from hal.graph.optimizations.edits import insert, set_size

_END = 2**63 - 1
_NORMALISATIONS = ("LayerNormalization", "RMSNormalization")
_REDUCTIONS = ("ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum")


def _position_read(node: Any) -> tuple[int, int] | None:
    """The axis, and 0 or -1, if the node takes just that position of its first input."""
    if node.op_type == "Gather" and (index := integers(node.inputs[1])) in ([0], [-1]):
        return attribute(node, "axis", 0), index[0]
    if node.op_type == "Slice":
        starts, ends, axes, steps = (integers(operand(node, index)) for index in range(1, 5))
        single = (starts, ends) == ([0], [1]) or (starts == [-1] and ends and ends[0] >= 2**31 - 1)
        if single and starts and axes and (steps == [1] or not operand(node, 4)):
            return axes[0], starts[0]
    return None


def _input_axes(node: Any, axis: int, dims: Dims) -> dict[int, int] | None:
    """The axis of each input that runs along this axis of the output, if positions don't mix."""
    shapes, result = [dims(value) for value in node.inputs], dims(node.outputs[0])
    unknown = any(value and shape is None for value, shape in zip(node.inputs, shapes, strict=True))
    if (
        node.domain
        or len(node.outputs) != 1
        or unknown
        or not result
        or not shapes
        or not shapes[0]
    ):
        return None
    rank, source = len(result), shapes[0]
    if node.op_type in ELEMENTWISE:
        return {i: axis for i, x in enumerate(shapes) if x and len(x) >= -axis and x[axis] != 1}
    if node.op_type == "MatMul":
        return {0: axis} if axis == -2 and min(len(x or ()) for x in shapes) > 1 else None
    if node.op_type == "Transpose":
        return {0: attribute(node, "perm", range(rank)[::-1])[axis] - rank}
    if node.op_type == "Reshape":
        leading = rank + axis + 1
        return {0: leading - 1 - len(source)} if source[:leading] == result[:leading] else None
    if node.op_type in (*_NORMALISATIONS, "Softmax"):
        # Before opset 13, Softmax too covers every axis from its own on.
        default = 1 if node.graph.opset_imports[""] < 13 else -1
        first = attribute(node, "axis", default) % rank - rank
        by_position = any(len(shape or ()) >= -axis for shape in shapes[1:])
        return {0: axis} if axis < first and not by_position else None
    if node.op_type in _REDUCTIONS and attribute(node, "keepdims", 1):
        axes = attribute(node, "axes") or integers(operand(node, 1))
        return {0: axis} if axes and axis not in [each % rank - rank for each in axes] else None
    return None


def _push(root: Any, axis: int, position: int, dims: Dims) -> bool:
    wanted: dict[tuple[Any, int], int] = {(root, 0): axis}
    narrowed: dict[Any, int] = {}
    for node in reversed(root.graph):
        result = node.outputs[0]
        axes = {wanted.get(tuple(use)) for use in result.uses()}
        if len(axes) != 1 or (along := axes.pop()) is None or result.is_graph_output():
            continue
        if (inputs := _input_axes(node, along, dims)) is not None:
            narrowed[node] = along
            wanted |= {(node, index): each for index, each in inputs.items()}
    if not any(node.op_type == "MatMul" for node in narrowed):
        return False
    limits = np.array([position]), np.array([1 if position == 0 else _END])
    for (node, index), along in wanted.items():
        if node.inputs[index].producer() not in narrowed:
            cut = insert(node, "Slice", node.inputs[index], *limits, np.array([along]))
            node.replace_input_with(index, cut)
    for node, along in narrowed.items():
        if node.op_type == "Reshape":
            set_size(node, along, 1)
        node.outputs[0].shape = None
    return True


def push_slices(graph: ir.Graph) -> int:
    """The node that took the position stays, and takes it from an axis of size one."""
    dims, count = Dims(graph), 0
    for node in list(graph) if graph.opset_imports[""] >= 11 else ():
        if not node.domain and (read := _position_read(node)) and constant(node.inputs[0]) is None:
            (axis, position), rank = read, len(dims(node.inputs[0]) or ())
            count += rank > 1 and _push(node, axis % rank - rank, position, dims)
    return count
