"""SmoothQuant: moving the range of outlier channels from activations into weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import Array
from hal.plugin.graph import SHAPES, constant, dimensions
from hal.plugin.optimizations import add_constant, insert, made_by
from hal_onnxruntime.tuning.calibration import ActivationStats
from hal_onnxruntime.tuning.layers import Layer

_MIN_MAGNITUDE = 1e-3


def _smoothing_factors(readers: Sequence[Layer], peaks: Array, strength: float) -> Array:
    # Each output channel has its own scale, so a weight counts by its size within its row.
    rows = [np.abs(layer.weights) for layer in readers]
    weights = np.max(
        [(r / r.max(axis=1, keepdims=True, initial=1e-30)).max(axis=0) for r in rows], 0
    )
    activations = np.maximum(peaks / peaks.max(initial=1e-30), _MIN_MAGNITUDE)
    return np.asarray(activations**strength / np.maximum(weights, _MIN_MAGNITUDE) ** (1 - strength))


def _noise(readers: Sequence[Layer], peaks: Array, factors: Array) -> float:
    """In proportion to the squared error that rounding the input causes in the outputs."""
    reach = sum(np.square(layer.weights).sum(axis=0, dtype=np.float64) for layer in readers)
    return float((peaks / factors).max() ** 2 * (reach * factors**2).sum())


def _divided(readers: Sequence[Layer], factors: Array) -> ir.Value:
    if not (norm := _own_normalisation(readers)):
        return insert(readers[0].node, "Mul", readers[0].source, np.float32(1 / factors))
    for index, value in enumerate(norm.inputs[1:], 1):
        scaled = np.float32(constant(value) / factors)
        norm.replace_input_with(index, add_constant(norm.graph, scaled))
    return readers[0].source


def _own_normalisation(readers: Sequence[Layer]) -> Any:
    """A normalisation that only these layers read, and whose weights can take the factors."""
    value, count = readers[0].source, len(readers)
    while len(_data_readers(value)) == count and not value.is_graph_output():
        if norm := made_by(value, "LayerNormalization", "RMSNormalization"):
            shapes = {getattr(constant(each), "shape", None) for each in norm.inputs[1:]}
            return norm if shapes == {readers[0].weights.shape[1:]} else None
        reshape = made_by(value, "Reshape")
        if (
            not reshape
            or (dimensions(reshape.inputs[0]) or ())[-1:] != readers[0].weights.shape[1:]
        ):
            break
        value, count = reshape.inputs[0], 1
    return None


def _data_readers(value: ir.Value) -> list[ir.Node]:
    return [node for node, _ in value.uses() if node.op_type not in SHAPES]


def smooth(
    layers: Sequence[Layer],
    stats: Mapping[str, ActivationStats],
    strength: float,
    least_gain: float,
) -> dict[str, Array]:
    """Move the range of outlying channels from a product's input into its weights.

    An input has one scale for all its channels, so a few large ones leave the rest no precision.
    This is the method of SmoothQuant (Xiao et al., 2022). Unless a normalisation can absorb it, it
    costs a multiplication on each run, and must divide the noise by `least_gain`. It gives the
    factors used.
    """
    groups: dict[ir.Value, list[Layer]] = {}
    for layer in layers:
        if strength and not layer.is_convolution:
            groups.setdefault(layer.source, []).append(layer)
    applied = {}
    for readers in groups.values():
        peaks = stats[readers[0].name].peaks
        factors = _smoothing_factors(readers, peaks, strength)
        gain = min(least_gain, 1) if _own_normalisation(readers) else least_gain
        if _noise(readers, peaks, np.ones(1)) < gain * _noise(readers, peaks, factors):
            continue
        source = _divided(readers, factors)
        for layer in readers:
            layer.node.replace_input_with(0, source)
            layer.set_weights(layer.weights * factors)
            applied[layer.name] = factors
    return applied
