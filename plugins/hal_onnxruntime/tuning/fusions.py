"""Lossless rewrites of the patterns that exporters leave, and that the runtime doesn't fuse."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin.graph import attribute, constant, dimensions, integers

_END, _START = 2**63 - 1, -(2**63)


def _made_by(value: ir.Value | None, op_type: str) -> Any:
    node = value and value.producer()
    return node if node and node.op_type == op_type and not node.domain else None


def _is_shape_of(shape: ir.Value, value: ir.Value) -> bool:
    if node := _made_by(shape, "Shape"):
        whole = not attribute(node, "start") and attribute(node, "end") is None
        return whole and node.inputs[0] is value
    gather, transpose = _made_by(shape, "Gather"), _made_by(value, "Transpose")
    return bool(
        gather
        and transpose
        and integers(gather.inputs[1]) == attribute(transpose, "perm")
        and _is_shape_of(gather.inputs[0], transpose.inputs[0])
    )


def _pieces(shape: ir.Value | None, of: ir.Value) -> list[Any]:
    """A shape that is joined from constants and from (start, end) slices of a value's shape."""
    pieces: list[Any] = []
    for piece in concat.inputs if (concat := _made_by(shape, "Concat")) else ():
        cut = _made_by(piece, "Slice")
        if cut and len(cut.inputs) == 3 and _is_shape_of(cut.inputs[0], of):
            pieces.append((*(integers(cut.inputs[1]) or ()), *(integers(cut.inputs[2]) or ())))
        else:
            pieces.append(integers(piece))
    return pieces


def _swapped_last_axes(graph: ir.Graph, node: ir.Node) -> ir.Value | None:
    """PyTorch transposes attention's keys by way of three dimensions, with a dozen nodes."""
    swap = _made_by(node.inputs[0], "Transpose")
    fold = swap and attribute(swap, "perm") == [0, 2, 1] and _made_by(swap.inputs[0], "Reshape")
    if not fold or (sizes := dimensions(keys := fold.inputs[0])) is None:
        return None
    leading, rows, columns = (_START, -2), (-2, -1), (-1, _END)
    if _pieces(fold.inputs[1], keys) != [[-1], rows, columns]:
        return None
    if _pieces(node.inputs[1], keys) != [leading, columns, rows]:
        return None
    *others, second_last, last = range(len(sizes))
    perm = {"perm": [*others, last, second_last]}
    transpose = ir.node("Transpose", [keys], perm, name=f"{node.name}/transpose")
    (result,) = transpose.outputs
    result.name, result.type = f"{transpose.name}/output", keys.type
    graph.insert_before(node, transpose)
    return result


def _is_finite_mask(value: ir.Value | None) -> bool:
    choices = [constant(x) for x in where.inputs[1:]] if (where := _made_by(value, "Where")) else []
    return bool(choices) and all(x is not None and np.isfinite(x).all() for x in choices)


def _unguarded_softmax(graph: ir.Graph, node: ir.Node) -> ir.Value | None:
    """PyTorch zeroes the NaNs of rows that are masked whole with -inf. A finite mask has none."""
    weights, test = node.inputs[2], _made_by(node.inputs[0], "IsNaN")
    softmax = _made_by(weights, "Softmax")
    if not (test and softmax and test.inputs[0] is weights):
        return None
    scores = softmax.inputs[0]
    if (masking := _made_by(scores, "Add")) and _is_finite_mask(masking.inputs[1]):
        scores = masking.inputs[0]
    return weights if _made_by(scores, "MatMul") else None


_REWRITES: dict[str, Callable[[ir.Graph, ir.Node], ir.Value | None]] = {
    "Reshape": _swapped_last_axes,
    "Where": _unguarded_softmax,
}


def fuse(graph: ir.Graph) -> int:
    """How many patterns were replaced. The nodes that they leave unused are still there."""
    count = 0
    for node in list(graph):
        if node.domain or node.op_type not in _REWRITES or node.outputs[0].is_graph_output():
            continue
        if result := _REWRITES[node.op_type](graph, node):
            node.outputs[0].replace_all_uses_with(result)
            count += 1
    return count
