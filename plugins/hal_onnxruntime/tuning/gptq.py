"""Rounding weights so that a layer's output changes least: GPTQ and bias correction."""

import numpy as np

from hal.plugin import Array
from hal_onnxruntime.tuning.calibration import ActivationStats, in_blocks
from hal_onnxruntime.tuning.layers import Layer


def step_sizes(weights: Array, levels: int, per_channel: bool) -> Array:
    """The quantiser's step for each row of weights."""
    peaks = np.abs(weights).max(axis=1 if per_channel else None, keepdims=True, initial=1e-30)
    return np.broadcast_to(peaks / levels, (len(weights), 1))


def _gptq(steps: Array, covariance: Array, rows: int, levels: int) -> Array:
    """Round each input's weights in turn, passing the error on to inputs that move with it.

    This is the method of GPTQ (Frantar et al., 2022), within blocks to keep it quick.
    """
    size = covariance.shape[1]
    variance = np.einsum("bii->b", covariance)[:, None, None] / size
    # Few rows say little about a covariance, so it is trusted less.
    damping = np.abs(variance) * (0.02 + 0.25 * size / rows) + 1e-20
    inverse = np.linalg.inv(covariance.astype(np.float64) + damping * np.eye(size))
    lower = np.linalg.cholesky(inverse)
    lower = (lower / np.einsum("bii->bi", lower)[:, None, :]).astype(np.float32)
    blocks = in_blocks(steps)
    errors = np.zeros_like(blocks)
    for i in range(size):
        wanted = blocks[:, i] - (lower[:, i : i + 1, :i] @ errors[:, :i])[:, 0]
        # The largest weight stays, since the quantiser takes its step from that.
        target = np.where(np.abs(blocks[:, i]) > levels - 1e-3, blocks[:, i], wanted)
        blocks[:, i] = np.clip(np.rint(target), -levels, levels)
        errors[:, i] = wanted - blocks[:, i]
    return blocks.reshape(-1, len(steps))[: steps.shape[1]].T


def gptq_round(
    layer: Layer, stats: ActivationStats, factors: Array, levels: int, per_channel: bool
) -> Array:
    """The integer weights, one row for each output channel."""
    weights = layer.weights.reshape(len(layer.weights), -1)
    steps = weights / step_sizes(weights, levels, per_channel)
    if layer.groups > 1:
        return np.asarray(np.rint(steps), np.int8)
    scale = in_blocks(np.broadcast_to(1 / factors, (1, weights.shape[1])))
    covariance = stats.covariance * scale * scale.transpose(0, 2, 1)
    try:
        return _gptq(steps, covariance, stats.rows, levels).astype(np.int8)
    except np.linalg.LinAlgError:  # Inputs that never vary have no covariance to speak of.
        return np.asarray(np.rint(steps), np.int8)


def correct_bias(layer: Layer, rounded: Array, mean_input: Array) -> None:
    """Take the rounded weights, and add to the bias what they lose on the mean input."""
    lost = layer.weights.reshape(rounded.shape) - rounded
    by_group = lost.reshape(layer.groups, -1, rounded.shape[1])
    layer.add_to_bias((by_group @ mean_input.reshape(layer.groups, -1, 1)).reshape(-1))
    layer.set_weights(rounded.reshape(layer.weights.shape))
