"""Reading QDQ graphs, and finding those that one of the runtime's QDQ passes would change."""

from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin.graph import RESHAPES, attribute, operand, upstream
from hal_onnxruntime.edits.loading import stored

FUSER = "QDQSelectorActionTransformer"

# The optimiser removes these, or moves a DequantizeLinear past them.
TRANSPARENT = {*RESHAPES, "Cast", "Dropout", "Expand", "Identity", "MaxPool", "Slice", "Transpose"}


def dequantiser(value: ir.Value | None) -> ir.Node | None:
    node = value and (source := upstream(value, TRANSPARENT)) and source.producer()
    return node if node and node.op_type == "DequantizeLinear" else None


def quantises_only_weights(graph: ir.Graph, bits: int) -> bool:
    """Whether all that it dequantises is stored, with this many bits."""
    values = [node.inputs[0] for node in graph.all_nodes() if node.op_type == "DequantizeLinear"]
    tensors = (value.const_value for value in values if value)
    return all(tensor is not None and tensor.dtype.bitwidth == bits for tensor in tensors)


def _is_requantised_as_uint8(node: Any) -> bool:
    """The QDQ pair that is put after the next node has no zero point to take its type from."""
    dtype = node.inputs[0].dtype
    untyped = dtype == ir.DataType.INT32 or (
        operand(node, 2) is None and dtype != ir.DataType.UINT8
    )
    return untyped and any(user.op_type in TRANSPARENT for user in node.successors())


def _scales_summed_axis(node: Any) -> bool:
    """The fused kernels take a vector of scales to have one for each output channel."""
    weights = dequantiser(operand(node, 1))
    if weights is None or weights.outputs[0] is not node.inputs[1]:
        return False
    scales, shape = (value and value.shape for value in (operand(weights, 1), node.inputs[1]))
    if not scales or not shape or scales == [1]:
        return False
    channels = int(node.op_type == "Gemm" and not attribute(node, "transB"))
    return bool(attribute(weights, "axis", 1) % len(shape) != channels)


def _has_unusual_bias(node: ir.Node) -> bool:
    """The fused kernel takes a bias to have the scale of the sums, and no zero point."""
    parts = [dequantiser(operand(node, index)) for index in range(3)]
    first, second, own = (stored(operand(part, 1) if part else None) for part in parts)
    if parts[2] is None or first is None or second is None or own is None:
        return False
    if first.size != 1 or (second.size != own.size and 1 not in (second.size, own.size)):
        return False  # It isn't fused.
    sums = first.ravel() * second.ravel()
    shifted = np.any(stored(operand(parts[2], 2)))
    return bool(shifted or not np.allclose(own.ravel(), sums, rtol=1e-5, atol=0))


def _is_fused_wrongly(node: ir.Node) -> bool:
    if node.op_type == "AveragePool":  # Its quantised kernel counts what overhangs the padding.
        overhangs = attribute(node, "ceil_mode") and max(attribute(node, "strides", [1])) > 1
        return bool(overhangs and attribute(node, "count_include_pad"))
    if node.op_type == "Gemm" and _has_unusual_bias(node):
        return True
    return node.op_type in ("Conv", "Gemm") and _scales_summed_axis(node)


def unfaithful_passes(graph: ir.Graph) -> list[str]:
    """Those that would change what this graph computes."""
    found = set()
    for node in graph.all_nodes():
        if node.op_type == "DequantizeLinear" and _is_requantised_as_uint8(node):
            found.add("QDQPropagationTransformer")
        if dequantiser(operand(node, 0)) and _is_fused_wrongly(node):
            found.add(FUSER)
    return sorted(found)
