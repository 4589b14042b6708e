"""The CPU's int64 kernels that go through double, and so round what is past 2**53.

Sums and powers are made exact, and the rest are guarded. Sizes and masks are left alone.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import Array
from hal.plugin.graph import Splicer, attribute, constant, named
from hal_onnxruntime.edits.checks import FLOAT, Checks
from hal_onnxruntime.suspects import THROUGH_DOUBLE

_INT64 = ir.DataType.INT64
_LARGEST_EXACT = np.nextafter(np.float32(2**53), np.float32(0))
_DIGIT = 2**22  # An int64 has three, and 2**31 of them add up exactly.
_SMALL, _SHORT = 2**16, 1024
_COUNTS = {"ArgMax", "ArgMin", "NonZero", "Shape", "Size"}
# The size of a result follows from the first operand, or from all of them.
_FROM_FIRST = set(
    """Abs Cast CastLike Ceil Compress CumSum Expand Flatten Floor Identity Neg ReduceMax ReduceMin
    ReduceProd ReduceSum Relu Reshape Round Slice Split Sqrt Squeeze Tile Transpose Trilu
    Unsqueeze""".split()  # noqa: SIM905
)
_FROM_ALL = set(
    """Add Clip Concat ConstantOfShape Div Gather GatherElements GatherND Max Min Mod Mul Pad Range
    Sub Where""".split()  # noqa: SIM905
)


def _stored(value: ir.Value) -> Array | None:
    tensor = value.const_value
    if tensor is None or isinstance(tensor, ir.ExternalTensor) or value.is_graph_input():
        return None
    return constant(value) if tensor.size <= _SHORT and not tensor.dtype.is_string() else None


def _masks_behind(value: ir.Value, graph: ir.Graph) -> list[ir.Value] | None:
    """The attention masks that it is made of. None if that takes more than masks and sizes."""
    pending, met, masks = [value], set(), []
    while pending:
        if (value := pending.pop()) in met:
            continue
        met.add(value)
        node, dtype = value.producer(), value.dtype
        kind = node.op_type if node and not node.domain else ""
        if kind in _COUNTS or dtype in (ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.UINT8):
            continue
        if (array := _stored(value)) is not None:
            if not np.all(abs(array.astype(float)) <= _SMALL):
                return None
        elif value in graph.inputs and (value.name or "").endswith("attention_mask"):
            if value.const_value is not None or dtype is None or not dtype.is_integer():
                return None
            masks.append(value)
        elif node and kind in _FROM_FIRST | _FROM_ALL:
            pending += filter(None, node.inputs[: 1 if kind in _FROM_FIRST else None])
        else:
            return None
    return masks


def _may_round(node: Any) -> bool:
    if node.domain or node.op_type not in THROUGH_DOUBLE or node.outputs[0].dtype != _INT64:
        return False
    if node.op_type != "Einsum":
        return True
    # Only an axis that one operand has alone is summed that way.
    terms, arrow, result = attribute(node, "equation").partition("->")
    own = (label for label in terms if sum(label in term for term in terms.split(",")) == 1)
    return bool(arrow) and any(label not in result + " " for label in own)


def _exact_sum(b: Splicer, node: Any) -> ir.Value:
    def total(x: ir.Value, digits: int) -> ir.Value:
        if digits == 1:
            return b.again(node, x, *node.inputs[1:])[0]
        high = b.Div(x, _DIGIT)
        low = b.Sub(x, b.Mul(high, _DIGIT))
        return b.Add(b.Mul(total(high, digits - 1), _DIGIT), total(low, 1))

    return total(node.inputs[0], 3)


def _exact_power(b: Splicer, node: Any) -> ir.Value:
    """By squaring. The kernel keeps the exponents that aren't whole numbers from 0 to 63."""
    square, exponent = node.inputs
    known = _stored(exponent)
    bits = 6 if known is None else int(np.nan_to_num(known).max(initial=1).clip(1, 63)).bit_length()
    rest, power = b.Cast(exponent, to=_INT64), None
    whole = b.Mod(rest, 2**bits)
    fits = b.Equal(b.Cast(whole, to=FLOAT), b.floats(exponent))
    for bit in range(bits):
        if bit:
            square, rest = b.Mul(square, square), b.Div(rest, 2)
        factor = b.Where(b.Equal(b.Mod(rest, 2), 1), square, 1)
        power = factor if power is None else b.Mul(power, factor)
    return b.Where(fits, power, *b.again(node, *node.inputs))


def _guard(checks: Checks, node: Any) -> None:
    """A sum's terms may cancel. In the other results, no step is larger than the last."""
    b = checks.at(node)
    if node.op_type == "ReduceMean":
        (sizes,) = b.again(node, b.floats(node.inputs[0]), *node.inputs[1:], op_type="ReduceL1")
    elif node.op_type == "Einsum":
        (sizes,) = b.again(node, *(b.Abs(b.floats(x)) for x in node.inputs))
    else:
        sizes = b.Abs(b.floats(node.outputs[0]))
    marks = b.Cast(b.Greater(sizes, _LARGEST_EXACT), to=FLOAT)
    checks.guard_sum(marks, 0, 0, f"{named(node)} reaches 2**53, from where it would round")


def _small_masks(node: Any, graph: ir.Graph) -> list[ir.Value] | None:
    """The masks that keep the node's result small, if they are small. None if nothing does."""
    data = node.inputs[: None if node.op_type == "Einsum" else 1]
    behind = [_masks_behind(value, graph) for value in data]
    exponent = _stored(node.inputs[1]) if node.op_type == "Pow" else np.array(1)
    gentle = exponent is not None and exponent.max(initial=0) <= 3
    if not gentle or None in behind or _stored(data[0]) is not None:
        return None
    return [mask for found in behind for mask in found or ()]


def keep_integers_exact(checks: Checks) -> None:
    nodes = filter(checks.is_reachable, filter(_may_round, checks.graph.all_nodes()))
    found = {node: _small_masks(node, checks.graph) for node in nodes}
    for node in [node for node, masks in found.items() if masks is None]:
        if exact := {"Pow": _exact_power, "ReduceSum": _exact_sum}.get(node.op_type):
            b = checks.before(node)
            b.replace(exact(b, node))
        else:
            _guard(checks, node)
    for mask in dict.fromkeys(mask for masks in found.values() for mask in masks or ()):
        checks.bound_size(mask, _SMALL, f"{mask.name!r} holds {{value}}, which no mask does")
