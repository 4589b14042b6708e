"""Which nodes OpenVINO can be trusted with. hal rewrites the others, or refuses them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin.graph import (
    Builder,
    Editor,
    all_nodes,
    attribute,
    constant,
    exact_integer_product,
    non_negative,
    operand,
    origin,
    qlinear_as_qdq,
    static_shape,
)

# Missing or wrong. IsInf and IsNaN are right, but overwrite their input once they are fused.
_AVOIDED = """Bernoulli BitCast BitShift BlackmanWindow CausalConvWithState ConvInteger CumProd DFT
Det DequantizePacked DynamicQuantizeLinear Expm1 GeGLU GroupedMatMul HammingWindow HannWindow
ImageDecoder IsInf IsNaN LinearAttention Log1p LogCumSumExp LogSoftmax MatMulInteger MaxRoiPool
MelWeightMatrix Pack QLinearConv QLinearMatMul SoftmaxCrossEntropyLoss SwiGLU TfIdfVectorizer
ThresholdedRelu Unpack"""
_TYPES = "FLOAT FLOAT16 BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"
_WIDE = ("int64", "uint32", "uint64")


def _differs(**safe: Any) -> Callable[[ir.Node], bool]:
    return lambda node: any(attribute(node, name, value) != value for name, value in safe.items())


def _rounds_up_badly(node: ir.Node) -> bool:
    """It keeps a window that starts in the padding, and miscounts a dilated one that overhangs."""
    kernel, steps = attribute(node, "kernel_shape"), attribute(node, "dilations")
    ends = attribute(node, "pads", kernel * 2)[len(kernel) :]
    late = (np.add(ends, attribute(node, "strides")) > kernel).any()
    return bool(attribute(node, "ceil_mode") and (late or max(steps) > 1))


_MISCOMPUTED: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _rounds_up_badly),
    **dict.fromkeys(
        ("NonMaxSuppression", "ReduceMax", "ReduceMin"),
        lambda n: "mended" not in n.meta,
    ),
    "Attention": lambda node: (
        _differs(left_window_size=-1, right_window_size=-1)(node)
        or (attribute(node, "is_causal") and operand(node, 4) is not None)
    ),
    "BitwiseNot": lambda node: (
        node.outputs[0].dtype.name in ("UINT16", "UINT32", "UINT64") and node.outputs[0].uses()
    ),
    "LSTM": lambda node: operand(node, 7),
    "MeanVarianceNormalization": _differs(epsilon=float(np.float32(1e-9))),
    "Pad": lambda node: (
        attribute(node, "mode") == "constant"
        and not (non_negative(node.inputs[1]) or "mended" in node.meta)
    ),
    # It rounds ties wrongly, which is worth bearing only where that leads to its int8 kernels.
    "QuantizeLinear": lambda n: n.outputs[0].dtype.itemsize > 1 or constant(n.inputs[1]) is None,
    "Resize": _differs(antialias=0, exclude_outside=0, keep_aspect_ratio_policy="stretch"),
    "RoiAlign": _differs(mode="avg"),
    "SpaceToDepth": _differs(mode="DCR"),
    "Tile": lambda node: constant(node.inputs[1]) is None,
    "Unique": _differs(sorted=1),
}


def refusal(node: ir.Node) -> str | None:
    if node.op_type in _AVOIDED.split():
        return "OpenVINO lacks this operator, or miscomputes it"
    for value in filter(None, (*node.inputs, *node.outputs)):
        if value.dtype and value.dtype.name not in _TYPES.split():
            return f"OpenVINO can't compute in {value.dtype.name.lower()}"
    if constant(first := operand(node, 0)) is not None and 0 in (static_shape(first) or ()):
        return "OpenVINO mistakes an empty constant for a scalar"
    # In these a huge number only means "no limit".
    exact = {"Clip": (), "Slice": (), "Loop": node.inputs[1:]}.get(node.op_type, node.inputs)
    for array in (*map(constant, exact), attribute(node, "value")):
        if array is not None and array.dtype.name in _WIDE and (array != array.astype("i4")).any():
            return "it has a constant that doesn't fit int32, in which OpenVINO computes"
    if node.op_type in _MISCOMPUTED and _MISCOMPUTED[node.op_type](node):
        return "OpenVINO miscomputes it with these attributes or inputs"
    return None


def origins(graph: ir.Graph) -> dict[str, tuple[str, str]]:
    """The model's node and operator behind each name that OpenVINO may give a layer."""
    found = {}
    for node in graph:
        makers = [value.producer() for value in node.inputs if value and len(value.uses()) == 1]
        biased = node.op_type == "Add" and any(constant(x) is not None for x in node.inputs)
        # A matrix product takes on the name of its bias, and a last node that of its output.
        source = origin(next((x for x in makers if biased and x and x.op_type == "MatMul"), node))
        for name in (node.name, *(x.name for x in node.outputs if x.is_graph_output())):
            found[name or ""] = source.name, source.op_type
    return found


