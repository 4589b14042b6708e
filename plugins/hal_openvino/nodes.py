"""Which nodes OpenVINO can be trusted with. hal rewrites the others, or refuses them."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from hal.plugin.graph import attribute, constant, operand

_OPERATORS = """Abs Acos Acosh Add AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool
BatchNormalization BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike Ceil Celu
CenterCropPad Clip Col2Im Compress Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh DFT
DeformConv DepthToSpace DequantizeLinear Div Dropout DynamicQuantizeLinear Einsum Elu Equal Erf Exp
Expand EyeLike Flatten Floor GRU Gather GatherElements GatherND Gelu Gemm GlobalAveragePool
GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization HardSigmoid
HardSwish Hardmax Identity If InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization
LeakyRelu Less LessOrEqual Log LogSoftmax LpNormalization LpPool MatMul MatMulInteger Max MaxPool
MaxUnpool Mean MeanVarianceNormalization Min Mish Mod Mul Neg NegativeLogLikelihoodLoss
NonMaxSuppression NonZero Not Or PRelu Pad Pow QLinearMatMul QuantizeLinear RMSNormalization RNN
Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence RoiAlign RotaryEmbedding
Round Scan Scatter ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size Slice
Softmax SoftmaxCrossEntropyLoss Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Swish Tan
Tanh TensorScatter ThresholdedRelu Tile TopK Transpose Trilu Unique Unsqueeze Upsample Where Xor
ConvInteger CumSum Loop OneHot QLinearConv STFT""".split()
_TYPES = "FLOAT FLOAT16 DOUBLE BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64".split()
_WIDE = (ir.DataType.INT64, ir.DataType.UINT64, ir.DataType.UINT32)

_MISCOMPUTED: dict[str, Callable[[Any], object]] = {}


def refusal(node: ir.Node) -> str | None:
    if node.op_type not in _OPERATORS:
        return "OpenVINO has no such operator, or miscomputes it"
    for value in filter(None, (*node.inputs, *node.outputs)):
        if value.dtype and value.dtype.name not in _TYPES:
            return f"OpenVINO can't compute in {value.dtype.name.lower()}"
    if node.op_type in _MISCOMPUTED and _MISCOMPUTED[node.op_type](node):
        return "OpenVINO miscomputes it with these attributes or inputs"
    return None


def narrow_inputs(graph: ir.Graph) -> None:
    """OpenVINO narrows integers without a word. Declaring that makes hal check the values."""
    for value in graph.inputs:
        if value.dtype in _WIDE:
            cast = ir.node("Cast", [None], {"to": int(value.dtype)})
            value.replace_all_uses_with(cast.outputs[0])
            cast.replace_input_with(0, value)
            graph.insert_before(graph[0], cast)
            value.type = ir.TensorType(ir.DataType.INT32)
