"""The layers that int8 speeds up: convolutions and matrix products with constant weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from hal.plugin import Array


def add_constant(graph: ir.Graph, name: str, array: Array) -> ir.Value:
    while name in graph.initializers:
        name += "_"
    tensor = ir.tensor(np.ascontiguousarray(array, np.float32), name=name)
    value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


@dataclass(frozen=True)
class Layer:
    node: ir.Node

    @property
    def name(self) -> str:
        return self.node.name or ""

    @property
    def source(self) -> ir.Value:
        assert self.node.inputs[0]
        return self.node.inputs[0]

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def _outputs_first(self) -> bool:
        return self.is_convolution or bool(self.node.attributes.get_int("transB", 0))

    def _stored(self, index: int) -> Array:
        value = self.node.inputs[index]
        assert value
        assert value.const_value is not None
        return value.const_value.numpy()

    @property
    def weights(self) -> Array:
        """With the output channels first and the input channels second."""
        return self._stored(1) if self._outputs_first else self._stored(1).T

    def stored_form(self, weights: Array) -> Array:
        return weights if self._outputs_first else weights.T

    def set_weights(self, weights: Array) -> None:
        assert self.node.graph
        value = add_constant(self.node.graph, f"{self.name}/weights", self.stored_form(weights))
        self.node.replace_input_with(1, value)

    def add_to_bias(self, offset: Array) -> None:
        node, graph = self.node, self.node.graph
        assert graph
        if node.op_type == "MatMul":
            self._add_after(graph, offset)
            return
        node.resize_inputs(3)
        bias = offset + self._stored(2) if node.inputs[2] else offset
        node.replace_input_with(2, add_constant(graph, f"{self.name}/bias", bias))

    def _add_after(self, graph: ir.Graph, offset: Array) -> None:
        product = self.node.outputs[0]
        users = list(product.uses())
        if len(users) == 1 and users[0].node.op_type == "Add" and not product.is_graph_output():
            add, other = users[0].node, 1 - users[0].idx
            if (bias := add.inputs[other]) and bias.const_value is not None:
                total = bias.const_value.numpy() + offset
                add.replace_input_with(other, add_constant(graph, f"{self.name}/bias", total))
                return
        bias = add_constant(graph, f"{self.name}/bias", offset)
        add = ir.node("Add", [bias, bias], name=f"{self.name}/add_bias")
        product.replace_all_uses_with(add.outputs[0], replace_graph_outputs=True)
        add.replace_input_with(0, product)
        add.outputs[0].name, product.name = product.name, f"{self.name}/product"
        add.outputs[0].type, add.outputs[0].shape = product.type, product.shape
        graph.insert_after(self.node, add)

    def multiply_adds(self, source_size: float) -> float:
        strides = math.prod(self.node.attributes.get_ints("strides", ()))
        channels: int = self.weights.shape[1] * self.groups
        return source_size / channels / strides * self.weights.size


def _is_layer(node: ir.Node) -> bool:
    if node.domain or node.op_type not in ("Conv", "Gemm", "MatMul"):
        return False
    source, *parameters = (value for value in node.inputs if value)
    if source.const_value is not None or any(value.const_value is None for value in parameters):
        return False
    weights, attributes = parameters[0].const_value, node.attributes
    assert weights is not None
    plain = (attributes.get_float("alpha", 1), attributes.get_float("beta", 1)) == (1, 1)
    return (
        weights.dtype == ir.DataType.FLOAT
        and weights.size > 0
        and (node.op_type == "Conv" or len(weights.shape) == 2)
        and plain
        and not attributes.get_int("transA", 0)
    )


def find_layers(graph: ir.Graph) -> Iterator[Layer]:
    return (Layer(node) for node in graph if _is_layer(node))
