"""HardSwish in place of GELU and SiLU, whose exponentials can cost as much as an int8 layer.

HardSwish dips lower than either, but the next layer's range is calibrated on the exact values and
clips that away.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from hal.plugin import UnsupportedError
from hal.plugin.optimizations import insert, made_by, replace
from hal_onnxruntime.tuning.quantisation import Quantisation

_GELU_SLOPE = 1.7
_MIN_OPSET = 14
_MIN_SIZE = 0.5
"""An activation that is much smaller than the mean costs little time, but as much accuracy."""


class Activation(NamedTuple):
    """Close to HardSwish(slope * source) / slope."""

    source: ir.Value
    result: ir.Value
    slope: float

    def approximate(self) -> None:
        node, slope = self.result.producer(), np.float32(self.slope)
        assert node
        hard = insert(node, "HardSwish", insert(node, "Mul", self.source, slope))
        replace(self.result, insert(node, "Mul", hard, 1 / slope))


def _activation(result: ir.Value) -> Activation | None:
    if gelu := made_by(result, "Gelu"):
        return Activation(gelu.inputs[0], result, _GELU_SLOPE)
    factors = product.inputs if (product := made_by(result, "Mul")) else ()
    for source, gate in zip(factors, factors[::-1], strict=True):
        if (sigmoid := made_by(gate, "Sigmoid")) and sigmoid.inputs[0] is source:
            return Activation(source, result, 1)
    return None


def costly_activations(work: Quantisation, share: float) -> list[Activation]:
    """This share of those that int8 convolutions read. The earliest are the least sensitive."""
    sizes = {
        activation: work.stats[layer.name].size
        for layer in work.layers
        if layer.is_convolution and (activation := _activation(layer.source))
    }
    if not sizes or work.model.opset_imports[""] < _MIN_OPSET:
        raise UnsupportedError("no convolution reads a GELU or SiLU")
    least = _MIN_SIZE * np.mean(list(sizes.values()))
    large = [activation for activation, size in sizes.items() if size >= least]
    return large[: max(1, round(share * len(large)))]
