"""Elementwise operators, for runtimes that limit ranks or broadcast less than ONNX does."""

import itertools
from collections.abc import Sequence

import numpy as np
from onnx_ir import Node, Value

from hal.graph.building.builder import Builder
from hal.graph.nodes import attribute
from hal.graph.rewrites.steps import filled, reshape, restore
from hal.graph.rewrites.table import (
    BOOL,
    Maybe,
    Values,
    dtype,
    ints,
    rank,
    require,
    rewrites,
    shape,
)

_BINARY = (
    *("Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max"),
    *("Min", "Mod", "Mul", "Or", "Pow", "PRelu", "Sub", "Where", "Xor"),
)
_UNARY = (
    *("Abs", "Cast", "Ceil", "Clip", "Cos", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid"),
    *("HardSwish", "LeakyRelu", "Log", "Neg", "Not", "Reciprocal", "Relu", "Round", "Sigmoid"),
    *("Sign", "Sin", "Softplus", "Sqrt", "Tanh"),
)


def _padded(sizes: Sequence[int], count: int) -> list[int]:
    return [1] * (count - len(sizes)) + list(sizes)


@rewrites(*_UNARY)
def flattened(b: Builder, node: Node, x: Value, *parameters: Maybe) -> Value:
    require(rank(x) not in (1, 2, 3, 4))
    return restore(b, node, b.again(node, reshape(b, x, [1, -1]), *parameters)[0])


@rewrites(*_BINARY)
def equal_ranks(b: Builder, node: Node, *terms: Value) -> Values:
    count = rank(node.outputs[0])
    require(any(rank(term) < count for term in terms))
    missing = [list(range(count - rank(term))) for term in terms]
    pairs = zip(terms, missing, strict=True)
    return b.again(node, *(b.Unsqueeze(term, axes) if axes else term for term, axes in pairs))


@rewrites(*_BINARY)
def fewer_axes(b: Builder, node: Node, *terms: Value) -> Value:
    """Merges neighbouring axes along which the same operands are broadcast."""
    count = rank(node.outputs[0])
    columns = zip(*(_padded(shape(term), count) for term in terms), strict=True)
    runs = itertools.groupby((c for c in columns if max(c) > 1), lambda c: [n > 1 for n in c])
    merged = [np.prod(list(run), axis=0) for _, run in runs] or [np.ones(len(terms), int)]
    require(len(merged) != count)
    inputs = [reshape(b, term, [sizes[i] for sizes in merged]) for i, term in enumerate(terms)]
    return restore(b, node, b.again(node, *inputs)[0])


@rewrites(*_BINARY)
def expanded(b: Builder, node: Node, *terms: Value) -> Values:
    target = shape(node.outputs[0])
    require(any(shape(term) != target for term in terms))
    return b.again(node, *(b.Expand(term, target) for term in terms))


@rewrites("Expand")
def expand_by_tiling(b: Builder, node: Node, x: Value, _: Value) -> Value:
    target = shape(node.outputs[0])
    sizes = _padded(shape(x), len(target))
    return b.Tile(reshape(b, x, sizes), [n // m for n, m in zip(target, sizes, strict=True)])


@rewrites("Expand")
def expand_by_ones(b: Builder, node: Node, x: Value, _: Value) -> Value:
    target = shape(node.outputs[0])
    sizes = _padded(shape(x), len(target))
    ones = filled(x, [n // m for n, m in zip(target, sizes, strict=True)], 1)
    return b.And(x, ones) if dtype(x) == BOOL else b.Mul(x, ones)


@rewrites("ConstantOfShape")
def filling(b: Builder, node: Node, sizes: Value) -> Value:
    return b.Expand(attribute(node, "value", np.zeros(1, np.float32)).reshape(()), sizes)


@rewrites("Tile")
def tile_by_joining(b: Builder, node: Node, x: Value, repeats: Value) -> Value:
    for axis, count in enumerate(ints(repeats)):
        pieces = []
        for bit in range(count.bit_length()):
            x = b.Concat(x, x, axis=axis) if bit else x
            pieces += [x] * (count >> bit & 1)
        x = b.Concat(*pieces, axis=axis)
    return x
