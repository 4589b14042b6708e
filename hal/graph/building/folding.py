"""Constant folding, and the removal of nodes that do nothing."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.graph.building.allowance import Allowance
from hal.graph.building.inference import node_proto
from hal.graph.nodes import (
    OPSET,
    RESHAPES,
    attribute,
    constant,
    dimensions,
    integers,
    operand,
    static_shape,
    subgraphs,
)
from hal.tensors import Array

MAX_FOLDED_ITEMS = 2**24
"""Folding may make a constant larger than its inputs only up to this size."""
# Their inputs' values, and not their sizes, say how much they make.
_GROWING = frozenset({"ConstantOfShape", "Expand", "OneHot", "Pad", "Range", "Resize", "Tile"})
_MAKING_TEXT = frozenset({"Cast", "StringConcat", "StringNormalizer", "StringSplit"})


def _divide(node: ir.Node, a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


# The commonest operators, so that most models never wait for ONNX's evaluator to import.
_QUICK: dict[str, Callable[..., Any]] = {
    "Add": lambda node, a, b: a + b,
    "Sub": lambda node, a, b: a - b,
    "Mul": lambda node, a, b: a * b,
    "Div": _divide,
    "Equal": lambda node, a, b: a == b,
    "Where": lambda node, condition, a, b: np.where(condition, a, b),
    "Concat": lambda node, *parts: np.concatenate(parts, attribute(node, "axis")),
    "Gather": lambda node, x, indices: np.take(x, indices, attribute(node, "axis")),
    "Transpose": lambda node, x: x.transpose(attribute(node, "perm")),
}


def evaluate(node: ir.Node, arrays: list[Any]) -> list[Any]:
    """The node's outputs for these inputs."""
    if quick := _QUICK.get(node.op_type):
        return [quick(node, *arrays)]
    if node.op_type in RESHAPES and (shape := static_shape(node.outputs[0])) is not None:
        return [arrays[0].reshape(shape)]
    from onnx.reference import ReferenceEvaluator

    proto = node_proto(node)
    feeds = {name: array for name, array in zip(proto.input, arrays, strict=True) if name}
    return list(ReferenceEvaluator(proto, opsets={"": OPSET}).run(None, feeds))


def _is_random(node: ir.Node) -> bool:
    if node.op_type == "Dropout":
        return any(integers(operand(node, 2)) or ())
    return node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")


def _is_foldable(node: ir.Node, arrays: list[Any], allowance: Allowance) -> bool:
    if subgraphs(node) or not all(isinstance(v.type, ir.TensorType) for v in node.outputs):
        return False
    # The evaluator drops trailing NULs, and writes numbers in another way than runtimes do.
    if node.op_type in _MAKING_TEXT and node.outputs[0].dtype == ir.DataType.STRING:
        return False
    shapes = [static_shape(value) for value in node.outputs]
    if _is_random(node) or (None in shapes and node.op_type in _GROWING):
        return False
    given = sum(array.size for array in arrays if array is not None)
    made = sum(given if shape is None else math.prod(shape) for shape in shapes)
    # The evaluator spells out every window, in memory or in a Python loop.
    if made * math.prod(attribute(node, "kernel_shape", ())) > max(given, MAX_FOLDED_ITEMS):
        return False
    width = max(value.dtype.numpy().itemsize if value.dtype else 1 for value in node.outputs)
    return allowance.spend(made * width)


def fold(node: ir.Node, allowance: Allowance | None = None) -> list[Array] | None:
    """The node's outputs, if they are the same on every run."""
    shapes = [static_shape(value) for value in node.outputs]
    dtypes = [v.dtype.numpy() if v.dtype else None for v in node.outputs]
    if all(shape and 0 in shape for shape in shapes) and node.op_type != "SplitToSequence":
        return [np.empty(shape or (), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    # The extreme of no items depends on the dtype, so a rewrite through float32 would get it wrong.
    first = static_shape(operand(node, 0)) or ()
    empty = node.op_type in ("ReduceMax", "ReduceMin") and 0 in first
    if any(value is not None and value.const_value is None for value in node.inputs[empty:]):
        return None
    arrays = [constant(value) for value in node.inputs]
    if empty:
        arrays[0] = np.empty(first, dtypes[0])
    if not _is_foldable(node, arrays, allowance or Allowance()):
        return None
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            results = zip(evaluate(node, arrays), dtypes, strict=True)
            folded = [np.asarray(result, dtype) for result, dtype in results]
    except Exception:  # The evaluator has gaps, and no one type of error.
        return None
    agree = all(shape in (None, array.shape) for shape, array in zip(shapes, folded, strict=True))
    return folded if agree else None


def _keeps_shape(node: ir.Node) -> bool:
    sizes = dimensions(node.inputs[0])
    return sizes is not None and None not in sizes and sizes == dimensions(node.outputs[0])


def _keeps_order(node: ir.Node) -> bool:
    perm = attribute(node, "perm")
    return perm is not None and perm == sorted(perm)


_DOES_NOTHING: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys((*RESHAPES, "Expand", "Tile"), _keeps_shape),
    **dict.fromkeys(("Concat", "Max", "Mean", "Min", "Sum"), lambda node: len(node.inputs) == 1),
    "Identity": lambda node: True,
    "Cast": lambda node: node.inputs[0].dtype == attribute(node, "to"),
    "Transpose": _keeps_order,
}


def does_nothing(node: ir.Node) -> bool:
    """Whether the node's output is its first input."""
    return node.op_type in _DOES_NOTHING and _DOES_NOTHING[node.op_type](node)
