"""Quantised graphs: the QDQ passes that would change one, and exact sums on CPUs without VNNI.

For the latter, an int8 operand and its zero point are moved up by 128, to uint8. That leaves their
difference as it was, and the runtime's uint8 x uint8 kernels don't saturate.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin.graph import RESHAPES, Editor, Splicer, attribute, is_used, operand, upstream
from hal_onnxruntime.edits.loading import stored
from hal_onnxruntime.suspects import FLOAT_PRODUCTS, SIGNED_OPERANDS, Operand

FUSER = "QDQSelectorActionTransformer"

# The optimiser removes these, or moves a DequantizeLinear past them.
TRANSPARENT = {*RESHAPES, "Cast", "Dropout", "Expand", "Identity", "MaxPool", "Slice", "Transpose"}
_INT8, _UINT8 = ir.DataType.INT8, ir.DataType.UINT8
_LARGEST_SAFE = 64  # 2 * 255 * 64 fits in 16 bits.
_FIRST_WITH_UINT8_ADD = 14
_DEQUANTISED = Operand(0, 1, 2)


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


def _has_type(dtype: ir.DataType, node: ir.Node, *positions: int) -> bool:
    return any((value := operand(node, index)) and value.dtype == dtype for index in positions)


def _is_depthwise(node: Any, weights: ir.Value | None) -> bool:
    """Those kernels widen their operands first."""
    shape = weights.shape if weights and node.op_type in ("Conv", "QLinearConv") else None
    return shape is not None and shape[:2] == (attribute(node, "group", 1), 1)


def _products(graph: ir.Graph, fused: bool) -> Iterator[tuple[ir.Node, list[Operand]]]:
    """Each node with operands that are, or that the optimiser makes, the int8 side of a product."""
    for node in list(graph.all_nodes()):
        if operands := SIGNED_OPERANDS.get(node.op_type):
            signed = operands[0].values
            both_signed = _has_type(_INT8, node, 0 if signed else 1)  # That kernel is exact.
            if not both_signed and not _is_depthwise(node, operand(node, signed)):
                yield node, operands
        elif fused and node.op_type in FLOAT_PRODUCTS and dequantiser(operand(node, 0)):
            # Whatever the first operand's type, as the optimiser moves int8 activations to uint8.
            second = dequantiser(operand(node, 1))
            if second and not _is_depthwise(node, operand(node, 1)):
                yield second, [_DEQUANTISED]


def _can_saturate(node: ir.Node, place: Operand) -> bool:
    if not _has_type(_INT8, node, place.values, place.zero_point):
        return False
    source = upstream(operand(node, place.values), TRANSPARENT)
    array = stored(source) if source and source.dtype == _INT8 else None
    return array is None or max(-int(array.min(initial=0)), array.max(initial=0)) > _LARGEST_SAFE


def _middle(b: Splicer, place: Operand) -> ir.Value:
    """What a zero point that was left out becomes. It has the shape of the scale."""
    if place.scale is None:
        return b.editor.register(b.constant(128, np.uint8))
    shape = b.Shape(b.serves.inputs[place.scale])
    return b.ConstantOfShape(shape, value=ir.tensor(np.array([128], np.uint8)))


def _shifted(b: Splicer, value: ir.Value) -> Any:
    maker = value.producer()
    if value.const_value is not None and not isinstance(value.const_value, ir.ExternalTensor):
        if "shifted" not in value.meta:
            array = stored(value).view(np.uint8) ^ np.uint8(128)
            value.meta["shifted"] = b.editor.register(b.constant(array))
        return value.meta["shifted"]
    if maker and maker.op_type == "QuantizeLinear" and (zero := operand(maker, 2)):
        return b.again(maker, *maker.inputs[:2], _shifted(b, zero), output_dtype=None)[0]
    # The runtime folds these for external data, which may not fit into the model's own file.
    dtype = _UINT8 if b.editor.opset >= _FIRST_WITH_UINT8_ADD else ir.DataType.INT32
    total = b.Add(b.Cast(value, to=dtype), np.array(128, dtype.numpy()))
    return total if dtype == _UINT8 else b.Cast(total, to=_UINT8)


def _drop_if_unused(value: Any) -> None:
    if value is None or is_used(value):
        return
    graph, maker = value.graph, value.producer()
    if maker and maker.op_type in ("Constant", "QuantizeLinear"):
        graph.remove(maker, safe=True)
    elif value.is_initializer():
        if value.is_graph_input():
            graph.inputs.remove(value)
        del graph.initializers[value.name]


def _shift(b: Splicer, node: ir.Node, place: Operand) -> None:
    node.resize_inputs(max(len(node.inputs), place.zero_point + 1))
    for index in (place.values, place.zero_point):
        old = node.inputs[index]
        new = _shifted(b, old) if old else _middle(b, place)
        new.dtype, new.shape = _UINT8, old.shape if old else new.shape
        node.replace_input_with(index, new)
        _drop_if_unused(old)


def keep_sums_exact(editor: Editor, fused: bool) -> None:
    """`fused`: also in the products that the optimiser makes."""
    for node, operands in dict(_products(editor.graph, fused)).items():
        if any(_can_saturate(node, place) for place in operands):
            for place in operands:
                _shift(editor.before(node), node, place)
