"""Symbolic shape propagation, for shapes of which only some sizes are fixed.

`x.shape[1]` is a constant even when `x.shape[0]` isn't, and a Reshape to `[x.shape[0], 12, 64]` has
a known rank and two known sizes. Each item is an int, the name of a dimension, or None.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.graph.nodes import (
    RESHAPES,
    SMALL,
    attribute,
    constant,
    dimensions,
    integers,
    operand,
    static_shape,
)
from hal.tensors import Array


def known_sizes(value: ir.Value | None) -> Array | None:
    """What is known of a small integer tensor, as an array of objects."""
    if value is None or value.dtype not in (ir.DataType.INT64, ir.DataType.INT32):
        return None
    shape = static_shape(value)
    if shape is None or len(shape) > 1 or math.prod(shape) > SMALL:
        return None
    if (array := constant(value)) is not None:
        return array.astype(object)
    sizes: Array = value.meta.get("sizes", np.full(shape, None))
    return sizes


def _shape(node: ir.Node) -> Any:
    sizes = dimensions(node.inputs[0])
    return None if sizes is None else sizes[attribute(node, "start") : attribute(node, "end")]


def _size(node: ir.Node) -> Any:
    shape = static_shape(node.inputs[0])
    return None if shape is None else math.prod(shape)


def _gather(node: ir.Node) -> Any:
    sizes, indices = known_sizes(node.inputs[0]), integers(node.inputs[1])
    if sizes is None or indices is None or not all(-sizes.size <= i < sizes.size for i in indices):
        return None
    return sizes[indices]


def _slice(node: ir.Node) -> Any:
    sizes, start, end = known_sizes(node.inputs[0]), *map(integers, node.inputs[1:3])
    forwards = operand(node, 4) is None or integers(node.inputs[4]) == [1]
    return sizes[start[0] : end[0]] if sizes is not None and start and end and forwards else None


def _concat(node: ir.Node) -> Any:
    parts: list[Any] = [known_sizes(value) for value in node.inputs]
    return None if any(part is None for part in parts) else np.concatenate(parts)


def _cast(node: ir.Node) -> Any:
    sizes = known_sizes(node.inputs[0])
    fits = sizes is not None and all(not isinstance(n, int) or abs(n) < 2**31 for n in sizes.flat)
    return sizes if fits else None


_RULES: dict[str, Callable[[ir.Node], Any]] = {
    "Shape": _shape,
    "Size": _size,
    "Gather": _gather,
    "Slice": _slice,
    "Concat": _concat,
    "Cast": _cast,
    **dict.fromkeys(RESHAPES, lambda node: known_sizes(node.inputs[0])),
}


def _reshaped(node: ir.Node, target: list[Any]) -> list[Any]:
    source = dimensions(node.inputs[0])
    if not attribute(node, "allowzero"):
        target = [source and source[i] if n == 0 else n for i, n in enumerate(target)]
    if -1 not in target:
        return target
    rest = [n for n in target if n != -1]
    missing: int | str | None = None
    if source is not None and None not in (*source, *rest):
        names = [n for n in source if isinstance(n, str)]
        taken = [n for n in rest if isinstance(n, str)]
        total, known = (math.prod(n for n in s if isinstance(n, int)) for s in (source, rest))
        left = [name for name in names if name not in taken]
        if known and sorted(names) == sorted(taken):
            missing = total // known
        elif total == known and len(left) == 1 and sorted(names) == sorted(taken + left):
            missing = left[0]
    return [missing if n == -1 else n for n in target]


def _expanded(node: ir.Node, target: list[Any]) -> list[Any] | None:
    if (source := dimensions(node.inputs[0])) is None:
        return None
    count = max(len(source), len(target))
    pairs = zip(*([1] * (count - len(s)) + list(s) for s in (source, target)), strict=True)
    return [_broadcast({a, b} - {1} or {1}) for a, b in pairs]


def _broadcast(sizes: set[Any]) -> Any:
    fixed = [size for size in sizes if isinstance(size, int)]
    return fixed[0] if fixed else sizes.pop() if len(sizes) == 1 else None


_SHAPED_BY_INPUT: dict[str, tuple[int, Callable[[ir.Node, list[Any]], list[Any] | None]]] = {
    "Reshape": (1, _reshaped),
    "Expand": (1, _expanded),
    "ConstantOfShape": (0, lambda node, target: target),
}


def refine_shape(node: ir.Node) -> None:
    """Add to the output's shape what ONNX's inference can't see."""
    output = node.outputs[0]
    if node.op_type not in _SHAPED_BY_INPUT or static_shape(output) is not None:
        return
    index, rule = _SHAPED_BY_INPUT[node.op_type]
    target = known_sizes(node.inputs[index])
    if target is not None and (sizes := rule(node, list(target.flat))) is not None:
        before = dimensions(output) or sizes
        pairs = zip(before, sizes, strict=True)
        output.shape = ir.Shape([a if isinstance(a, int) or b is None else b for a, b in pairs])


def follow_sizes(node: ir.Node) -> Array | None:
    """Note what is known of the output's items, and give them if all are known."""
    output = node.outputs[0]
    if node.op_type not in _RULES or (blank := known_sizes(output)) is None:
        return None
    if (found := _RULES[node.op_type](node)) is None:
        return None
    sizes = output.meta["sizes"] = np.array(found, object).reshape(blank.shape)
    if output.dtype and all(isinstance(size, int) for size in sizes.flat):
        return sizes.astype(output.dtype.numpy())
    return None
