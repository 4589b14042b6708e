"""Changing a dtype throughout a finished graph, for runtimes that lack it."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from hal.errors import Refusal, UnsupportedError, printable
from hal.graph.building.builder import constant_value
from hal.graph.building.draft import Names
from hal.graph.building.inference import input_kind, schema
from hal.graph.nodes import attribute, constant, origin
from hal.tensors import Array

# Inputs in which a huge number only means "no limit".
_SATURATING = {"Slice": (1, 2, 4), "Clip": (1, 2)}


def _converted(array: Array, dtype: ir.DataType, node: ir.Node, index: int) -> Array:
    if dtype.is_integer() and array.dtype.kind in "iu" and array.size:
        info = np.iinfo(dtype.numpy())
        if index in _SATURATING.get(node.op_type, ()):
            array = array.clip(max(-info.max, info.min), info.max)
        elif int(array.min()) < info.min or int(array.max()) > info.max:
            source, reason = origin(node), f"it has a constant that doesn't fit {info.dtype}"
            raise UnsupportedError(
                printable(f"can't run node {source.name!r} ({source.op_type}): {reason}"),
                [Refusal(source.name, source.op_type, reason)],
            )
    return array.astype(dtype.numpy())


def _narrow_attributes(node: ir.Node, dtypes: Mapping[ir.DataType, ir.DataType]) -> None:
    if node.op_type == "Cast" and attribute(node, "to") in dtypes:
        node.attributes["to"] = ir.AttrInt64("to", int(dtypes[attribute(node, "to")]))
    if node.op_type == "ConstantOfShape" and (dtype := node.outputs[0].dtype) and dtype in dtypes:
        fill = _converted(attribute(node, "value", np.zeros(1)), dtypes[dtype], node, -1)
        node.attributes["value"] = ir.AttrTensor("value", ir.Tensor(fill))


def narrow(model: ir.Model, dtypes: Mapping[ir.DataType, ir.DataType] | None = None) -> None:
    """Replace dtypes in place: by default, int64 with int32.

    A constant that doesn't fit is an UnsupportedError. Constants that ONNX allows only as int64,
    such as shapes and axes, stay so. Integers that overflow in the run itself aren't noticed.
    """
    dtypes = dtypes or {ir.DataType.INT64: ir.DataType.INT32}
    graph = model.graph
    computed = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    names = Names([*graph.initializers, *(value.name for value in computed)])
    copies: dict[tuple[ir.Value, bool], ir.Value] = {}
    for node in graph:
        _narrow_attributes(node, dtypes)
        for index, value in enumerate(node.inputs):
            if (
                value is None
                or value.dtype is None
                or value.dtype not in dtypes
                or (array := constant(value)) is None
            ):
                continue
            if schema(node.op_type) and input_kind(node.op_type, index) == "tensor(int64)":
                continue
            key = (value, index in _SATURATING.get(node.op_type, ()))
            if key not in copies:
                copies[key] = constant_value(_converted(array, dtypes[value.dtype], node, index))
                copies[key].name = names.fresh(value.name or "constant")
                graph.register_initializer(copies[key])
            node.replace_input_with(index, copies[key])
    for value in computed:
        if value.dtype is not None and value.dtype in dtypes:
            value.type = ir.TensorType(dtypes[value.dtype])
    for name in [name for name, value in graph.initializers.items() if not value.uses()]:
        del graph.initializers[name]
