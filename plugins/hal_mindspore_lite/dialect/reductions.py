"""Operators that work along axes: sums, extremes and rankings."""

import onnx_ir as ir

from hal.plugin.graph import attribute
from hal_mindspore_lite.dialect.arithmetic import may_overflow, only_nan
from hal_mindspore_lite.dialect.layout import flipped
from hal_mindspore_lite.dialect.operands import axis_of, dims, is_float, listed, operand, rank
from hal_mindspore_lite.dialect.table import ANY, FLOATS, NUMBERS, constants, operator, unless
from hal_mindspore_lite.dialect.writer import FLOAT, Operand, Writer


def _axes(node: ir.Node) -> list[int]:
    """Always spelt out: with none, the kernels hang."""
    count = rank(operand(node))
    if named := listed(node, 1):
        return sorted({axis % count for axis in named})
    return [] if attribute(node, "noop_with_empty_axes", 0) else list(range(count))


def _keepdims(node: ir.Node) -> int:
    return int(attribute(node, "keepdims", 1))


def _reduced(w: Writer, node: ir.Node, op: str, x: Operand) -> str:
    if axes := _axes(node):
        return may_overflow(w, node, op, x, axes=axes, keepdims=_keepdims(node))
    return w.name(x)


@operator("ReduceMean", FLOATS, constants(1))
@operator("ReduceProd ReduceSum", NUMBERS, constants(1))
def _accumulate(w: Writer, node: ir.Node) -> str:
    return _reduced(w, node, node.op_type, operand(node))


def largest(w: Writer, x: Operand, axes: list[int], keepdims: int, sign: float = 1.0) -> str:
    """The float maximum, or with `sign` -1 the minimum, of all but NaN.

    ReduceMax's kernel can start from the smallest positive float, and ReduceMin's starts from the
    largest finite one. Halving first lets the latter stand for infinity.
    """
    halves = w.op("ReduceMin", w.op("Mul", x, -0.5 * sign), axes=axes, keepdims=keepdims)
    return w.op("Mul", halves, -2.0 * sign)


@operator("ReduceMax ReduceMin", ANY, constants(1))
def _extreme(w: Writer, node: ir.Node) -> str:
    x, axes, keepdims = operand(node), _axes(node), _keepdims(node)
    if not axes:
        return w.name(x)
    if not is_float(x):
        return w.like(x, w.op(node.op_type, w.number(x), axes=axes, keepdims=keepdims))
    result = largest(w, x, axes, keepdims, 1.0 if node.op_type == "ReduceMax" else -1.0)
    if w.needs_exact_form(node, x):
        return w.op("Add", result, _reduced(w, node, "ReduceSum", only_nan(w, x)))
    return result


def _ranked(w: Writer, node: ir.Node, descending: bool) -> str:
    """The kernels find only the largest, and give NaN an arbitrary place."""
    x = operand(node)
    if w.needs_exact_form(node, x):
        w.alarm(only_nan(w, x), f"node {node.name!r} got NaN, which it can't rank")
    return w.name(x) if descending else _order_reversed(w, x, x)


def _order_reversed(w: Writer, x: Operand, like: ir.Value) -> str:
    return w.op("Neg", x) if is_float(like) else w.op("Sub", -1, x)


def _last_index_can_be_had(node: ir.Node) -> bool:
    return not attribute(node, "select_last_index", 0) or bool(
        dims(operand(node))[axis_of(node, 0)]
    )


@operator(
    "ArgMax ArgMin", NUMBERS, unless(_last_index_can_be_had, "its axis must have a fixed size")
)
def _arg_extreme(w: Writer, node: ir.Node) -> str:
    x, axis = _ranked(w, node, node.op_type == "ArgMax"), axis_of(node, 0)
    if attribute(node, "select_last_index", 0):
        last = (dims(operand(node))[axis] or 0) - 1
        index = w.op("Sub", last, w.op("ArgMax", flipped(w, x, axis), axis=axis, keepdims=1))
    else:
        index = w.op("ArgMax", x, axis=axis, keepdims=1)  # Without keepdims it can't give a scalar.
    return index if _keepdims(node) else w.op("Squeeze", index, axes=[axis])


@operator("TopK", NUMBERS, constants(1))
def _top_k(w: Writer, node: ir.Node) -> list[str]:
    descending = bool(attribute(node, "largest", 1))
    x, axis = _ranked(w, node, descending), axis_of(node, -1)
    if not is_float(operand(node)):
        rounded = w.op("Greater", w.op("Abs", w.cast(x, FLOAT)), 2.0**24 - 1)
        w.integer_alarm(rounded, f"node {node.name!r} can't rank integers of 2**24 or more")
    values, indices = w.many(2, "TopK", x, listed(node, 1), axis=axis, largest=1, sorted=1)
    return [values if descending else _order_reversed(w, values, operand(node)), indices]


@operator(
    "CumSum",
    NUMBERS,
    constants(1),
    unless(lambda node: not attribute(node, "exclusive", 0), "it ignores exclusive"),
)
def _cumulative_sum(w: Writer, node: ir.Node) -> str:
    """The converter ignores `reverse`."""
    x, axis = w.name(operand(node)), listed(node, 1)[0] % rank(operand(node))
    reverse = attribute(node, "reverse", 0)
    x = flipped(w, x, axis) if reverse else x
    sums = may_overflow(w, node, "CumSum", x, axis)
    return flipped(w, sums, axis) if reverse else sums