def _rows_made(b: Builder, rows: ir.Value, trips: Any, going: Any) -> ir.Value:
    count = b.constant(2**31 - 1) if trips is None else b.Min(trips, 2**31 - 1)
    count = count if going is None else b.Where(going, count, 0)
    return b.Slice(rows, [0], b.Reshape(count, [1]))


def mend_loops(graph: ir.Graph) -> None:
    """A negative count of trips never ends, and a Loop of none gives the last run's rows."""
    editor = Editor(graph)
    for node in [node for node in all_nodes(graph) if node.op_type == "Loop"]:
        if node.inputs[0] and not non_negative(node.inputs[0]):
            editor.amend_input(node, 0, lambda b, trips: b.Max(trips, 0))
        trips, going, *carried = node.inputs
        for rows in node.outputs[len(carried) :]:
            editor.amend_output(rows, partial(_rows_made, rows=rows, trips=trips, going=going))


def _mended(b: Builder, node: ir.Node, *inputs: Any) -> Any:
    result: Any = b.again(node, *inputs)[0]
    if result.producer():
        result.producer().meta["mended"] = True
    return result


def _extreme(b: Builder, node: Any) -> Any:
    """It starts from the largest finite number, so it never gives the infinity beyond."""
    x, *axes = node.inputs
    if not x.dtype.is_floating_point():
        return _mended(b, node, x, *axes)
    sign = -1 if node.op_type == "ReduceMax" else 1
    marks = b.Where(b.Equal(x, sign * np.inf), np.float32(sign), np.float32(-sign))
    beyond = b.Greater(b.Mul(_mended(b, node, marks, *axes), sign), 0)
    return b.Where(beyond, sign * np.inf, _mended(b, node, x, *axes))


def _suppression(b: Builder, node: Any) -> Any:
    """It also suppresses a box whose overlap equals the threshold."""
    overlap = b.Add(b.Mul(operand(node, 3) or b.constant(0, np.float32), 1 + 2**-23), 1e-30)
    return _mended(
        b, node, *(operand(node, index) for index in range(3)), overlap, operand(node, 4)
    )


def _crop_last(b: Builder, node: Any) -> Any:
    """It writes out of bounds if negative pads remove more than there is."""
    x, pads, *others = node.inputs
    if x.shape is None:
        return None
    axes = b.Cast(operand(node, 3) or b.constant(range(len(x.shape))), to=ir.DataType.INT64)
    grown = _mended(b, node, x, b.Max(pads, 0), *others)
    before, after = b.ops("Split", 2, b.Min(pads, 0), num_outputs=2)
    return b.Slice(grown, b.Neg(before), b.Add(b.Gather(b.Shape(grown), axes), after), axes)


REWRITES = {
    **dict.fromkeys(("ReduceMax", "ReduceMin"), _extreme),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), exact_integer_product),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), qlinear_as_qdq),
    "NonMaxSuppression": _suppression,
    "Pad": _crop_last,
}
