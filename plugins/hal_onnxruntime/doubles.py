"""The CPU's int64 kernels that go through double, and so round what is past 2**53.

Sums and powers are made exact, and the rest are guarded. Sizes and masks are left alone.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import Array, Guard, Preparation
from hal.plugin.graph import Origin, attribute, named
from hal_onnxruntime.adapt import ORIGIN, editing, infer_types
from hal_onnxruntime.checks import FLOAT, Checks, Splicer
from hal_onnxruntime.integers import THROUGH_DOUBLE

_INT64 = ir.DataType.INT64
_ONE, _TWO = np.int64(1), np.int64(2)
_LARGEST_EXACT = np.nextafter(np.float32(2**53), np.float32(0))
_DIGIT = np.int64(2**22)  # An int64 has three, and 2**31 of them add up exactly.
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
    node = value.producer()
    if node is not None and "sparse_value" in node.attributes:
        return None
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None or isinstance(tensor, ir.ExternalTensor) or value.is_graph_input():
        return None
    return tensor.numpy() if tensor.size <= _SHORT and not tensor.dtype.is_string() else None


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
        high = b.op("Div", x, _DIGIT)
        low = b.op("Sub", x, b.op("Mul", high, _DIGIT))
        return b.op("Add", b.op("Mul", total(high, digits - 1), _DIGIT), total(low, 1))

    return total(node.inputs[0], 3)


def _exact_power(b: Splicer, node: Any) -> ir.Value:
    """By squaring. The kernel keeps the exponents that aren't whole numbers from 0 to 63."""
    square, exponent = node.inputs
    known = _stored(exponent)
    bits = 6 if known is None else int(np.nan_to_num(known).max(initial=1).clip(1, 63)).bit_length()
    rest, power = b.op("Cast", exponent, to=_INT64), None
    whole = b.op("Mod", rest, np.int64(2**bits))
    fits = b.op("Equal", b.op("Cast", whole, to=FLOAT), b.floats(exponent))
    for bit in range(bits):
        if bit:
            square, rest = b.op("Mul", square, square), b.op("Div", rest, _TWO)
        factor = b.op("Where", b.op("Equal", b.op("Mod", rest, _TWO), _ONE), square, _ONE)
        power = factor if power is None else b.op("Mul", power, factor)
    return b.op("Where", fits, power, *b.again(node, *node.inputs))


def _guard(checks: Checks, node: Any) -> None:
    """A sum's terms may cancel. In the other results, no step is larger than the last."""
    b = checks.at(node)
    if node.op_type == "ReduceMean":
        (sizes,) = b.again(node, b.floats(node.inputs[0]), *node.inputs[1:], op_type="ReduceL1")
    elif node.op_type == "Einsum":
        (sizes,) = b.again(node, *(b.op("Abs", b.floats(x)) for x in node.inputs))
    else:
        sizes = b.op("Abs", b.floats(node.outputs[0]))
    marks = b.op("Cast", b.op("Greater", sizes, _LARGEST_EXACT), to=FLOAT)
    checks.guard_sum(marks, 0, 0, f"{named(node)} reaches 2**53, from where it would round")


def _replace(node: ir.Node, new: ir.Value) -> None:
    old: Any = node.outputs[0]
    new.name, old.name, new.type, new.shape = old.name, new.name, old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.graph.remove(node, safe=True)


def keep_integers_exact(
    job: Preparation, adapted: bytes | None
) -> tuple[bytes | None, list[Guard]]:
    with editing(job, adapted) as (model, serialise):
        infer_types(model)
        checks, masks, doubtful = Checks(model, on_cpu=True), dict[ir.Value, None](), []
        nodes: list[Any] = list(filter(_may_round, model.graph.all_nodes()))
        for node in filter(checks.is_reachable, nodes):
            data = node.inputs[: None if node.op_type == "Einsum" else 1]
            behind = [_masks_behind(value, model.graph) for value in data]
            exponent = _stored(node.inputs[1]) if node.op_type == "Pow" else np.array(1)
            gentle = exponent is not None and exponent.max(initial=0) <= 3
            if gentle and None not in behind and _stored(data[0]) is None:
                masks |= {mask: None for found in behind for mask in found or ()}
            else:
                doubtful.append(node)
        for node in doubtful:
            if exact := {"Pow": _exact_power, "ReduceSum": _exact_sum}.get(node.op_type):
                _replace(node, exact(checks.at(node), node))
            else:
                index = int(node.metadata_props[ORIGIN])
                name = job.model.description.nodes[index][0]
                node.meta["origin"] = Origin(index, name, node.op_type)
                _guard(checks, node)
        for mask in masks:
            checks.bound_size(mask, _SMALL, f"{mask.name!r} holds {{value}}, which no mask does")
        if not checks.changed:
            return adapted, checks.guards
        for node in model.graph:
            node.metadata_props.setdefault(ORIGIN, "0")
        model.graph.sort()
        return serialise(), checks.guards
