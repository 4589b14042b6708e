"""Every integer type is computed as int32: narrower ones must wrap, and wider ones must fit."""

from typing import Any

import numpy as np
import onnx_ir as ir

from hal_mindspore_lite.dialect.operands import is_float
from hal_mindspore_lite.dialect.writer import FLOAT, INT32, Operand, Writer, shape_arithmetic

# Short of 2**31 by more than float32's rounding can hide.
_SAFELY_INT32 = 2.0**31 - 2.0**12


def _type_range(value: ir.Value) -> "np.iinfo[Any]":
    assert value.dtype is not None
    return np.iinfo(value.dtype.numpy())


def wrapped(w: Writer, x: str, result: ir.Value) -> str:
    limits = _type_range(result)
    if limits.bits >= 32:
        return x
    period = 2**limits.bits
    shifted = w.op("Add", w.op("Mod", x, period, fmod=1), period - limits.min)
    return w.op("Add", w.op("Mod", shifted, period, fmod=1), limits.min)


def needs_range_check(result: ir.Value) -> bool:
    return result.dtype != INT32 and _type_range(result).bits >= 32 and not shape_arithmetic(result)


def check_range(w: Writer, estimate: Operand, node: ir.Node) -> None:
    """`estimate` is the node's result, computed in float32."""
    lowest = -_SAFELY_INT32 if _type_range(node.outputs[0]).min else -0.999
    outside = w.op("Or", w.op("Less", estimate, lowest), w.op("Greater", estimate, _SAFELY_INT32))
    w.integer_alarm(outside, f"node {node.name!r} overflows its 32-bit integers")


def may_overflow(w: Writer, node: ir.Node, op: str, *operands: Operand, **attributes: Any) -> str:
    """Write an operation whose integer result can leave its type. CumSum's axis isn't data."""
    result = w.op(op, *operands, **attributes)
    if is_float(node.outputs[0]):
        return result
    if needs_range_check(node.outputs[0]):
        floats = [x if isinstance(x, int) else w.cast(x, FLOAT) for x in operands]
        check_range(w, w.op(op, *floats, **attributes), node)
    return wrapped(w, result, node.outputs[0])
