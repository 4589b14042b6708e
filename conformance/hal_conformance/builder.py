"""Building ONNX models: from text, or node by node with their results in NumPy and float64."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hal.tensors import Array


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    value: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape


@dataclass(frozen=True)
class Sample:
    """A model, inputs for it, and its outputs by name."""

    model: onnx.ModelProto
    feeds: dict[str, Array]
    expected: dict[str, Array]


def _widened(array: Array) -> Array:
    return array.astype(np.float64) if array.dtype == np.float32 else array


class NumpyNet:
    """The seed fixes the model. `batch` and `draw` change only its inputs.

    With `dynamic`, the first axis of each input and output is left free.
    """

    def __init__(
        self, seed: int = 0, *, batch: int = 2, draw: int = 0, dynamic: bool = False
    ) -> None:
        self.random = np.random.default_rng(seed)
        self.opset = 21
        self.batch = batch
        self._draws = np.random.default_rng([seed, batch, draw])
        self._dynamic = dynamic
        self._feeds: dict[str, Array] = {}
        self._weights: list[onnx.TensorProto] = []
        self._nodes: list[onnx.NodeProto] = []

    def pick(self, *choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def feed(self, array: Any, name: str = "x") -> Tensor:
        self._feeds[name] = np.asarray(array)
        return Tensor(name, _widened(self._feeds[name]))

    def input(self, *shape: int, name: str = "x") -> Tensor:
        return self.feed(self._draws.standard_normal((self.batch, *shape), np.float32), name)

    def indices(self, length: int, below: int) -> Tensor:
        return self.feed(self._draws.integers(below, size=(self.batch, length)), "ids")

    def constant(self, value: Any, dtype: Any = np.float32) -> Tensor:
        array, name = np.asarray(value, dtype), f"constant{len(self._weights)}"
        self._weights.append(numpy_helper.from_array(array, name))
        return Tensor(name, _widened(array))

    def weight(self, *shape: int, scale: float = 1.0) -> Tensor:
        return self.constant(self.random.standard_normal(shape) * scale)

    def positive(self, *shape: int) -> Tensor:
        return self.constant(self.random.uniform(0.5, 2, shape))

    def node(
        self, operator: str, inputs: Sequence[Tensor | None], value: Any, **attributes: Any
    ) -> Tensor:
        """Add a node, whose result the caller has worked out."""
        name = f"{operator.lower()}{len(self._nodes)}"
        sources = [tensor.name if tensor else "" for tensor in inputs]
        self._nodes.append(helper.make_node(operator, sources, [name], **attributes))
        return Tensor(name, np.asarray(value))

    def _declared(self, name: str, array: Array) -> onnx.ValueInfoProto:
        shape = ["batch", *array.shape[1:]] if self._dynamic else array.shape
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), shape
        )

    def sample(self, *outputs: Tensor) -> Sample:
        double = any(array.dtype == np.float64 for array in self._feeds.values())
        expected = {
            tensor.name: tensor.value.astype(np.float32)
            if tensor.value.dtype == np.float64 and not double
            else tensor.value
            for tensor in outputs
        }
        graph = helper.make_graph(
            self._nodes,
            "conformance",
            [self._declared(*item) for item in self._feeds.items()],
            [self._declared(*item) for item in expected.items()],
            self._weights,
        )
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        return Sample(model, self._feeds, expected)


def from_text(text: str, opset: int = 21, **weights: Any) -> onnx.ModelProto:
    """`text` is a nameless graph, such as "(float[2] x) => (float[2] y) { y = Relu(x) }"."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> graph {text}')
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return model
