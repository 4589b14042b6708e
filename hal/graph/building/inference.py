"""Type and shape inference for one node, and look-ups in ONNX's operator schemas."""

import functools
import math
import re
from collections.abc import Callable, Hashable
from typing import Any

import onnx
import onnx_ir as ir

from hal.errors import ModelError
from hal.graph.nodes import (
    OPSET,
    attribute,
    constant,
    dimensions,
    parameter_size,
    signature,
    static_shape,
)

_Inferred = list[tuple[ir.TypeProtocol | None, ir.Shape | None]]
Memo = dict[Hashable, _Inferred]
_ABOUT_RANK = re.compile(r"(must|expected to|does not) have rank|must be (a )?(scalar|1-?D)")


class RankError(ModelError):
    """An input lacks the rank that ONNX demands. Runtimes are often less strict about that."""


@functools.cache
def schema(op_type: str, opset: int = OPSET) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


@functools.cache
def input_kind(op_type: str, index: int) -> str:
    """The schema's name for an input's type, such as `T` or `tensor(int64)`."""
    formals = onnx.defs.get_schema(op_type, OPSET).inputs
    return str(formals[min(index, len(formals) - 1)].type_str)


@functools.cache
def declared_attributes(op_type: str) -> dict[str, ir.AttributeType]:
    declared: dict[str, Any] = onnx.defs.get_schema(op_type, OPSET).attributes
    return {name: ir.AttributeType(item.type.value) for name, item in declared.items()}


def type_proto(value: ir.Value | None) -> onnx.TypeProto:
    proto = onnx.TypeProto()
    if value is not None and value.type is not None:
        ir.serde.serialize_type_into(proto, value.type)
        if value.shape is not None:
            ir.serde.serialize_shape_into(proto, value.shape)
    return proto


def node_proto(node: ir.Node) -> onnx.NodeProto:
    """The node by itself, with its inputs and outputs named by position."""
    return onnx.NodeProto(
        op_type=node.op_type,
        input=["" if value is None else f"input{i}" for i, value in enumerate(node.inputs)],
        output=["" if v.name == "" else f"output{i}" for i, v in enumerate(node.outputs)],
        attribute=map(ir.serde.serialize_attribute, node.attributes.values()),
    )


def definition(node: ir.Node, opset: int = OPSET) -> onnx.FunctionProto | None:
    """ONNX's function body for the operator, if any, with the node's attributes as defaults."""
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return None
    declared: Any = onnx.defs.get_schema(node.op_type, opset, node.domain)
    proto = node_proto(node)
    defaults = [a.default_value for a in declared.attributes.values() if a.default_value.type]
    proto.attribute.extend(a for a in defaults if a.name not in node.attributes)
    if versions := [v for v in declared.context_dependent_function_opset_versions if v <= opset]:
        types = [type_proto(value).SerializeToString() for value in node.inputs]
        body = declared.get_context_dependent_function_with_opset_version(
            max(versions), proto.SerializeToString(), types
        )
    elif versions := [v for v in declared.function_opset_versions if v <= opset]:
        body = declared.get_function_with_opset_version(max(versions))
    else:
        return None
    function = onnx.FunctionProto.FromString(body)
    del function.attribute[:], function.attribute_proto[:]
    function.attribute_proto.extend(proto.attribute)
    return function if function.node else None


def _ask_onnx(node: ir.Node) -> _Inferred:
    proto = node_proto(node)
    named = zip(proto.input, node.inputs, strict=True)
    inputs = {name: value for name, value in named if value is not None}
    data = {
        name: onnx.numpy_helper.from_array(array)
        for name, value in inputs.items()
        if (array := constant(value)) is not None
        and array.size <= parameter_size(node)
        and value.dtype != ir.DataType.STRING
    }
    try:
        types = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, OPSET),
            proto,
            {name: type_proto(value) for name, value in inputs.items()},
            data,
            opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        raise (RankError if _ABOUT_RANK.search(str(error)) else ModelError)(str(error)) from None
    return [read_type(types.get(name, onnx.TypeProto())) for name in proto.output]


def read_type(proto: onnx.TypeProto) -> tuple[ir.TypeProtocol | None, ir.Shape | None]:
    """onnx_ir has no type for a map, so a value with one anywhere in it stays untyped."""
    inner = proto
    while (kind := inner.WhichOneof("value")) in ("optional_type", "sequence_type"):
        inner = getattr(inner, kind).elem_type
    if kind in ("map_type", "opaque_type"):
        return None, None
    return (
        ir.serde.deserialize_type_proto_for_type(proto),
        ir.serde.deserialize_type_proto_for_shape(proto),
    )


def _check_reshape(node: ir.Node) -> None:
    before, after = static_shape(node.inputs[0]), static_shape(node.outputs[0])
    if before is not None and after is not None and math.prod(before) != math.prod(after):
        raise ModelError(f"{list(before)} can't be reshaped to {list(after)}")


def _check_channels(node: ir.Node) -> None:
    data, weights = dimensions(node.inputs[0]), static_shape(node.inputs[1])
    if data and weights and isinstance(data[1], int):
        wanted = weights[1] * attribute(node, "group") if node.op_type == "Conv" else weights[0]
        if data[1] != wanted:
            raise ModelError(f"the input has {data[1]} channels, and the weights take {wanted}")


def _check_convolution(node: ir.Node) -> None:
    _check_channels(node)
    data, weights = dimensions(node.inputs[0]), static_shape(node.inputs[1])
    if not (data and weights) or attribute(node, "auto_pad", "").startswith("SAME"):
        return
    rank = len(weights) - 2
    pads, steps = attribute(node, "pads", [0] * 2 * rank), attribute(node, "dilations", [1] * rank)
    for axis, size in enumerate(data[2:]):
        needed = (weights[2 + axis] - 1) * steps[axis] + 1 - pads[axis] - pads[rank + axis]
        if isinstance(size, int) and size < needed:
            raise ModelError(f"the input is too small: its axis {2 + axis} needs {needed} items")


# What ONNX's inference lets through, and a runtime might read out of bounds for.
_CHECKS: dict[str, Callable[[ir.Node], None]] = {
    "Reshape": _check_reshape,
    "Conv": _check_convolution,
    "ConvTranspose": _check_channels,
}


def infer(node: ir.Node, memo: Memo) -> None:
    """Fill in the outputs, or raise ModelError if the node can't take its inputs."""
    if any(value is not None and value.type is None for value in node.inputs):
        return
    key = signature(node)
    if key not in memo:
        memo[key] = _ask_onnx(node)
    for value, (kind, shape) in zip(node.outputs, memo[key], strict=True):
        # Copies, because setting a value's dtype changes its type in place.
        value.type = ir.TensorType(kind.dtype) if isinstance(kind, ir.TensorType) else kind
        value.shape = None if shape is None else shape.copy()
        if any(isinstance(size, int) and size < 0 for size in shape or ()):
            raise ModelError(f"the input is too small: the output would have the shape {shape}")
    if check := _CHECKS.get(node.op_type):
        check(node)
