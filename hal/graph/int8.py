"""Keeping quantised products right on runtimes whose integer kernels aren't exact.

Without VNNI, x86 adds each two products of a uint8 and an int8 in 16 bits, which saturate. And
some runtimes work out integer products in float32, which rounds from 2**24 on.
"""

import functools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.graph.building.builder import Builder
from hal.graph.building.editing import Editor, all_nodes
from hal.graph.nodes import (
    PRODUCTS,
    RESHAPES,
    attribute,
    attributes,
    constant,
    is_float,
    operand,
    static_shape,
    upstream,
)
from hal.graph.rewrites.dtypes import centred
from hal.graph.rewrites.table import EXACT_IN_FLOAT, INT32

_SAFE_WEIGHT = 64  # 2 * 255 * 64 fits in 16 bits.
# No scale can be moved through these.
_IN_FLOATS = {"Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "Log", "QuantizeLinear", "Shape"}
_IN_FLOATS |= {"LayerNormalization", "Sigmoid", "Size", "Softmax", "Softplus", "Sqrt", "Tanh"}
_BLENDING = {"AveragePool", "Concat", "GlobalAveragePool", "ReduceMean", "Resize"}
_ACTIVATING = {"Div", "HardSigmoid", "Mul", "Sigmoid"}
_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)


def _is_safe_weight(value: Any) -> bool:
    node = upstream(value, (*RESHAPES, "Transpose")).producer()
    if not (node and node.op_type == "DequantizeLinear"):
        return False
    steps = constant(node.inputs[0])
    if steps is None or not steps.size:
        return False
    return int(steps.min()) >= -_SAFE_WEIGHT and int(steps.max()) <= _SAFE_WEIGHT


def _is_depthwise(node: Any) -> bool:
    """Its kernels have no two channels to add."""
    sizes = static_shape(node.inputs[1]) or ()
    return node.op_type == "Conv" and sizes[:2] == (attribute(node, "group"), 1) != (1, 1)


def _is_constant(value: Any) -> bool:
    node = value.producer()
    dequantised = node is not None and node.op_type == "DequantizeLinear"
    return (node.inputs[0] if dequantised else value).const_value is not None


def _forks(value: ir.Value, scaled: set[Any]) -> bool:
    """Whether it has several readers, other than as the `x` of an activation `x * f(x)`."""
    users = [use.node for use in value.uses() if use.node.op_type not in ("Shape", "Size")]
    if len(users) == 2 and not value.is_graph_output():
        gates = [user for user in users if user.op_type == "Mul" and users.count(user) == 1]
        if gates and all(user.op_type in _ACTIVATING for user in users):
            return any(x in scaled for gate in gates for x in gate.inputs if x is not value)
    return len(users) + value.is_graph_output() > 1


def _barrier(b: Builder, x: ir.Value) -> ir.Value:
    """The runtime moves a DequantizeLinear down through most nodes, but not through Max."""
    return b.Max(x, -math.inf)


def _at_risk(node: Any, steps: set[Any], saturates: bool) -> list[int]:
    """The inputs to keep in floats, of those in `steps`."""
    narrow = [index for index, x in enumerate(node.inputs) if x in steps]
    shifts = node.op_type in ("Add", "Sub") and any(map(_is_constant, node.inputs))
    users = {user.op_type for user in node.outputs[0].consumers()}
    blends = node.op_type in _BLENDING and users != {"QuantizeLinear"}
    if shifts or blends or node.op_type == "Clip":  # The result would be rounded to whole steps.
        floats = [index for index in narrow if is_float(node.inputs[index])]
        return [index for index in floats if not _is_constant(node.inputs[index])]
    if node.op_type in PRODUCTS and saturates and not _is_depthwise(node):
        factors = narrow if node.op_type == "Einsum" else [i for i in narrow if i < 2]
        return [index for index in factors[1:] if not _is_safe_weight(node.inputs[index])]
    return []


