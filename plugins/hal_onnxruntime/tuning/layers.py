"""The layers that int8 speeds up: convolutions and matrix products with constant weights."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from hal.plugin import Array
from hal.plugin.graph import SHAPES, constant, operand
from hal.plugin.optimizations import add_constant, only_reader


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
        stored = self.stored_form(weights).astype(np.float32)
        self.node.replace_input_with(1, add_constant(self.node.graph, stored))

    def _bias(self) -> tuple[ir.Node, Array | None]:
        """The layer's last node, which for a MatMul may be an Add, and what that adds."""
        if self.node.op_type != "MatMul":
            return self.node, constant(operand(self.node, 2))
        add = only_reader(self.node.outputs[0], "Add")
        for array in map(constant, add.inputs if add else ()):
            if array is not None and array.shape == self.weights.shape[:1]:
                return add, array
        return self.node, None

    @property
    def bias(self) -> Array:
        zeros, bias = np.zeros(len(self.weights), np.float32), self._bias()[1]
        return zeros if bias is None else zeros + bias.reshape(-1)

    @property
    def result(self) -> ir.Value:
        """With the bias added."""
        return self._bias()[0].outputs[0]

    def multiply_adds(self, source_size: float) -> float:
        strides = math.prod(self.node.attributes.get_ints("strides", ()))
        channels: int = self.weights.shape[1] * self.groups
        return source_size / channels / strides * self.weights.size


def _is_layer(node: ir.Node) -> bool:
    if node.domain or node.op_type not in ("Conv", "Gemm", "MatMul"):
        return False
    source, weights, *bias = (constant(value) for value in node.inputs if value)
    if source is not None or weights is None:
        return False
    attributes = node.attributes
    plain = (attributes.get_float("alpha", 1), attributes.get_float("beta", 1)) == (1, 1)
    return (
        weights.dtype == np.float32
        and weights.size > 0
        and (node.op_type == "Conv" or len(weights.shape) == 2)
        and plain
        and all(each is not None and math.prod(each.shape[:-1]) == 1 for each in bias)
        and not attributes.get_int("transA", 0)
    )


def deciding_sizes(graph: ir.Graph) -> set[ir.Node]:
    """The nodes whose results are rounded into a length, such as the durations in speech."""
    roundings = [node for node in graph if node.op_type in ("Ceil", "Floor", "Round")]
    sizing = [node for node in graph if node.op_type == "Range"]
    return _ancestors(_ancestors(sizing).intersection(roundings))


def _ancestors(nodes: Iterable[ir.Node]) -> set[ir.Node]:
    """Those whose values, and not just their shapes, reach these."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found and node.op_type not in SHAPES:
            found.add(node)
            waiting += node.predecessors()
    return found


def find_layers(graph: ir.Graph) -> list[Layer]:
    """But for those in which the least error would change an output's shape."""
    exact = deciding_sizes(graph)
    return [Layer(node) for node in graph if _is_layer(node) and node not in exact]
