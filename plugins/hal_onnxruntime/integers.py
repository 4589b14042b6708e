"""Where the runtime's integer kernels are inexact. This is quick to import."""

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


def may_saturate(model: Model) -> bool:
    operators = set(model.description.operators)
    fusable = "DequantizeLinear" in operators and operators & FLOAT_PRODUCTS
    return bool(fusable or operators & SIGNED_OPERANDS.keys()) and int8_sums_saturate()


def may_round_activations(model: Model) -> bool:
    """The optimiser gives `MatMul(x, DequantizeLinear(w))` to a kernel that rounds `x` to int8."""
    operators = set(model.description.operators)
    return "DequantizeLinear" in operators and bool(operators & {"Gemm", "MatMul"})