def mend_quantised(graph: ir.Graph, saturates: bool) -> None:
    """Have the nodes that would go wrong in integers computed in floats, and leave the others."""
    nodes = all_nodes(graph)
    if not any(node.op_type == "QuantizeLinear" for node in nodes):
        return  # Only the weights are quantised.
    editor = Editor(graph)
    steps, sums = set[Any](), set[Any]()  # What the runtime may hold in 8 bits, and in 32.
    for node in nodes:
        for index in _at_risk(node, steps, saturates):
            editor.amend_input(node, index, _barrier)
        inputs = [x for x in node.inputs if x is not None]
        narrow = any(x in steps or x.dtype in _BYTES for x in inputs)
        if node.op_type in PRODUCTS:
            sums.update(node.outputs if narrow else ())
        elif node.op_type not in _IN_FLOATS:
            steps.update(node.outputs if narrow else ())
            sums.update(node.outputs if not sums.isdisjoint(inputs) else ())
        result = node.outputs[0]
        if result in sums and is_float(result) and _forks(result, steps):  # Or it scales twice.
            editor.amend_output(result, functools.partial(_barrier, x=result))


def qlinear_as_qdq(b: Builder, node: Any) -> ir.Value | None:
    """A QLinearConv or QLinearMatMul as the pattern from which runtimes make their int8 kernels."""
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = node.inputs
    if any(static_shape(scale) not in ((), (1,)) for scale in (x_scale, y_scale)):
        return None
    if w_scale.shape is None or len(w_scale.shape) > 1:
        return None
    convolves = node.op_type == "QLinearConv"
    operands = [
        b.DequantizeLinear(x, x_scale, x_zero),
        b.DequantizeLinear(w, w_scale, w_zero, axis=0 if convolves else -1),
        *(b.Mul(b.Cast(item, to=x_scale.dtype), b.Mul(x_scale, w_scale)) for item in bias),
    ]
    product = b.Conv(*operands, **attributes(node)) if convolves else b.MatMul(*operands)
    return b.QuantizeLinear(product, y_scale, y_zero)


def _largest_sum(w: ir.Value, convolves: bool) -> int | None:
    """Of the sizes of the weights that go into one result."""
    if (array := constant(w)) is not None and array.size:
        terms = tuple(range(1, array.ndim)) if convolves else max(array.ndim - 2, 0)
        return int(np.abs(array).sum(terms, np.float64).max())
    sizes = [] if w.shape is None else list(w.shape)
    counts: Any = sizes[1:] if convolves else sizes[-2:][:1]
    return 255 * math.prod(counts) if counts and all(isinstance(n, int) for n in counts) else None


def exact_integer_product(b: Builder, node: Any) -> ir.Value | None:
    """A MatMulInteger or ConvInteger in float32, on as many bits of `x` at a time as fit."""
    convolves = node.op_type == "ConvInteger"
    x, w = node.inputs[:2]
    if w.shape is None:
        return None
    x = centred(b, x, operand(node, 2), 0 if convolves else 1)
    w = centred(b, w, operand(node, 3), len(w.shape) - 1 if convolves else 0)
    total = _largest_sum(w, convolves)
    if total is None or (base := 2 ** int(math.log2(EXACT_IN_FLOAT / max(total, 1)))) < 4:
        return None
    product = functools.partial(b.Conv, **attributes(node)) if convolves else b.MatMul
    digits, largest = [], 255
    while largest > base:
        rest = b.Round(b.Mul(x, 1 / base))
        digits.append(b.Sub(x, b.Mul(rest, base)))
        x, largest = rest, largest // base + 1
    result = b.Cast(product(x, w), to=INT32)
    for digit in reversed(digits):
        result = b.Add(b.Mul(result, base), b.Cast(product(digit, w), to=INT32))
    for made in b.nodes:
        made.meta["exact"] = True  # ONNX lets the sum wrap in int32.
    return result
