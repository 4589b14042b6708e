"""Rounding weights so that a layer's output changes least: GPTQ and bias correction."""

import numpy as np

from hal.plugin import Array
from hal_onnxruntime.tuning.calibration import ActivationStats, in_blocks
from hal_onnxruntime.tuning.layers import Layer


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
        blocks[:, i] = np.clip(np.rint(wanted), -levels, levels)
        errors[:, i] = wanted - blocks[:, i]
    return blocks.reshape(-1, len(steps))[: steps.shape[1]].T


def gptq_round(steps: Array, stats: ActivationStats, factors: Array, levels: int) -> Array:
    """Round weights that are in units of their scale, with a row for each output channel."""
    scale = in_blocks(np.broadcast_to(1 / factors, (1, steps.shape[1])))
    covariance = stats.covariance * scale * scale.transpose(0, 2, 1)
    try:
        return _gptq(steps, covariance, stats.rows, levels).astype(np.int8)
    except np.linalg.LinAlgError:  # Inputs that never vary have no covariance to speak of.
        return np.asarray(np.rint(steps), np.int8)


def corrected_bias(layer: Layer, rounded: Array, mean_input: Array) -> Array:
    """The bias, with what the rounded weights lose on the mean input."""
    lost = (layer.weights - rounded).reshape(layer.groups, -1, rounded[0].size)
    return np.asarray(layer.bias + (lost @ mean_input.reshape(layer.groups, -1, 1)).reshape(-1))
