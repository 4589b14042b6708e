"""A quick look at a model's description, so that most models are never parsed for their faults."""

import re
from typing import NamedTuple

from hal.plugin import Model, int8_sums_saturate


class Operand(NamedTuple):
    """Positions among a node's inputs."""

    values: int
    scale: int | None
    zero_point: int


# The operands that a kernel multiplies by uint8 ones, which saturates if they are int8.
SIGNED_OPERANDS = {
    "ConvInteger": [Operand(0, None, 2)],
    "DynamicQuantizeLSTM": [Operand(1, 8, 9), Operand(2, 10, 11)],
    "DynamicQuantizeMatMul": [Operand(1, 2, 3)],
    "MatMulInteger": [Operand(1, None, 3)],
    "MatMulIntegerToFloat": [Operand(1, 3, 5)],
    "QAttention": [Operand(1, 4, 7)],
    "QGemm": [Operand(3, 4, 5)],
    "QLinearConv": [Operand(3, 4, 5)],
    "QLinearMatMul": [Operand(3, 4, 5)],
}
FLOAT_PRODUCTS = frozenset({"Conv", "Gemm", "MatMul"})
"""The optimiser turns these into the ones above, where their operands are dequantised."""
THROUGH_DOUBLE = frozenset(
    {"Einsum", "Pow", "ReduceL1", "ReduceL2", "ReduceMean", "ReduceProd"}
    | {"ReduceSum", "ReduceSumSquare"}
)
"""Their kernels for int64 compute in double."""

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


def may_saturate(model: Model) -> bool:
    operators = set(model.description.operators)
    fusable = "DequantizeLinear" in operators and operators & FLOAT_PRODUCTS
    return bool(fusable or operators & SIGNED_OPERANDS.keys()) and int8_sums_saturate()


def may_round_activations(model: Model) -> bool:
    """The optimiser gives `MatMul(x, DequantizeLinear(w))` to a kernel that rounds `x` to int8."""
    operators = set(model.description.operators)
    return "DequantizeLinear" in operators and bool(operators & {"Gemm", "MatMul"})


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


def may_meet_older_faults(model: Model) -> bool:
    """See `edits/older.py`."""
    return any(name.startswith(("Div", "Mod", "Reduce")) for name in model.description.operators)


def may_hide_nan(model: Model) -> bool:
    """Other than in a Cast."""
    operators = set(model.description.operators)
    patterns = (_SOMETIMES[name] for name in operators.intersection(_SOMETIMES))
    return bool(operators & _ALWAYS) or any(re.search(each, model.read()) for each in patterns)


def may_truncate(source: int, target: int) -> bool:
    """Whether a Cast between these types, 0 if unknown, may make an integer of NaN."""
    from hal.plugin.protos import pb

    integers = {number for name, number in pb.TensorProto.DataType.items() if "INT" in name}
    return source not in (*integers, pb.TensorProto.BOOL) and target in (0, *integers)


def may_need_guards(model: Model) -> bool:
    """Whether the CPU's kernels may hide NaN, or round integers."""
    if may_hide_nan(model):
        return True
    if (CASTS | THROUGH_DOUBLE).isdisjoint(model.description.operators):
        return False
    from hal.plugin.protos import UNKNOWN, pb, typed_nodes

    # Most exports are full of these operators, but few are of the types that matter.
    proto = model.proto()
    return bool(proto.functions) or any(  # A function may be called with any types.
        may_truncate(x, y)
        if node.op_type in CASTS
        else node.op_type in THROUGH_DOUBLE and y in (UNKNOWN, pb.TensorProto.INT64)
        for node, x, y in typed_nodes(proto.graph)
    )
