"""The one table of operators: with which types and attributes each is right, and how to write it.

The converter checks no opset and ignores attributes that it doesn't know. So no node is copied:
each is written anew from the attributes that its entry reads. Some operators are left to the
shared rewrites on purpose: the kernels for Cos, Elu, Gelu and Softplus are short polynomials,
Reciprocal's fails the run on a zero, and LogSoftmax's rounds the logarithm of a near certainty to
zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from hal.plugin.graph import constant
from hal_mindspore_lite.dialect.writer import COMPUTED_AS, Writer, shape_arithmetic

FLOATS = frozenset({ir.DataType.FLOAT})
ANY = frozenset(COMPUTED_AS)
NUMBERS = ANY - {ir.DataType.BOOL, ir.DataType.FLOAT16}

Check = Callable[[ir.Node], str | None]
Spelling = Callable[[Writer, ir.Node], str | Sequence[str]]


@dataclass(frozen=True)
class Operator:
    spell: Spelling
    types: frozenset[ir.DataType]
    """Those that its first input may have."""
    checks: Sequence[Check]


OPERATORS: dict[str, Operator] = {}


def operator(
    names: str, types: frozenset[ir.DataType], *checks: Check
) -> Callable[[Spelling], Spelling]:
    def register(spell: Spelling) -> Spelling:
        OPERATORS.update(dict.fromkeys(names.split(), Operator(spell, types, checks)))
        return spell

    return register


def unless(holds: Callable[[ir.Node], object], reason: str) -> Check:
    return lambda node: None if holds(node) else reason


def _given(node: ir.Node, positions: Sequence[int]) -> list[ir.Value]:
    return [value for at, value in enumerate(node.inputs) if at in positions and value is not None]


def constants(*positions: int) -> Check:
    """These inputs must be constant, if they are given."""

    def check(node: ir.Node) -> str | None:
        varying = [value.name for value in _given(node, positions) if constant(value) is None]
        return f"its input {varying[0]!r} must be constant" if varying else None

    return check


def sizes(*positions: int) -> Check:
    """These inputs decide a shape, and the runtime plans its memory before it sees any data."""
    return unless(
        lambda node: all(map(shape_arithmetic, _given(node, positions))),
        "its output's shape depends on the input data",
    )
