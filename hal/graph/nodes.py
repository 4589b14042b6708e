"""Reading nodes and values."""

from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from hal.tensors import Array

OPSET = onnx.defs.onnx_opset_version()
PRODUCTS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})
"""The operators that sum products."""
RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
"""The operators that change only a tensor's shape."""
SHAPES = frozenset({"Shape", "Size"})
"""The operators that read only a tensor's shape."""
SMALL = 64
"""A constant of up to this many items may be a parameter, such as a shape, rather than data."""


@dataclass(frozen=True)
class Origin:
    """A top-level node of the model as the user gave it."""

    index: int
    name: str
    op_type: str


def origin(node: ir.Node) -> Origin:
    """The model's own node that this one was made from."""
    return node.meta.get("origin") or Origin(-1, node.name or node.op_type, node.op_type)


def origins(graph: ir.Graph) -> dict[str, tuple[str, str, bool]]:
    """For each name that a runtime may give a layer, the model's node and operator behind it, and
    whether that is one of the PRODUCTS."""
    found = {}
    for node in graph:
        makers = [value.producer() for value in node.inputs if value and len(value.uses()) == 1]
        biased = node.op_type == "Add" and any(constant(x) is not None for x in node.inputs)
        # A matrix product may take on the name of its bias, and a last node that of its output.
        source = origin(next((x for x in makers if biased and x and x.op_type == "MatMul"), node))
        for name in (node.name, *(x.name for x in node.outputs if x.is_graph_output())):
            found[name or ""] = source.name, source.op_type, source.op_type in PRODUCTS
    return found


def named(node: ir.Node) -> str:
    """How a message calls the node."""
    return f"node {origin(node).name!r} ({origin(node).op_type})"


def constant(value: ir.Value | None) -> Array | None:
    """The array, if the value is known before the run. Don't write to it."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def integers(value: ir.Value | None) -> list[int] | None:
    """A constant's items as a flat list, or None if the value isn't constant."""
    array = constant(value)
    return None if array is None else [int(item) for item in array.flat]


def is_float(value: ir.Value | None) -> bool:
    """Whether it is known to have a floating-point dtype."""
    return value is not None and value.dtype is not None and value.dtype.is_floating_point()


def is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType)


def is_used(value: ir.Value) -> bool:
    """Whether a node reads it, or it is an output of its graph."""
    return bool(value.uses()) or value.is_graph_output()


def upstream(value: ir.Value | None, through: Container[str]) -> Any:
    """The earliest value from which these operators lead to this one, by their first inputs."""
    while value is not None and (node := value.producer()) and node.op_type in through:
        value = operand(node, 0)
    return value


def static_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    """The shape, if every size is fixed."""
    if value is None or value.shape is None or not value.shape.is_static():
        return None
    return tuple(value.shape.numpy())


def dimensions(value: ir.Value | None) -> tuple[int | str | None, ...] | None:
    """The shape, with a name or None for each size that isn't fixed."""
    if value is None or value.shape is None:
        return None
    return tuple(size if isinstance(size, int) else size.value for size in value.shape)


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """An input, or None where an optional one is left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """An attribute as a number, a string, a list, an array or a graph."""
    found = node.attributes.get(name)
    if found is None:
        return default
    if found.type == ir.AttributeType.TENSOR:
        return found.value.numpy()
    return list(found.value) if isinstance(found.value, tuple | list) else found.value


def attributes(node: ir.Node) -> dict[str, Any]:
    """All of a node's attributes, as `attribute` gives them."""
    return {name: attribute(node, name) for name in node.attributes}


def differs(**usual: Any) -> Callable[[ir.Node], bool]:
    """Makes a test of whether a node has another value for any of these attributes."""
    return lambda node: any(attribute(node, name, value) != value for name, value in usual.items())


def non_negative(value: ir.Value | None) -> bool:
    """Whether these indices are known never to count from the end."""
    if (array := constant(value)) is not None:
        return bool((array >= 0).all())
    return value is not None and bool(value.meta.get("non_negative"))


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The branches of an If, or the body of a Loop or a Scan."""
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def nested(node: ir.Node) -> Iterator[ir.Node]:
    """The node, and all those in its subgraphs."""
    yield node
    for graph in subgraphs(node):
        for inner in graph:
            yield from nested(inner)


def reads(node: ir.Node) -> list[ir.Value]:
    """Every value that the node or its subgraphs read."""
    return [value for inner in nested(node) for value in inner.inputs if value is not None]


def parameter_size(node: ir.Node) -> int:
    """The most items that a parameter of this node can have. A Split's has one for each output."""
    return max(SMALL, len(node.outputs))


def _frozen(item: Any) -> Hashable:
    if isinstance(item, np.ndarray):
        return item.dtype, item.shape, item.tobytes()
    if isinstance(item, ir.TypeAndShape):
        return str(item)
    return tuple(map(_frozen, item)) if isinstance(item, list) else item


def _traits(value: ir.Value | None, small: int) -> Hashable:
    if value is None:
        return None
    array = constant(value)
    content = _frozen(array) if array is not None and array.size <= small else array is not None
    return str(value.type), dimensions(value), content, value.meta.get("non_negative")


def signature(node: ir.Node) -> Hashable:
    """Equal for nodes that differ only in their names and data."""
    settings = tuple((name, _frozen(item)) for name, item in attributes(node).items())
    inputs = tuple(_traits(value, parameter_size(node)) for value in node.inputs)
    return node.op_type, inputs, settings, len(node.outputs)
