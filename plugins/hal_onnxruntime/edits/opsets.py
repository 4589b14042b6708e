"""Whether a node means the same in an older opset."""

from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir

from hal.plugin.graph import attribute, dimensions


def _without_mean(node: ir.Node) -> bool:
    return bool(attribute(node, "reduction") != "mean")


# ONNX mostly gives an operator a new version to add types, and leaves its text as it was. These
# versions changed the text. Each has the test for a node that the change doesn't touch.
_REWORDED: dict[tuple[str, int], Callable[[Any], bool]] = {
    ("AveragePool", 22): lambda node: not attribute(node, "ceil_mode"),
    ("MaxPool", 22): lambda node: not attribute(node, "ceil_mode"),
    ("DequantizeLinear", 23): lambda node: True,
    ("QuantizeLinear", 23): lambda node: True,
    ("QuantizeLinear", 25): lambda node: True,
    ("Cast", 24): lambda node: True,
    ("CastLike", 24): lambda node: True,
    ("Range", 27): lambda node: True,
    ("Mod", 28): lambda node: bool(node.inputs[0].dtype and node.inputs[0].dtype.is_integer()),
    ("SpaceToDepth", 28): lambda node: True,
    ("GatherND", 29): lambda node: True,
    # The runtime rejects any other rank when it meets it.
    ("Gemm", 29): lambda node: len(dimensions(node.inputs[0]) or (None, None)) == 2,
    ("ScatterElements", 29): _without_mean,
    ("ScatterND", 29): _without_mean,
}


def _defaults(schema: Any) -> dict[str, Any]:
    return {name: declared.default_value for name, declared in schema.attributes.items()}


def _takes_types(schema: Any, node: Any) -> bool:
    for formals, values in ((schema.inputs, node.inputs), (schema.outputs, node.outputs)):
        for formal, value in zip(formals, values, strict=False):
            typed = value is not None and isinstance(value.type, ir.TensorType)
            if typed and f"tensor({value.dtype.name.lower()})" not in formal.types:
                return False
    return bool(len(node.inputs) <= schema.max_input and len(node.outputs) <= schema.max_output)


def same_in(older: int, node: ir.Node, opset: int) -> bool:
    """If so, the attributes that only spell out a newer opset's defaults are removed."""
    if node.domain or not onnx.defs.has(node.op_type, opset):
        return True
    if not onnx.defs.has(node.op_type, older):
        return False
    newest = schema = onnx.defs.get_schema(node.op_type, opset)
    while schema.since_version > older:
        before = onnx.defs.get_schema(node.op_type, schema.since_version - 1)
        if schema.doc != before.doc or _defaults(schema) != _defaults(before):
            untouched = _REWORDED.get((node.op_type, schema.since_version))
            if not (untouched and untouched(node)):
                return False
        schema = before
    if schema is newest:
        return True
    added = [name for name in node.attributes if name not in schema.attributes]
    defaults = _defaults(newest)
    for name in added:
        if ir.serde.serialize_attribute(node.attributes[name]) != defaults.get(name):
            return False
    if not _takes_types(schema, node):
        return False
    for name in added:
        del node.attributes[name]
    return True
