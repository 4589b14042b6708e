"""Keeping sums of 8-bit products exact on CPUs without VNNI.

An int8 operand and its zero point are moved up by 128, to uint8. That leaves their difference as
it was, and the runtime's uint8 x uint8 kernels don't saturate.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin.graph import attribute, operand
from hal_onnxruntime.adapt import ORIGIN
from hal_onnxruntime.integers import FLOAT_PRODUCTS, SIGNED_OPERANDS, Operand
from hal_onnxruntime.qdq import Files, dequantiser, rearranged, stored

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


class _Shifter:
    def __init__(self, model: ir.Model, files: Files) -> None:
        self._model, self._files = model, files
        self._names = (f"hal:uint8_{number}" for number in itertools.count())
        self._constants: dict[ir.Value, ir.Value] = {}

    def can_saturate(self, node: ir.Node, place: Operand) -> bool:
        if not _has_type(_INT8, node, place.values, place.zero_point):
            return False
        source = rearranged(operand(node, place.values))
        array = stored(source, self._files) if source and source.dtype == _INT8 else None
        if array is None:
            return True
        return bool(array.min(initial=0) < -_LARGEST_SAFE or array.max(initial=0) > _LARGEST_SAFE)

    def shift(self, node: Any, place: Operand) -> None:
        node.resize_inputs(max(len(node.inputs), place.zero_point + 1))
        for index in (place.values, place.zero_point):
            old = node.inputs[index]
            new = self._shifted(old, node) if old else self._middle(node, place)
            node.replace_input_with(index, new)
            self._drop_if_unused(old)

    def _op(self, user: Any, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        name = next(self._names)
        node = ir.node(op_type, inputs, attributes, outputs=[ir.val(name)], name=name)
        node.metadata_props[ORIGIN] = user.metadata_props[ORIGIN]
        user.graph.insert_before(user, node)
        return node.outputs[0]

    def _constant(self, array: Any) -> ir.Value:
        name = next(self._names)
        value = ir.val(name, const_value=ir.tensor(np.asarray(array), name=name))
        self._model.graph.register_initializer(value)
        return value

    def _middle(self, user: ir.Node, place: Operand) -> ir.Value:
        """What a zero point that was left out becomes. It has the shape of the scale."""
        if place.scale is None:
            return self._constant(np.uint8(128))
        shape = self._op(user, "Shape", user.inputs[place.scale])
        return self._op(user, "ConstantOfShape", shape, value=ir.tensor(np.array([128], np.uint8)))

    def _shifted(self, value: ir.Value, user: ir.Node) -> ir.Value:
        tensor, maker = ir.convenience.get_const_tensor(value), value.producer()
        if tensor is not None and not isinstance(tensor, ir.ExternalTensor):
            if value not in self._constants:
                self._constants[value] = self._constant(tensor.numpy().view(np.uint8) ^ 128)
            return self._constants[value]
        if maker and maker.op_type == "QuantizeLinear" and (zero := operand(maker, 2)):
            kept = {name: a for name, a in maker.attributes.items() if name != "output_dtype"}
            return self._op(
                user, maker.op_type, *maker.inputs[:2], self._shifted(zero, user), **kept
            )
        # The runtime folds these for external data, which may not fit into the model's own file.
        narrow = self._model.opset_imports.get("", 0) >= _FIRST_WITH_UINT8_ADD
        dtype = _UINT8 if narrow else ir.DataType.INT32
        cast = self._op(user, "Cast", value, to=int(dtype))
        total = self._op(user, "Add", cast, self._constant(np.array(128, dtype.numpy())))
        return total if narrow else self._op(user, "Cast", total, to=int(_UINT8))

    def _drop_if_unused(self, value: Any) -> None:
        if value is None or value.uses() or value.is_graph_output():
            return
        graph, maker = value.graph, value.producer()
        if maker and maker.op_type in ("Constant", "QuantizeLinear"):
            graph.remove(maker, safe=True)
        elif value.is_initializer():
            if value.is_graph_input():
                graph.inputs.remove(value)
            del graph.initializers[value.name]


def keep_sums_exact(model: ir.Model, files: Files, fused: bool) -> bool:
    """Says whether it changed the model. `fused`: also the products that the optimiser makes."""
    shifter, changed = _Shifter(model, files), False
    for node, operands in dict(_products(model.graph, fused)).items():
        if any(shifter.can_saturate(node, place) for place in operands):
            changed = True
            for place in operands:
                shifter.shift(node, place)
    return changed
