"""Finding where weights could make numbers within SAFE_MAGNITUDE overflow fp32.

Each value has a scale: how large it gets when the checked values are as large as they may be. Worst
cases multiply up to an overflow in any deep network, so small weights count with their typical
gain, and only large ones with their worst.
"""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from hal.graph.analysis import ranges
from hal.graph.analysis.ranges import SAFE_MAGNITUDE, ValueRange
from hal.graph.building.builder import MALFORMED
from hal.graph.nodes import PRODUCTS, attribute, is_float
from hal.tensors import Array

_OVERFLOWS = 2.0**112  # The rest of fp32's range is for the sums that scales leave out.
_LARGE_WEIGHT = 8.0
_INTEGER = 2.0**16  # Counts, masks and the sums in quantised layers.
_NORMALISED = 2.0**6
_BOUNDED = {"Clip", "Cos", "DequantizeLinear", "Erf", "Exp", "HardSigmoid", "Reciprocal"}
_BOUNDED |= {"Sigmoid", "Sign", "Sin", "Softmax", "Tanh"}
_NORMS = {"GroupNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization"}


def _is_deviation(value: ir.Value | None) -> bool:
    """As in a normalisation that is spelt out: a root or a norm, or the inverse of one."""
    while value is not None and (node := value.producer()) is not None and node.inputs:
        if node.op_type in ("ReduceL2", "Sqrt"):
            return True
        if node.op_type not in ("Cast", "Clip", "Div", "Expand", "Reciprocal"):
            break
        value = node.inputs[-1 if node.op_type == "Div" else 0]
    return False


class Growth:
    def __init__(
        self, range_of: Callable[[ir.Value], ValueRange], read: Callable[[ir.Value], Array | None]
    ) -> None:
        self._range_of = range_of
        self._read = read
        self._scales: dict[ir.Value, float] = {}

    def note(self, node: ir.Node, bounds: ValueRange) -> ValueRange | None:
        """If the node's result may overflow, what it can then hold instead of `bounds`."""
        try:
            scale = self._of_result(node, bounds)
        except MALFORMED:
            scale = SAFE_MAGNITUDE
        overflows = not scale < _OVERFLOWS
        # What may exceed SAFE_MAGNITUDE is checked against it, before anything counts on it.
        if overflows or bounds.magnitude > SAFE_MAGNITUDE:
            scale = SAFE_MAGNITUDE if overflows else max(scale, SAFE_MAGNITUDE)
        self._scales.update(dict.fromkeys(filter(is_float, node.outputs), scale))
        if not overflows:
            return None
        if node.op_type in ("Div", "Mul", "Pow"):  # With no sum, infinities can't cancel.
            low, high = -math.inf if bounds.low < 0 else 0.0, math.inf if bounds.high > 0 else 0.0
            return ValueRange(low, high, bounds.nan)
        return ranges.ANYTHING

    def _scale(self, value: ir.Value) -> float:
        if value in self._scales:
            return self._scales[value]
        return min(self._range_of(value).magnitude, SAFE_MAGNITUDE if is_float(value) else _INTEGER)

    def _gain(self, node: ir.Node, value: ir.Value) -> float:
        """What an operand of a product multiplies the other by."""
        scale = self._scale(value)
        if value.const_value is None or (weights := self._read(value)) is None or not weights.size:
            return scale
        is_conv = node.op_type.startswith("Conv")
        terms = weights.size / max(weights.shape[:2]) if is_conv else max(weights.shape)
        if scale > _LARGE_WEIGHT or weights.dtype != np.float32:
            return float(scale * terms)
        return math.sqrt(terms * float(np.vdot(weights, weights)) / weights.size)

    def _of_result(self, node: ir.Node, bounds: ValueRange) -> float:
        kind, operands = ranges.operator_of(node), list(filter(None, node.inputs))
        scales = list(map(self._scale, operands))
        if kind in _BOUNDED and bounds.magnitude < SAFE_MAGNITUDE:
            return bounds.magnitude
        if kind in _NORMS:
            return _NORMALISED * max([1.0, *scales[1:]])
        if kind in ("Div", "Mul") and any(map(_is_deviation, operands[kind == "Div" :])):
            return min(max(scales), _NORMALISED) if self._normalises(node) else max(scales)
        if kind in PRODUCTS:
            count = len(operands) if kind == "Einsum" else 2
            gains = [self._gain(node, value) for value in operands[:count]]
            return max([math.prod(gains) * abs(attribute(node, "alpha", 1.0)), *scales[count:]])
        if kind == "Mul":
            return math.prod(scales)
        if kind == "Div":
            divisor = self._range_of(operands[1])
            return scales[0] / (1 if divisor.has_zero else min(map(abs, divisor[:2])))
        if kind == "Pow" and (exponent := self._range_of(operands[1])).low == exponent.high > 0:
            return float(min(scales[0] ** exponent.high, _OVERFLOWS))
        if kind == "BatchNormalization":
            return max(scales[0], scales[3]) * self._batch_norm_gain(node)
        if kind == "PRelu":
            return scales[0] * max(1.0, scales[1])
        floats = [scale for scale, x in zip(scales, operands, strict=True) if is_float(x)]
        return max(floats or scales)

    def _normalises(self, node: ir.Node) -> bool:
        """Rather than multiplying by the deviation itself."""
        makers = (value.producer() for value in filter(None, node.inputs))
        inverse = any(maker and maker.op_type in ("Div", "Reciprocal") for maker in makers)
        return node.op_type == "Div" or inverse

    def _batch_norm_gain(self, node: ir.Node) -> float:
        factor, variance = (self._read(x) if x else None for x in (node.inputs[1], node.inputs[4]))
        if factor is None or variance is None:
            return SAFE_MAGNITUDE
        with np.errstate(all="ignore"):
            gains = abs(factor) / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return float(gains.mean())
