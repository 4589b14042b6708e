"""The faults that only older versions of the runtime have, and so vendors' builds."""

from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin.graph import Editor, Splicer, attribute, dimensions, operand
from hal_onnxruntime.edits.crashes import fail_if, quotient_fits
from hal_onnxruntime.edits.loading import stored


def _check_divisor(b: Splicer, node: Any) -> None:
    """Dividing an integer by zero ends the process."""
    divisor = node.inputs[1]
    dtype = divisor.dtype or node.inputs[0].dtype
    if dtype and dtype.is_integer() and not np.all(stored(divisor)):
        is_zero = b.Equal(b.Cast(divisor, to=ir.DataType.INT64), 0)
        fail_if(b, is_zero, f"{node.op_type} divides an integer by zero")


def _count_axes_from_front(b: Splicer, node: Any) -> None:
    """Given an empty tensor, a reduction passes over its negative axes."""
    given, sizes = operand(node, 1), dimensions(node.inputs[0])
    axes = stored(given) if given else attribute(node, "axes")
    if not sizes or axes is None or not any(-len(sizes) <= axis < 0 for axis in axes):
        return
    axes = [int(axis + len(sizes) * (-len(sizes) <= axis < 0)) for axis in axes]
    if given:
        node.replace_input_with(1, b.editor.register(b.constant(axes, np.int64)))
    else:
        node.attributes["axes"] = ir.AttrInt64s("axes", axes)
    b.editor.changed = True


def avoid_older_faults(editor: Editor) -> None:
    for node in [node for node in editor.graph.all_nodes() if not node.domain]:
        if node.op_type in ("Div", "Mod"):
            _check_divisor(editor.before(node), node)
        if node.op_type == "Mod":
            quotient_fits(editor.before(node), node)
        if node.op_type.startswith("Reduce"):
            _count_axes_from_front(editor.before(node), node)
