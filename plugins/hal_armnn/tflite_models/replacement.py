"""The operators that stand for one of a model's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hal.plugin import Array
from hal.plugin.skeleton import Operator
from hal.plugin.tflite import TFLiteGraph

Rewrite = Callable[..., object]
"""Takes a `Replacement` and the operator's inputs. If it adds nothing, the operator stays."""


class Replacement:
    """The last of its operators gives the original's results."""

    def __init__(self, graph: TFLiteGraph, original: Operator) -> None:
        self.graph, self.original, self.options = graph, original, original.options
        self.operators: list[Operator] = []
        self.result = self.shape(original.outputs[0])

    def shape(self, index: int) -> list[int]:
        return self.graph.tensors[index].shape

    def integers(self, index: int) -> list[int]:
        return np.ravel(self.graph.tensors[index].values).tolist()  # type: ignore[arg-type,no-any-return]

    def add(
        self, kind: str, *operands: int | Array, shape: Sequence[int] | None = None, **options: Any
    ) -> int:
        """By default the operands broadcast. The result has the type of the original's."""
        inputs = [x if isinstance(x, int) else self.graph.add_constant(x) for x in operands]
        shape = np.broadcast_shapes(*map(self.shape, inputs)) if shape is None else shape
        like = inputs[0] if kind == "RESHAPE" else self.original.outputs[0]
        result = self.graph.add_tensor(shape or [1], like)
        self.operators.append(Operator(kind, inputs, [result], self.original.node, options))
        return result

    def again(self, *operands: int | Array, shape: Sequence[int] = (), **options: Any) -> None:
        """The original with these operands and options, and a result of this or its own shape."""
        shape = list(shape or self.result)
        result = self.add(self.original.kind, *operands, shape=shape, **self.options | options)
        self.operators[-1].activation = self.original.activation
        self.reshaped(result, self.result)

    def reshaped(self, x: int, shape: Sequence[int]) -> int:
        return x if self.shape(x) == list(shape or [1]) else self.copy(x, shape)

    def copy(self, x: int, shape: Sequence[int]) -> int:
        return self.add("RESHAPE", x, np.array(shape or [1], np.int32), shape=shape)

    def gather(self, x: int, indices: Array, axis: int) -> int:
        shape = [*self.shape(x)[:axis], len(indices), *self.shape(x)[axis + 1 :]]
        return self.add("GATHER", x, indices.astype(np.int32), shape=shape, axis=axis)


def apply(graph: TFLiteGraph, rewrites: Mapping[str, Rewrite], dtype: str | None = None) -> None:
    """With a `dtype`, only to the operators that give it."""
    operators = []
    for old in graph.operators:
        new = Replacement(graph, old)
        if old.kind in rewrites and dtype in (None, graph.tensors[old.outputs[0]].dtype):
            rewrites[old.kind](new, *old.inputs)
        if new.operators:
            new.operators[-1].outputs = old.outputs
        operators += new.operators or [old]
    graph.operators = operators
