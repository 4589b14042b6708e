"""Matching and adding nodes in a graph that keeps its own opset."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike


def made_by(value: ir.Value | None, *op_types: str) -> Any:
    """The node that gives the value, if it is one of these standard operators."""
    node = value and value.producer()
    return node if node and node.op_type in op_types and not node.domain else None


def only_reader(value: ir.Value, *op_types: str) -> Any:
    """The one node that reads the value, if it is one of these standard operators."""
    nodes = value.consumers()
    if len(nodes) != 1 or value.is_graph_output() or nodes[0].graph is not value.graph:
        return None
    return nodes[0] if nodes[0].op_type in op_types and not nodes[0].domain else None


def add_constant(graph: ir.Graph | None, array: ArrayLike) -> ir.Value:
    """Add an initializer to the graph."""
    assert graph is not None
    name = f"hal/constant_{len(graph.initializers)}"
    while name in graph.initializers:
        name += "_"
    tensor = ir.tensor(np.asarray(array, order="C"), name=name)
    value = ir.val(name, tensor.dtype, np.shape(array), const_value=tensor)
    graph.register_initializer(value)
    return value


def insert(before: ir.Node, operator: str, /, *inputs: Any, **attributes: Any) -> ir.Value:
    """Add a node, as `Relu` or `domain.Relu`, and give its output. Arrays become constants."""
    graph, (domain, _, op_type) = before.graph, operator.rpartition(".")
    assert graph is not None
    if domain:
        graph.opset_imports.setdefault(domain, 1)
    values = [x if x is None or isinstance(x, ir.Value) else add_constant(graph, x) for x in inputs]
    node = ir.node(op_type, values, attributes, domain=domain)
    graph.insert_before(before, node)
    return node.outputs[0]


def replace(old: ir.Value, new: ir.Value) -> None:
    """Have a new node's output take the place of a value, under its name."""
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name, new.name = new.name, old.name
    new.type, new.shape = old.type, old.shape


def set_size(reshape: Any, axis: int, size: int) -> None:
    """Change one size in a Reshape's target, however that is computed."""
    others = np.ones(len(reshape.outputs[0].shape), np.int64)
    others[axis] = 0
    kept = insert(reshape, "Mul", reshape.inputs[1], others)
    reshape.replace_input_with(1, insert(reshape, "Add", kept, size * (1 - others)))
