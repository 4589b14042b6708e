"""Keeping NaN and infinity from kernels that would make ordinary numbers of them, such as Relu's.

A value is *doubtful* if it can be non-finite with no overflow: an input, a quotient, a logarithm,
and whatever is computed from those. A kernel that gets a doubtful value is written in a slower,
exact form. That would undo the fusion of a convolution with its activation, so convolutions and
matrix products end the doubt, and their doubtful operands are checked on each run instead.
"""

import numpy as np
import onnx_ir as ir

from hal.plugin.graph import constant
from hal_mindspore_lite.dialect.operands import is_float, listed, operand

_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
# If a non-finite value goes into one of these, one comes out, so the check can be made earlier.
_PASSING_ON = {"Add", "Concat", "Div", "Flatten", "Identity", "LayerNormalization", "Mul"}
_PASSING_ON |= {"ReduceMean", "Reshape", "Squeeze", "Sub", "Transpose", "Unsqueeze"}


def _never_negative(value: ir.Value, strictly: bool = False, depth: int = 8) -> bool:
    """Enough reasoning to recognise the `sqrt(variance + epsilon)` of a normalisation."""
    if (array := constant(value)) is not None:
        return bool(np.all(array > 0 if strictly else array >= 0))
    node = value.producer()
    if node is None or not depth:
        return False
    if node.op_type in ("Sqrt", "ReduceMean", "ReduceSum"):
        return _never_negative(operand(node), strictly, depth - 1)
    if node.op_type == "Add":
        terms = operand(node), operand(node, 1)
        return all(_never_negative(term, False, depth - 1) for term in terms) and (
            not strictly or any(_never_negative(term, True, depth - 1) for term in terms)
        )
    squared = node.op_type == "Pow" and listed(node, 1) == [2]
    return not strictly and (squared or (node.op_type == "Mul" and len(set(node.inputs)) == 1))


def _raises_doubt(node: ir.Node) -> bool:
    arrays = (constant(value) for value in node.inputs if value is not None and is_float(value))
    if any(array is not None and not np.isfinite(array).all() for array in arrays):
        return True
    if node.op_type == "Div":
        return not _never_negative(operand(node, 1), strictly=True)
    if node.op_type == "Sqrt":
        return not _never_negative(operand(node))
    if node.op_type == "Cast":
        return node.outputs[0].dtype == ir.DataType.FLOAT16
    if node.op_type == "Pow":
        return listed(node, 1) not in ([2], [3])
    return node.op_type in ("Exp", "Log", "Mod", "Reciprocal", "ConstantOfShape")


class Hazards:
    def __init__(self, graph: ir.Graph) -> None:
        self.checked: list[ir.Value] = []
        """The values that have to be found finite on each run."""
        self._doubtful = set(filter(is_float, graph.inputs))
        self._origins: set[ir.Node] = set()
        self._finite: set[ir.Value] = set()

    def note(self, node: ir.Node) -> None:
        """Call it for each node in order, once the node is written."""
        if _raises_doubt(node):
            self._origins.add(node)
        elif node.op_type in _PRODUCTS or not any(map(self.doubtful, node.inputs)):
            return
        self._doubtful.update(filter(is_float, node.outputs))

    def doubtful(self, value: ir.Value | None) -> bool:
        if value is not None and is_float(value) and (array := constant(value)) is not None:
            return not np.isfinite(array).all()
        return value in self._doubtful and value not in self._finite

    def needs_exact_form(self, *values: ir.Value) -> bool:
        """If not, the values are made sure to be finite."""
        if any(map(self.doubtful, values)):
            return True
        self.require_finite(*values)
        return False

    def require_finite(self, *values: ir.Value) -> None:
        pending = list(values)
        while pending:
            value = pending.pop()
            if value in self._finite or not is_float(value) or constant(value) is not None:
                continue
            node = value.producer()
            if node is None or (
                self.doubtful(value) and (node in self._origins or node.op_type not in _PASSING_ON)
            ):
                self.checked.append(value)
            else:
                pending.extend(filter(None, node.inputs))
            self._finite.add(value)
