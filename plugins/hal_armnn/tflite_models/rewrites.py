"""Splitting float operators into simpler ones, whose values can be watched in between."""

from collections.abc import Callable

import numpy as np

from hal_armnn.tflite_models.graph import FUSING, Graph, Operator

_MOST_MULTIPLICATIONS = 8
Add = Callable[..., int]
"""Takes an operator's kind and inputs, and perhaps `like`, a tensor with its result's shape."""


def _power(graph: Graph, add: Add, x: int, y: int) -> None:
    """CpuAcc's is wrong for a negative base, and CpuRef's aborts unless the result is finite."""
    values = graph.tensors[y].values
    exponents = [] if values is None else np.unique(values).tolist()
    broadcasts = np.broadcast_shapes(*(graph.tensors[i].shape for i in (x, y)))
    exponent = exponents[0] if len(exponents) == 1 else None
    if broadcasts != tuple(graph.tensors[x].shape):
        exponent = None
    if exponent in (0.5, -0.5):
        add("SQRT" if exponent == 0.5 else "RSQRT", x)
    elif exponent in range(2, _MOST_MULTIPLICATIONS + 1):
        result = x
        for _ in range(int(exponent or 0) - 1):
            result = add("MUL", result, x)
    else:
        add("EXP", add("MUL", add("LOG", x, like=x), y))


def _squared_difference(graph: Graph, add: Add, a: int, b: int) -> None:
    """CpuRef's aborts unless the result is finite."""
    difference = add("SUB", a, b)
    add("MUL", difference, difference)


_REPLACEMENTS = {"POW": _power, "SQUARED_DIFFERENCE": _squared_difference}


def _replaced(graph: Graph, operator: Operator) -> list[Operator]:
    added: list[Operator] = []

    def add(kind: str, *inputs: int, like: int = operator.outputs[0]) -> int:
        added.append(Operator(kind, list(inputs), [graph.tensor_like(like)], operator.node))
        return added[-1].outputs[0]

    _REPLACEMENTS[operator.kind](graph, add, *operator.inputs)
    added[-1].outputs = operator.outputs
    return added


def _rewritten(graph: Graph, operator: Operator) -> list[Operator]:
    if graph.tensors[operator.outputs[0]].dtype != "float32":
        return [operator]
    if operator.kind in _REPLACEMENTS:
        return _replaced(graph, operator)
    if operator.kind in FUSING and operator.activation in ("RELU", "RELU6", "TANH"):
        return [operator, graph.unfuse(operator)]
    return [operator]


def rewrite(graph: Graph) -> None:
    graph.operators = [new for old in graph.operators for new in _rewritten(graph, old)]
