"""Keeping sums of 8-bit products exact on CPUs without VNNI.

An int8 operand and its zero point are moved up by 128, to uint8. That leaves their difference as
it was, and the runtime's uint8 x uint8 kernels don't saturate.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin.graph import Editor, Splicer, attribute, is_used, operand, upstream
from hal_onnxruntime.edits.loading import stored
from hal_onnxruntime.edits.qdq import TRANSPARENT, dequantiser
from hal_onnxruntime.integers import FLOAT_PRODUCTS, SIGNED_OPERANDS, Operand

_INT8, _UINT8 = ir.DataType.INT8, ir.DataType.UINT8
_LARGEST_SAFE = 64  # 2 * 255 * 64 fits in 16 bits.
_FIRST_WITH_UINT8_ADD = 14
_DEQUANTISED = Operand(0, 1, 2)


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
