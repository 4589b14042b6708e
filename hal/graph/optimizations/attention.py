"""Simplifying the attention that PyTorch exports."""

from typing import Any

import numpy as np
import onnx_ir as ir

from hal.graph.nodes import attribute, constant, dimensions, integers
from hal.graph.optimizations.edits import insert, made_by, only_reader, replace

_END, _START = 2**63 - 1, -(2**63)


def _is_shape_of(shape: ir.Value, value: ir.Value) -> bool:
    if node := made_by(shape, "Shape"):
        whole = not attribute(node, "start") and attribute(node, "end") is None
        return whole and node.inputs[0] is value
    gather, transpose = made_by(shape, "Gather"), made_by(value, "Transpose")
    return bool(
        gather
        and transpose
        and integers(gather.inputs[1]) == attribute(transpose, "perm")
        and _is_shape_of(gather.inputs[0], transpose.inputs[0])
    )


def _pieces(shape: ir.Value | None, of: ir.Value) -> list[Any]:
    """A shape that is joined from constants and from (start, end) slices of a value's shape."""
    pieces: list[Any] = []
    for piece in concat.inputs if (concat := made_by(shape, "Concat")) else ():
        cut = made_by(piece, "Slice")
        if cut and len(cut.inputs) == 3 and _is_shape_of(cut.inputs[0], of):
            pieces.append((*(integers(cut.inputs[1]) or ()), *(integers(cut.inputs[2]) or ())))
        else:
            pieces.append(integers(piece))
    return pieces


def transpose_keys_directly(node: ir.Node) -> bool:
    """PyTorch transposes attention's keys by way of three dimensions, with a dozen nodes."""
    swap = made_by(node.inputs[0], "Transpose")
    fold = swap and attribute(swap, "perm") == [0, 2, 1] and made_by(swap.inputs[0], "Reshape")
    if not fold or (sizes := dimensions(keys := fold.inputs[0])) is None:
        return False
    leading, rows, columns = (_START, -2), (-2, -1), (-1, _END)
    if _pieces(fold.inputs[1], keys) != [[-1], rows, columns]:
        return False
    if _pieces(node.inputs[1], keys) != [leading, columns, rows]:
        return False
    *others, second_last, last = range(len(sizes))
    replace(node.outputs[0], insert(node, "Transpose", keys, perm=[*others, last, second_last]))
    return True


def _is_finite_mask(value: ir.Value | None) -> bool:
    choices = [constant(x) for x in where.inputs[1:]] if (where := made_by(value, "Where")) else []
    return bool(choices) and all(x is not None and np.isfinite(x).all() for x in choices)


def drop_nan_guard(node: ir.Node) -> bool:
    """PyTorch zeroes the NaNs of rows that are masked whole with -inf. A finite mask has none."""
    weights, test = node.inputs[2], made_by(node.inputs[0], "IsNaN")
    softmax = made_by(weights, "Softmax")
    if not (test and softmax and test.inputs[0] is weights):
        return False
    scores = softmax.inputs[0]
    if (masking := made_by(scores, "Add")) and _is_finite_mask(masking.inputs[1]):
        scores = masking.inputs[0]
    if not made_by(scores, "MatMul") or node.outputs[0].is_graph_output():
        return False
    node.outputs[0].replace_all_uses_with(weights)
    return True


def _uniform(value: ir.Value | None) -> Any:
    """The number that fills the value, if there is just one."""
    if expand := made_by(value, "Expand"):
        return _uniform(expand.inputs[0])
    if where := made_by(value, "Where"):
        chosen = _uniform(where.inputs[0])
        return None if chosen is None else _uniform(where.inputs[1 if chosen else 2])
    array = constant(value)
    return array.flat[0] if array is not None and len(np.unique(array)) == 1 else None


def drop_empty_mask(node: Any) -> bool:
    """Transformers' exports add a mask of zeros to the scores of models that mask nothing."""
    scores, mask = node.inputs
    if not (only_reader(node.outputs[0], "Softmax") and made_by(scores, "MatMul")):
        return False
    sizes, spread = dimensions(scores), dimensions(mask)
    if sizes is None or spread is None or len(spread) > len(sizes) or _uniform(mask) != 0:
        return False
    if any(size == 1 != other for size, other in zip(sizes[::-1], spread[::-1], strict=False)):
        return False
    node.outputs[0].replace_all_uses_with(scores)
    return True
