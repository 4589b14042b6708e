"""The table of shared rewrites, and the demands that a rewrite can make of its node."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import onnx_ir as ir

from hal.graph import nodes
from hal.graph.building.builder import MALFORMED, Builder, NotApplicableError, Rewrite
from hal.tensors import Array

Maybe: TypeAlias = ir.Value | None
Values: TypeAlias = Sequence[ir.Value]

REWRITES: dict[str, list[Rewrite]] = collections.defaultdict(list)
"""By operator, in the order to try them, which is the order in which they are defined."""

FLOAT, INT32, INT64, BOOL = (
    ir.DataType.FLOAT,
    ir.DataType.INT32,
    ir.DataType.INT64,
    ir.DataType.BOOL,
)

EXACT_IN_FLOAT = 2**24
"""float32 holds every whole number up to this."""
MAX_WORKING_ITEMS = 2**26
"""The largest tensor that a rewrite may make when it needs much more room than its node."""

_T = TypeVar("_T")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def rewrites(*op_types: str) -> Callable[[_Function], _Function]:
    """Register `function(b, node, *inputs)`, for the nodes whose inputs it can be called with."""

    def register(function: _Function) -> _Function:
        def rewrite(b: Builder, node: ir.Node) -> Any:
            try:
                return function(b, node, *node.inputs)
            except MALFORMED as error:  # ONNX's inference lets many a malformed node through.
                raise NotApplicableError from error

        rewrite.__name__ = function.__name__
        for op_type in op_types:
            REWRITES[op_type].append(rewrite)
        return function

    return register


def require(condition: object) -> None:
    if not condition:
        raise NotApplicableError


def known(item: _T | None) -> _T:
    if item is None:
        raise NotApplicableError
    return item


def shape(value: ir.Value) -> list[int]:
    return list(known(nodes.static_shape(value)))


def rank(value: ir.Value) -> int:
    return len(known(value.shape))


def size(value: ir.Value, axis: int) -> int:
    found = known(value.shape)[axis]
    return known(found if isinstance(found, int) else None)


def dtype(value: ir.Value) -> ir.DataType:
    return known(value.dtype)


def is_float(value: ir.Value) -> bool:
    return dtype(value).is_floating_point()


def array(value: ir.Value | None) -> Array:
    return known(nodes.constant(value))


def ints(value: ir.Value | None) -> list[int]:
    return known(nodes.integers(value))


def axis_of(node: ir.Node, value: ir.Value) -> int:
    """The `axis` attribute, counted from the start."""
    axis = int(nodes.attribute(node, "axis"))
    require(-rank(value) <= axis < rank(value))
    return axis % rank(value)


def require_room(value: ir.Value) -> None:
    """For sums of squares or exponentials, which overflow float16 long before the result does."""
    require(dtype(value) != ir.DataType.FLOAT16)
