"""What the int8 recipes share: the layers to quantise, smoothed, and their integer weights."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from hal.plugin import Array, Derivation, UnsupportedError
from hal_onnxruntime.tuning import calibration, gptq, smoothquant
from hal_onnxruntime.tuning.float_model import float_model
from hal_onnxruntime.tuning.layers import Layer, find_layers

_SLIGHT_SHARE = 0.01
_MIN_OPSET = 13
_MAX_BIAS_STEPS = 2**30


class Weights(NamedTuple):
    """A layer's parameters in int8, with the output channels first."""

    integers: Array
    scales: Array
    bias: Array

    @property
    def rounded(self) -> Array:
        return np.asarray((self.integers.T * self.scales).T)


class Quantisation:
    """One recipe on its own copy of the model, smoothed and ready to quantise."""

    def __init__(self, job: Derivation) -> None:
        self.job, self.recipe, self.model = job, job.parameters, float_model(job)
        self.static = self.recipe["kind"] == "static"
        if self.model.opset_imports[""] < _MIN_OPSET:
            raise UnsupportedError(f"it can't be converted to opset {_MIN_OPSET}, which int8 needs")
        every = find_layers(self.model.graph)
        products = self.recipe.get("products", True)
        layers = [x for x in every if (self.static if x.is_convolution else products)]
        if not layers:
            raise UnsupportedError("it has no float32 layer with constant weights to quantise")
        self.stats = self._remembered(
            "stats", lambda: calibration.activation_stats(job, self.model, every)
        )
        self.costs = {x.name: x.multiply_adds(self.stats[x.name].size) for x in layers}
        self.layers = [x for x in layers if x.name not in job.keep_float and self._worth_it(x)]
        self._factors = smoothquant.smooth(
            self.layers, self.stats, self.recipe["smoothing"], self.recipe["least_gain"]
        )

    def _worth_it(self, layer: Layer) -> bool:
        rows = self.stats[layer.name].rows
        # A classifier's head sees one row of each sample, too few to fix a range, and costs little.
        head = rows <= len(self.job.samples)
        slight = self.costs[layer.name] < _SLIGHT_SHARE * sum(self.costs.values())
        return rows > 0 and not (self.static and head and slight)

    def _remembered(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self.job.memo:
            self.job.memo[key] = make()
        return self.job.memo[key]

    def weights(self, layer: Layer, input_scale: float = np.inf) -> Weights:
        """With `input_scale`, the scales are also large enough for the bias to fit an int32."""
        levels, per_channel = 64 if self.recipe["reduce_range"] else 127, self.recipe["per_channel"]
        rows = layer.weights.reshape(len(layer.weights), -1)
        peaks = np.abs(rows).max(axis=1 if per_channel else None, initial=1e-20)
        least = np.abs(layer.bias) / input_scale / _MAX_BIAS_STEPS
        scales = np.maximum(peaks / levels, least).astype(np.float32)
        steps, factors = rows / scales[:, None], self._factors.get(layer.name, np.ones(1))
        if self.recipe["correction"] and layer.groups == 1:
            steps = self._remembered(
                (layer.name, scales.tobytes(), factors.tobytes()),
                lambda: gptq.gptq_round(steps, self.stats[layer.name], factors, levels),
            )
        integers = np.rint(steps).astype(np.int8).reshape(layer.weights.shape)
        weights = Weights(integers, scales, layer.bias)
        return weights._replace(bias=self.bias(layer, weights.rounded))

    def bias(self, layer: Layer, rounded: Array) -> Array:
        if not self.recipe["correction"]:
            return layer.bias
        mean = self.stats[layer.name].mean / self._factors.get(layer.name, 1)
        return gptq.corrected_bias(layer, rounded, mean.astype(np.float32))

    def ranges(self, values: Sequence[ir.Value]) -> dict[ir.Value, tuple[float, float]]:
        found = calibration.tensor_stats(self.job, self.model, values)
        return dict(zip(values, map(calibration.RANGES[self.recipe["ranges"]], found), strict=True))
