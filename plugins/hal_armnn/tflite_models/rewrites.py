"""Splitting float operators into simpler ones, which are sound and can be watched in between."""

from collections.abc import Callable

import numpy as np

from hal.plugin import Array
from hal_armnn.tflite_models.graph import FUSING, Graph, Operator
from hal_armnn.tflite_models.hazards import misread_resize

_MOST_MULTIPLICATIONS = 8


class _Replacement:
    """The operators that stand for one. The last of them gives its result."""

    def __init__(self, graph: Graph, original: Operator) -> None:
        self.graph, self.original = graph, original
        self.operators: list[Operator] = []

    def shape(self, index: int) -> list[int]:
        return self.graph.tensors[index].shape

    def add(self, kind: str, *operands: int | Array, axis: int = 0) -> int:
        inputs = [x if isinstance(x, int) else self.graph.add_constant(x) for x in operands]
        first, *others = map(self.shape, inputs)
        if kind == "GATHER":
            shape = (*first[:axis], *others[0], *first[axis + 1 :])
        else:
            shape = np.broadcast_shapes(first, *others)
        result = self.graph.add_tensor(shape)
        self.operators.append(Operator(kind, inputs, [result], self.original.node, axis=axis))
        return result


def _power(new: _Replacement, x: int, y: int) -> None:
    """CpuAcc's is wrong for a negative base, and CpuRef's aborts unless the result is finite."""
    values = new.graph.tensors[y].values
    spreads = new.shape(x) != new.shape(new.original.outputs[0])
    exponents = [] if values is None or spreads else np.unique(values).tolist()
    if exponents in ([0.5], [-0.5]):
        new.add("SQRT" if exponents[0] > 0 else "RSQRT", x)
    elif len(exponents) == 1 and exponents[0] in range(2, _MOST_MULTIPLICATIONS + 1):
        result = x
        for _ in range(int(exponents[0]) - 1):
            result = new.add("MUL", result, x)
    else:
        new.add("EXP", new.add("MUL", new.add("LOG", x), y))


def _squared_difference(new: _Replacement, a: int, b: int) -> None:
    """CpuRef's aborts unless the result is finite."""
    difference = new.add("SUB", a, b)
    new.add("MUL", difference, difference)


def _resize(new: _Replacement, x: int, _: int) -> None:
    """For the ways of placing samples that the parser overlooks. LiteRT places them in float32."""
    options, wanted = new.original.options, new.shape(new.original.outputs[0])
    corners, half = options.AlignCorners(), np.float32(options.HalfPixelCenters() / 2)
    for axis in (1, 2):
        size, count = new.shape(x)[axis], wanted[axis]
        step = np.float32((size - 1) / (count - 1) if corners and count > 1 else size / count)
        places = (np.arange(count, dtype=np.float32) + half) * step
        if new.original.kind == "RESIZE_NEAREST_NEIGHBOR":
            nearest = np.floor(places + corners / 2).clip(0, size - 1)
            x = new.add("GATHER", x, nearest.astype(np.int32), axis=axis)
            continue
        places = (places - half).clip(0, size - 1)
        below, above = (
            new.add("GATHER", x, rounded(places).astype(np.int32), axis=axis)
            for rounded in (np.floor, np.ceil)
        )
        share = (places % 1).reshape([count if other == axis else 1 for other in range(4)])
        x = new.add("ADD", new.add("MUL", below, 1 - share), new.add("MUL", above, share))


_REPLACEMENTS: dict[str, Callable[[_Replacement, int, int], None]] = {
    "POW": _power,
    "RESIZE_BILINEAR": _resize,
    "RESIZE_NEAREST_NEIGHBOR": _resize,
    "SQUARED_DIFFERENCE": _squared_difference,
}


def _rewritten(graph: Graph, operator: Operator) -> list[Operator]:
    if graph.tensors[operator.outputs[0]].dtype != "float32":
        return [operator]
    if operator.kind in FUSING and operator.activation in ("RELU", "RELU6", "TANH"):
        return [operator, graph.unfuse(operator)]
    sound = operator.kind.startswith("RESIZE") and not misread_resize(graph, operator)
    if sound or operator.kind not in _REPLACEMENTS:
        return [operator]
    new = _Replacement(graph, operator)
    _REPLACEMENTS[operator.kind](new, *operator.inputs)
    new.operators[-1].outputs = operator.outputs
    return new.operators


def rewrite(graph: Graph) -> None:
    graph.operators = [new for old in graph.operators for new in _rewritten(graph, old)]
