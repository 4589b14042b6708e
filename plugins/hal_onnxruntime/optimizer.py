"""The graph optimiser's passes, which verification switches off when one is at fault."""

from collections.abc import Mapping
from typing import Any

from hal.plugin import Optimizer

_KEY = "optimization.disable_specified_optimizers"
# The search prefers the earlier ones, so those that only clear the way for others come last.
_PASSES = """AttentionFusion BiasDropoutFusion BiasGeluFusion BiasSkipLayerNormFusion
BiasSoftmaxFusion CastChainElimination ClipQuantRewrite ConvActivationFusion
ConvAddActivationFusion ConvAddFusion ConvBNFusion ConvMulFusion DQMatMulNBitsFusion DivMulFusion
DoubleQDQPairsRemover DynamicQuantizeMatMulFusion EliminateDropout EliminateSlice
EmbedLayerNormFusion ExpandElimination FastGeluFusion FuseReluClip GatherSliceToSplitFusion
GatherToSliceFusion GeluFusionL1 GeluFusionL2 GemmActivationFusion GemmSumFusion
GemmTransposeFusion GroupQueryAttentionFusion GroupQueryAttentionPreNormFusion LabelEncoderFusion
LayerNormFusionL1 LayerNormFusionL2 MatMulActivationFusion MatMulAddFusion
MatMulIntegerToFloatFusion MatMulNBitsFusion MatMulScaleFusion MatMul_BatchNormalization_Fusion
MatmulTransposeFusion NchwcTransformer NhwcTransformer NoopElimination NotWhereFusion Pad_Fusion
PreShapeNodeElimination QDQFinalCleanupTransformer QDQPropagationTransformer QDQS8ToU8Transformer
QDQSelectorActionTransformer QuickGeluFusion ReluQuantRewrite ReshapeFusion
SimplifiedLayerNormFusion SkipLayerNormFusion SliceConcatToSpaceToDepthFusion SwiGluFusion
UnsqueezeElimination WeightBiasQuantization WhereDummyDq TransposeOptimizer
TransposeOptimizer_CPUExecutionProvider CastElimination EliminateIdentity
CommonSubexpressionElimination ConstantSharing ConstantFolding"""


def _without(options: Mapping[str, Any], passes: str) -> dict[str, Any]:
    raw = dict(options.get("raw", {}))
    raw[_KEY] = ";".join(filter(None, [raw.get(_KEY), passes]))
    return {**options, "raw": raw}


OPTIMIZER = Optimizer(
    off={"graph_optimization_level": "disable"}, passes=tuple(_PASSES.split()), without=_without
)
