"""Which nodes OpenVINO can be trusted with. hal rewrites the others, or refuses them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import Guard
from hal.plugin import graph as tools
from hal.plugin.graph import attribute, constant, differs, is_workaround, non_negative, operand

# Missing or wrong. IsInf and IsNaN are right, but overwrite their input once they are fused.
_AVOIDED = """Bernoulli BitCast BitShift BlackmanWindow CausalConvWithState ConvInteger CumProd DFT
Det DequantizePacked DynamicQuantizeLinear Expm1 GeGLU GroupedMatMul HammingWindow HannWindow
ImageDecoder IsInf IsNaN LinearAttention Log1p LogCumSumExp LogSoftmax MatMulInteger MaxRoiPool
MelWeightMatrix Pack QLinearConv QLinearMatMul SoftmaxCrossEntropyLoss SwiGLU TfIdfVectorizer
ThresholdedRelu Unpack"""
_TYPES = "FLOAT FLOAT16 BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"
_HIDING_NAN = """ArgMax ArgMin Attention Celu Clip Exp GRU GlobalMaxPool GridSample HardSigmoid
Hardmax LSTM Max MaxPool Min NonMaxSuppression QuantizeLinear RNN ReduceLogSumExp ReduceMax
ReduceMin Relu RoiAlign Softmax TopK Unique"""
_MISCOMPUTED: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), tools.has_irregular_last_window),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), lambda node: not is_workaround(node)),
    "NonMaxSuppression": lambda node: not is_workaround(node),
    "Attention": lambda node: (
        differs(left_window_size=-1, right_window_size=-1)(node)
        or (attribute(node, "is_causal") and operand(node, 4) is not None)
    ),
    "BitwiseNot": lambda node: (
        node.outputs[0].dtype.name in ("UINT16", "UINT32", "UINT64") and node.outputs[0].uses()
    ),
    "LSTM": lambda node: operand(node, 7),
    "MeanVarianceNormalization": differs(epsilon=float(np.float32(1e-9))),
    "Pad": lambda node: (
        attribute(node, "mode") == "constant"
        and not (non_negative(node.inputs[1]) or is_workaround(node))
    ),
    # It rounds ties wrongly, which is worth bearing only where that leads to its int8 kernels.
    "QuantizeLinear": lambda n: n.outputs[0].dtype.itemsize > 1 or constant(n.inputs[1]) is None,
    "Resize": differs(antialias=0, exclude_outside=0, keep_aspect_ratio_policy="stretch"),
    "RoiAlign": differs(mode="avg"),
    "SpaceToDepth": differs(mode="DCR"),
    "Tile": lambda node: constant(node.inputs[1]) is None,
    "Unique": differs(sorted=1),
}


def refusal(node: ir.Node) -> str | None:
    if node.op_type in _AVOIDED.split():
        return "OpenVINO lacks this operator, or miscomputes it"
    for value in filter(None, (*node.inputs, *node.outputs)):
        if value.dtype and value.dtype.name not in _TYPES.split():
            return f"OpenVINO can't compute in {value.dtype.name.lower()}"
    if constant(first := operand(node, 0)) is not None and 0 in (tools.static_shape(first) or ()):
        return "OpenVINO mistakes an empty constant for a scalar"
    if tools.has_constant_beyond_int32(node):
        return "it has a constant that doesn't fit int32, in which OpenVINO computes"
    if node.op_type in _MISCOMPUTED and _MISCOMPUTED[node.op_type](node):
        return "OpenVINO miscomputes it with these attributes or inputs"
    return None


def adapt(graph: ir.Graph, fp16: bool, avoid_saturation: bool) -> list[Guard]:
    """Work around its kernels, and guard what it would lose: wide integers, NaN, fp16 overflow."""
    tools.mend_quantised(graph, avoid_saturation)
    guards = tools.add_guards(graph, _HIDING_NAN.split(), fp16=fp16, int32=True)
    tools.bound_loops(graph)
    tools.greater_as_less(graph)  # With AVX-512, NaN passes its Greater.
    editor = tools.Editor(graph)
    for node in tools.all_nodes(graph):
        if node.op_type == "If" and (test := node.inputs[0]) and len(test.shape or ()) > 1:
            editor.amend_input(node, 0, lambda b, x: b.Reshape(x, [1]))  # It takes one axis only.
        if node.op_type == "TopK":  # Verification can't see another order inside a subgraph.
            node.attributes["sorted"] = ir.AttrInt64("sorted", 1)
    return guards


REWRITES = {
    **dict.fromkeys(("ReduceMax", "ReduceMin"), tools.reduce_to_infinity),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), tools.exact_integer_product),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), tools.qlinear_as_qdq),
    "NonMaxSuppression": tools.strict_overlap,
    "Pad": tools.pad_then_crop,
}
