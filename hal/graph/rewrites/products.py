"""Matrix products, and what can be written as one."""

import math
import string
from collections.abc import Sequence

import numpy as np
from onnx_ir import Node, Value

from hal.graph.building.builder import Builder
from hal.graph.building.folding import MAX_FOLDED_ITEMS
from hal.graph.nodes import attribute
from hal.graph.rewrites.steps import move_axis, reshape, restore, scaled, take
from hal.graph.rewrites.table import (
    MAX_WORKING_ITEMS,
    Maybe,
    dtype,
    ints,
    known,
    rank,
    require,
    rewrites,
    shape,
    size,
)


@rewrites("Gemm")
def gemm(b: Builder, node: Node, x: Value, w: Value, bias: Maybe = None) -> Value:
    x = b.Transpose(x) if attribute(node, "transA") else x
    w = b.Transpose(w) if attribute(node, "transB") else w
    product, beta = scaled(b, b.MatMul(x, w), attribute(node, "alpha")), attribute(node, "beta")
    return product if bias is None or not beta else b.Add(product, scaled(b, bias, beta))


@rewrites("MatMul")
def of_matrices(b: Builder, node: Node, x: Value, w: Value) -> Value:
    require(rank(w) <= 2 and (rank(x), rank(w)) != (2, 2))
    depth = size(w, 0)
    return restore(b, node, b.MatMul(reshape(b, x, [-1, depth]), reshape(b, w, [depth, -1])))


@rewrites("MatMul")
def of_equal_batches(b: Builder, node: Node, x: Value, w: Value) -> Value:
    left = shape(x) if rank(x) > 1 else [1, *shape(x)]
    right = shape(w) if rank(w) > 1 else [*shape(w), 1]
    batch = np.broadcast_shapes(left[:-2], right[:-2])
    stacks = [
        reshape(b, b.Expand(reshape(b, v, sizes), [*batch, *sizes[-2:]]), [-1, *sizes[-2:]])
        for v, sizes in ((x, left), (w, right))
    ]
    return restore(b, node, b.MatMul(*stacks))


@rewrites("MatMul")
def as_gemm(b: Builder, node: Node, x: Value, w: Value) -> Value:
    require(rank(x) == rank(w) == 2)
    return b.Gemm(x, w)


@rewrites("MatMul")
def term_by_term(b: Builder, node: Node, x: Value, w: Value) -> Value:
    require(min(rank(x), rank(w)) >= 2)
    require(math.prod(shape(node.outputs[0])) * size(x, -1) <= MAX_WORKING_ITEMS)
    terms = b.Mul(b.Unsqueeze(x, [-1]), b.Unsqueeze(w, [-3]))
    return b.ReduceSum(terms, [rank(terms) - 2], keepdims=0)


_Term = tuple[Value, str]
"""A tensor, with a letter for each axis."""


def _labels(node: Node, operands: Sequence[Value]) -> tuple[list[str], str]:
    """The equation with its output spelt out, and digits in place of each ellipsis."""
    left, arrow, right = attribute(node, "equation").replace(" ", "").partition("->")
    terms, widest = left.split(","), ""
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    for index, value in enumerate(operands):
        count = rank(value) - len(terms[index].replace("...", ""))
        require(count <= len(string.digits))
        digits = string.digits[:count][::-1]
        terms[index], widest = terms[index].replace("...", digits), max(widest, digits, key=len)
    return terms, right.replace("...", widest)


def _arranged(b: Builder, term: _Term, *groups: str) -> Value:
    """With one axis for each group of letters."""
    x, labels = term
    sizes = dict(zip(labels, shape(x), strict=True))
    if labels:
        x = b.Transpose(x, perm=[labels.index(c) for c in "".join(groups)])
    return reshape(b, x, [math.prod(sizes[c] for c in group) for group in groups])


