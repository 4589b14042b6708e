"""A quick look at a model's description, so that most models are never parsed for their faults."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from hal.plugin import Model
from hal.plugin.protos import pb
from hal_onnxruntime.integers import SIGNED_OPERANDS, THROUGH_DOUBLE

# The kernels that hide NaN.
EXTREMES = frozenset({"GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin"})
STEPS = frozenset({"Shrink", "Sign", "ThresholdedRelu"})
SCALING = frozenset({"DynamicQuantizeLSTM", "DynamicQuantizeLinear", "DynamicQuantizeMatMul"})
"""They work out a scale from their operand, so infinity is as bad as NaN."""
REFUSING = frozenset(
    """ArgMax ArgMin DeformConv GridSample Hardmax MaxRoiPool NonMaxSuppression OneHot RoiAlign
    TopK Unique""".split()  # noqa: SIM905
)
SCATTERS = frozenset({"ScatterElements", "ScatterND"})
RECURRENT = frozenset({"GRU", "LSTM", "RNN"})
_ALWAYS = EXTREMES | STEPS | SCALING | REFUSING | RECURRENT | {"QuantizeLinear"}
CASTS = frozenset({"Cast", "CastLike"})
# Others hide it only with a certain attribute. These are its name and value, as they are stored.
_SOMETIMES = {
    "MatMulNBits": rb"accuracy_level\x18\x04",
    **dict.fromkeys(SCATTERS, rb'reduction"\x03m(ax|in)'),
}

_MISCOMPUTED = {"Attention", "AveragePool", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}
_MENDED = {"Attention", "CausalConvWithState", "ConvTranspose", "DequantizeLinear", "Einsum", "GRU"}
_MENDED |= {"InstanceNormalization", "LSTM", "MultiHeadAttention", "STFT", "Scan"}
_MENDED |= {"SkipLayerNormalization", "Inverse", "Unique", *SIGNED_OPERANDS}


def may_need_adapting(model: Model) -> bool:
    """Whether the runtime may miscompute one of its nodes: see `edits/repairs.py`."""
    operators = set(model.description.operators)
    windows = operators & {"Conv", "LpPool", "MaxPool"}
    has_results = "tuning_results" in model.description.metadata
    return bool(has_results or operators & _MISCOMPUTED or (windows and b"SAME_" in model.read()))


def _inputs_vary_apart(model: Model) -> bool:
    shapes = [spec.shape for spec in model.description.inputs if spec.static_shape is None]
    named = all(None not in (shape or ()) for shape in shapes)
    return len(model.description.inputs) > 1 and (len(set(shapes)) > 1 or not named)


def may_need_mending(model: Model) -> bool:
    """Whether a kernel may crash, or a quantised one go wrong."""
    description = model.description
    joins = "Concat" in description.operators and _inputs_vary_apart(model)
    return joins or description.divides_integers or not _MENDED.isdisjoint(description.operators)


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for attribute in (item for node in graph.node for item in node.attribute):
        yield from _graphs(attribute.g) if attribute.HasField("g") else ()


def _typed_nodes(model: Model) -> list[tuple[str, int, int]] | None:
    """Each node's operator, and the types of its first input and output, or 0 if unknown.

    None if the model has functions, which may be called with any types.
    """
    import onnx

    proto = model.proto()
    if proto.functions:
        return None
    for weight in proto.graph.initializer:
        if len(weight.dims) > 1:
            weight.ClearField("raw_data")
    with contextlib.suppress(onnx.shape_inference.InferenceError, ValueError):
        proto = onnx.shape_inference.infer_shapes(proto)
    graphs, types = list(_graphs(proto.graph)), dict[str, int]()
    for graph in graphs:
        types |= {weight.name: weight.data_type for weight in graph.initializer}
        for value in (*graph.input, *graph.value_info, *graph.output):
            types[value.name] = value.type.tensor_type.elem_type
    return [
        (node.op_type, types.get(node.input[0], 0), types.get(node.output[0], 0))
        for graph in graphs
        for node in graph.node
        if node.input and node.output
    ]


def may_hide_nan(model: Model) -> bool:
    """Other than in a Cast."""
    operators = set(model.description.operators)
    patterns = (_SOMETIMES[name] for name in operators.intersection(_SOMETIMES))
    return bool(operators & _ALWAYS) or any(re.search(each, model.read()) for each in patterns)


def may_truncate(source: int, target: int) -> bool:
    """Whether a Cast between these types, 0 if unknown, may make an integer of NaN."""
    integers = {number for name, number in pb.TensorProto.DataType.items() if "INT" in name}
    return source not in (*integers, pb.TensorProto.BOOL) and target in (0, *integers)


def may_need_guards(model: Model) -> bool:
    """Whether the CPU's kernels may hide NaN, or round integers."""
    if may_hide_nan(model):
        return True
    if (CASTS | THROUGH_DOUBLE).isdisjoint(model.description.operators):
        return False
    # Most exports are full of these operators, but few are of the types that matter.
    return (nodes := _typed_nodes(model)) is None or any(
        may_truncate(x, y)
        if kind in CASTS
        else kind in THROUGH_DOUBLE and y == pb.TensorProto.INT64
        for kind, x, y in nodes
    )
