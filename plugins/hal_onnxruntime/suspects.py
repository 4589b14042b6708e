"""A quick look at a model's description, so that most models are never parsed for their faults."""

from hal.plugin import Model
from hal_onnxruntime.integers import SIGNED_OPERANDS

_MISCOMPUTED = {"Attention", "AveragePool", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}
_MENDED = {"Attention", "CausalConvWithState", "ConvTranspose", "DequantizeLinear", "Einsum", "GRU"}
_MENDED |= {"InstanceNormalization", "LSTM", "MultiHeadAttention", "STFT", "Scan"}
_MENDED |= {"SkipLayerNormalization", "Inverse", "Unique", *SIGNED_OPERANDS}


def may_need_adapting(model: Model) -> bool:
    """For what `adapt` knows of."""
    operators = set(model.description.operators)
    windows = operators & {"Conv", "LpPool", "MaxPool"}
    has_results = "tuning_results" in model.description.metadata
    return bool(has_results or operators & _MISCOMPUTED or (windows and b"SAME_" in model.read()))


def _inputs_vary_apart(model: Model) -> bool:
    shapes = [spec.shape for spec in model.description.inputs if spec.static_shape is None]
    named = all(None not in (shape or ()) for shape in shapes)
    return len(model.description.inputs) > 1 and (len(set(shapes)) > 1 or not named)


def may_need_mending(model: Model) -> bool:
    """For what `mending` knows of."""
    description = model.description
    joins = "Concat" in description.operators and _inputs_vary_apart(model)
    return joins or description.divides_integers or not _MENDED.isdisjoint(description.operators)
