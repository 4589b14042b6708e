"""Nodes that ONNX Runtime gets wrong, or refuses for no good reason, and what to compute instead.

A replacement is a function, in ONNX's text format or from ONNX's own definition of the operator.
The graph stays in the opset that it came in, so these use only what old opsets have too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from hal.plugin.graph import attribute, attributes, operand

Replacement = onnx.FunctionProto | None


def function(node: ir.Node, inputs: str, body: str) -> onnx.FunctionProto:
    return onnx.parser.parse_function(
        f'<domain: "hal"> {node.op_type} ({inputs}) => (y) {{{body}}}'
    )


def integers(values: Sequence[int]) -> str:
    return f"Constant <value = int64[{len(values)}] {{{', '.join(map(str, values))}}}> ()"


def _number(name: str, value: float, dtype: Any) -> str:
    return f"""{name}_double = Constant <value = double {{{value}}}> ()
               {name} = Cast <to = {int(dtype)}> ({name}_double)"""


def _same_operator(node: ir.Node, **changes: Any) -> str:
    settings = (attributes(node) | changes).items()
    text = ", ".join(f"{name} = {value!r}" for name, value in settings if value is not None)
    return f"{node.op_type} <{text}>".replace("'", '"')


def definition(node: ir.Node, opset: int) -> Replacement:
    """The node as ONNX defines it through other operators, where it does."""
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, opset, node.domain)
    proto = ir.serde.serialize_node(node)
    defaults = [a.default_value for name, a in schema.attributes.items() if a.default_value.type]
    proto.attribute.extend(a for a in defaults if a.name not in node.attributes)
    if versions := [v for v in schema.context_dependent_function_opset_versions if v <= opset]:
        types = [ir.serde.serialize_value(v).type if v else onnx.TypeProto() for v in node.inputs]
        body = schema.get_context_dependent_function_with_opset_version(
            max(versions), proto.SerializeToString(), [t.SerializeToString() for t in types]
        )
    elif versions := [v for v in schema.function_opset_versions if v <= opset]:
        body = schema.get_function_with_opset_version(max(versions))
    else:
        return None
    defined = onnx.FunctionProto.FromString(body)
    del defined.attribute[:], defined.attribute_proto[:]
    defined.attribute_proto.extend(proto.attribute)
    return defined if defined.node else None


def _spans(node: Any) -> list[int]:
    kernel = attribute(node, "kernel_shape") or list(node.inputs[1].shape or ())[2:]
    if not all(isinstance(size, int) for size in kernel):
        return []
    return [(k - 1) * d + 1 for k, d in zip(kernel, attribute(node, "dilations"), strict=False)]


def _is_dilated(node: ir.Node) -> bool:
    return any(step > 1 for step in attribute(node, "dilations", ()))


def _pads_itself(node: ir.Node) -> bool:
    """It works out the padding as if there were no dilation."""
    return _is_dilated(node) and attribute(node, "auto_pad", "").startswith("SAME")


def _padded_first(node: Any, opset: int) -> Replacement:
    spans, dtype = _spans(node), node.inputs[0].dtype
    usable = spans and dtype and dtype.is_floating_point()
    if opset < 11 or not usable or any(value.name for value in node.outputs[1:]):
        return None
    strides = attribute(node, "strides", [1] * len(spans))
    ends = "less, more" if attribute(node, "auto_pad") == "SAME_UPPER" else "more, less"
    others = "".join(f", w{index}" for index in range(len(node.inputs) - 1))
    window = _same_operator(node, auto_pad="VALID", ceil_mode=None)
    result = f"y = {window} (padded{others})"
    if node.op_type == "AveragePool" and not attribute(node, "count_include_pad"):
        result = f"""{_number("unit", 1, dtype)}
            ones = Expand (unit, sizes)
            inside = Pad (ones, pads)
            share = {window} (inside)
            mean = {window} (padded)
            y = Div (mean, share)"""
    body = f"""one = {integers([1])}
        two = {integers([2])}
        strides = {integers([1, 1, *strides])}
        reach = {integers([0, 0, *(span - 1 for span in spans)])}
        sizes = Shape (x)
        last = Sub (sizes, one)
        spare = Mod (last, strides)
        missing = Sub (reach, spare)
        distance = Abs (missing)
        twice = Add (missing, distance)
        total = Div (twice, two)
        less = Div (total, two)
        more = Sub (total, less)
        pads = Concat <axis = 0> ({ends})
        {_number("fill", -math.inf if node.op_type == "MaxPool" else 0.0, dtype)}
        padded = Pad (x, pads, fill)
        {result}"""
    return function(node, f"x{others}", body)


def _overhangs(node: ir.Node) -> bool:
    """It leaves what a dilated window has beyond the padding out of the count."""
    flags = attribute(node, "ceil_mode") and attribute(node, "count_include_pad")
    return bool(flags) and _is_dilated(node) and attribute(node, "auto_pad", "NOTSET") == "NOTSET"


def _whole_windows(node: ir.Node, opset: int) -> Replacement:
    spans = _spans(node)
    pads = attribute(node, "pads", [0, 0] * len(spans))
    strides = attribute(node, "strides", [1] * len(spans))
    # Enough to round the number of windows up, and too little for one to start in the padding.
    axes = zip(pads[len(spans) :], strides, spans, strict=False)
    ends = [min(pad + stride - 1, span - 1) for pad, stride, span in axes]
    body = f"""pads = {integers([0, 0, *pads[: len(spans)], 0, 0, *ends])}
        padded = Pad (x, pads)
        y = {_same_operator(node, auto_pad="VALID", pads=None, ceil_mode=None)} (padded)"""
    return function(node, "x", body)


def _attends_unusually(node: ir.Node) -> bool:
    """It shows masked scores as finite, and fails on a mask that is shorter than the keys."""
    scores = any(value.name for value in node.outputs[3:])
    return scores or (operand(node, 3) is not None and operand(node, 6) is not None)


def _feeds_a_loss(node: ir.Node) -> bool:
    """It rounds the loss of a confident right answer to zero."""
    users = [user for value in node.outputs for user in value.consumers()]
    return any(
        user.op_type == "NegativeLogLikelihoodLoss"
        or (user.op_type in ("Reshape", "Transpose") and _feeds_a_loss(user))
        for user in users
    )


def _exact_log_softmax(node: Any, opset: int) -> Replacement:
    """The logarithm of a probability near one is log1p of minus all the others."""
    if (dtype := node.inputs[0].dtype) is None:
        return None
    axis = attribute(node, "axis", -1)
    body = f"""{_number("zero", 0, dtype)}
        {_number("half", 0.5, dtype)}
        {_number("one", 1, dtype)}
        axes = {integers([axis])}
        rough = LogSoftmax <axis = {axis}> (x)
        chances = Exp (rough)
        likely = Greater (chances, half)
        others = Where (likely, zero, chances)
        rest = ReduceSum (others, axes)
        kept = Sub (one, rest)
        logarithm = Log (kept)
        lost = Sub (one, kept)
        rounding = Sub (rest, lost)
        correction = Div (rounding, kept)
        exact = Sub (logarithm, correction)
        y = Where (likely, exact, rough)"""
    return function(node, "x", body)


def _has_short_axes(node: ir.Node) -> bool:
    """It refuses int32 axes if they are constant."""
    return (axes := operand(node, 3)) is not None and axes.dtype == ir.DataType.INT32


def _long_axes(node: ir.Node, opset: int) -> Replacement:
    body = f"""long = Cast <to = {int(ir.DataType.INT64)}> (axes)
        y = Pad <mode = "{attribute(node, "mode", "constant")}"> (x, pads, fill, long)"""
    return function(node, "x, pads, fill, axes", body)


Repair = Callable[[ir.Node, int], Replacement]
_WINDOWS = ("AveragePool", "Conv", "LpPool", "MaxPool")
# The operators, the first opset that is affected, when they are, and the cure.
_FAULTS: list[tuple[Sequence[str], int, Callable[[ir.Node], bool], Repair]] = [
    (_WINDOWS, 1, _pads_itself, _padded_first),
    (["AveragePool"], 19, _overhangs, _whole_windows),
    (["Attention"], 23, _attends_unusually, definition),
    (["SoftmaxCrossEntropyLoss"], 13, lambda node: True, definition),
    (["LogSoftmax"], 13, _feeds_a_loss, _exact_log_softmax),
    (["Pad"], 18, _has_short_axes, _long_axes),
]


def repair_for(node: ir.Node, opset: int) -> Repair | None:
    """None if the runtime can be trusted with the node. A repair may not apply, and give None."""
    for operators, since, is_faulty, repair in _FAULTS:
        if not node.domain and node.op_type in operators and opset >= since and is_faulty(node):
            return repair
    return None
