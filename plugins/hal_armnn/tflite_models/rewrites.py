"""Replacing operators. Float ones are split into sound ones, which can be watched in between."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hal.plugin import Array
from hal.plugin.skeleton import Operator
from hal.plugin.tflite import TFLiteGraph
from hal_armnn.tflite_models.refusals import misread_resize

Rewrite = Callable[..., object]
"""Takes a `Replacement` and the operator's inputs. If it adds nothing, the operator stays."""
_MOST_MULTIPLICATIONS = 8


class Replacement:
    """The operators that stand for one of a model's. The last gives the original's results."""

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


def _power(new: Replacement, x: int, y: int) -> None:
    """CpuAcc's is wrong for a negative base, and CpuRef's aborts unless the result is finite."""
    values = new.graph.tensors[y].values
    spreads = new.shape(x) != new.result
    exponents = [] if values is None or spreads else np.unique(values).tolist()
    if exponents in ([0.5], [-0.5]):
        new.add("SQRT" if exponents[0] > 0 else "RSQRT", x)
    elif len(exponents) == 1 and exponents[0] in range(2, _MOST_MULTIPLICATIONS + 1):
        result = x
        for _ in range(int(exponents[0]) - 1):
            result = new.add("MUL", result, x)
    else:
        new.add("EXP", new.add("MUL", new.add("LOG", x), y))


def _squared_difference(new: Replacement, a: int, b: int) -> None:
    """CpuRef's aborts unless the result is finite."""
    difference = new.add("SUB", a, b)
    new.add("MUL", difference, difference)


def _resize(new: Replacement, x: int, _: int) -> None:
    """For the ways of placing samples that the parser overlooks. LiteRT places them in float32."""
    if not misread_resize(new.graph, new.original):
        return
    options, wanted = new.options, new.result
    corners, half = options["align_corners"], np.float32(options["half_pixel_centers"] / 2)
    for axis in (1, 2):
        size, count = new.shape(x)[axis], wanted[axis]
        step = np.float32((size - 1) / (count - 1) if corners and count > 1 else size / count)
        places = (np.arange(count, dtype=np.float32) + half) * step
        if new.original.kind == "RESIZE_NEAREST_NEIGHBOR":
            nearest = np.floor(places + corners / 2).clip(0, size - 1)
            x = new.gather(x, nearest, axis)
            continue
        places = (places - half).clip(0, size - 1)
        below, above = (new.gather(x, rounded(places), axis) for rounded in (np.floor, np.ceil))
        share = (places % 1).reshape([count if other == axis else 1 for other in range(4)])
        x = new.add("ADD", new.add("MUL", below, 1 - share), new.add("MUL", above, share))


_REPLACEMENTS: dict[str, Rewrite] = {
    "POW": _power,
    "RESIZE_BILINEAR": _resize,
    "RESIZE_NEAREST_NEIGHBOR": _resize,
    "SQUARED_DIFFERENCE": _squared_difference,
}


def rewrite(graph: TFLiteGraph, fp16: bool) -> None:
    for operator in [operator for operator in graph.operators if operator.activation]:
        watched = fp16 and graph.tensors[operator.outputs[0]].dtype == "float32"
        if watched or operator.kind == "TRANSPOSE_CONV":  # The parser overlooks its activation.
            graph.unfuse(operator)
    apply(graph, _REPLACEMENTS, "float32")
