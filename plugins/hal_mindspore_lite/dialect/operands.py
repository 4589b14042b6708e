"""Reading a node whose types and ranks are known."""

from typing import Any

import onnx_ir as ir

from hal.plugin import Array
from hal.plugin.graph import attribute, constant
from hal.plugin.graph import operand as optional


def operand(node: ir.Node, position: int = 0) -> ir.Value:
    value = node.inputs[position]
    assert value is not None
    return value


def fixed(node: ir.Node, position: int) -> Array | None:
    """The input's value, if it is given and constant."""
    return constant(optional(node, position))


def listed(node: ir.Node, position: int) -> list[Any]:
    array = fixed(node, position)
    return [] if array is None else list(array.ravel().tolist())


def dims(value: ir.Value) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in value.shape or ()]


def rank(value: ir.Value) -> int:
    return len(dims(value))


def axis_of(node: ir.Node, default: int) -> int:
    """The `axis` attribute, counted from the front of the first input."""
    return int(attribute(node, "axis", default)) % max(1, rank(operand(node)))


def is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