def _distinct(b: Builder, x: Value, labels: str) -> _Term:
    """Without axes of one, which broadcast, and with the diagonal of a repeated letter."""
    sizes = {c: n for c, n in zip(labels, shape(x), strict=True) if n != 1}
    long, kept = "".join(c for c in labels if c in sizes), "".join(sizes)
    if long != kept:
        numbers = np.arange(math.prod(shape(x))).reshape([sizes[c] for c in long])
        letters = [kept.index(c) for c in long]
        diagonal = np.einsum(numbers, letters, list(range(len(kept))))
        x = take(b, reshape(b, x, [-1]), diagonal.reshape(-1))
    return reshape(b, x, list(sizes.values())), kept


def _summed(b: Builder, term: _Term, needed: str) -> _Term:
    x, labels = term
    axes = [axis for axis, c in enumerate(labels) if c not in needed]
    kept = "".join(c for c in labels if c in needed)
    return b.ReduceSum(x, axes, keepdims=0) if axes else x, kept


def _contracted(b: Builder, left: _Term, right: _Term, needed: str) -> _Term:
    left, right = _summed(b, left, needed + right[1]), _summed(b, right, needed + left[1])
    sizes = dict(zip(left[1] + right[1], shape(left[0]) + shape(right[0]), strict=True))
    batch = "".join(c for c in left[1] if c in right[1] and c in needed)
    inner = "".join(c for c in left[1] if c in right[1] and c not in needed)
    rows, columns = ("".join(c for c in t[1] if c not in batch + inner) for t in (left, right))
    factors = _arranged(b, left, batch, rows, inner), _arranged(b, right, batch, inner, columns)
    labels = batch + rows + columns
    product = b.op("MatMul" if inner else "Mul", *factors)
    return reshape(b, product, [sizes[c] for c in labels]), labels


@rewrites("Einsum")
def einsum(b: Builder, node: Node, *operands: Value) -> Value:
    labels, output = _labels(node, operands)
    result, *rest = (_distinct(b, x, its) for x, its in zip(operands, labels, strict=True))
    while rest:
        following, *rest = rest
        result = _contracted(b, result, following, output + "".join(its for _, its in rest))
    result = _summed(b, result, output)
    sizes = [
        max(size(x, its.index(c)) for x, its in zip(operands, labels, strict=True) if c in its)
        for c in output
    ]
    return reshape(b, _arranged(b, result, *(c for c in output if c in result[1])), sizes)


@rewrites("DFT")
def fourier(b: Builder, node: Node, x: Value, length: Maybe = None, axis: Maybe = None) -> Value:
    inverse, onesided = attribute(node, "inverse"), attribute(node, "onesided")
    where = (-2 if axis is None else ints(axis)[0]) % rank(x)
    given, parts = size(x, where), size(x, -1)
    to_real = inverse and onesided
    points = (2 * given - 2 if to_real else given) if length is None else ints(length)[0]
    bins = points // 2 + 1 if onesided and not inverse else points
    require(given * parts * bins * 2 <= MAX_FOLDED_ITEMS)
    turns = np.outer(np.arange(given), np.arange(bins)) % points / points
    basis = np.exp(2j * np.pi * turns) / points if inverse else np.exp(-2j * np.pi * turns)
    basis[points // 2 + 1 if to_real else points :] = 0
    if to_real:
        basis[1 : (points + 1) // 2] *= 2  # Each stands for its mirror image too.
    by_part = np.stack([basis, basis * 1j][:parts], axis=1)
    results = [by_part.real] if to_real else [by_part.real, by_part.imag]
    matrix = np.stack(results, axis=-1).reshape(given * parts, -1)
    moved = move_axis(b, x, where, -2)
    spectrum = b.MatMul(reshape(b, moved, [-1, given * parts]), matrix.astype(dtype(x).numpy()))
    return move_axis(b, reshape(b, spectrum, [*shape(moved)[:-2], bins, -1]), rank(x) - 2, where)


@rewrites("STFT")
def short_time_fourier(
    b: Builder, node: Node, x: Value, step: Value, window: Maybe = None, length: Maybe = None
) -> Value:
    width = size(known(window), 0) if length is None else ints(length)[0]
    starts = np.arange(0, size(x, 1) - width + 1, ints(step)[0])
    frames = take(b, x, starts[:, None] + np.arange(width), 1)
    if window is not None:
        frames = b.Mul(frames, reshape(b, window, [width, 1]))
    return b.DFT(frames, onesided=attribute(node, "onesided"))
