"""What a model's activations look like on the samples. Memory doesn't grow with their number."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from hal.plugin import Array, Derivation
from hal_onnxruntime.tuning.float_model import runner
from hal_onnxruntime.tuning.layers import Layer

BLOCK = 144
"""A layer's inputs are related to each other in blocks of this many: 16 channels of 3 by 3."""
_VALUES_KEPT = 1 << 17
_ROWS_PER_SAMPLE = 128


@dataclass
class TensorStats:
    """The values of one tensor."""

    lows: list[float] = field(default_factory=list)
    highs: list[float] = field(default_factory=list)
    drawn: list[Array] = field(default_factory=list)

    def add(self, array: Array, share: int, generator: np.random.Generator) -> None:
        low, high = float(array.min(initial=0)), float(array.max(initial=0))
        if not math.isfinite(high - low):
            raise ValueError("a sample gives NaNs or infinities inside the model")
        self.lows.append(low)
        self.highs.append(high)
        flat = array.reshape(-1)
        self.drawn.append(
            flat[generator.integers(0, flat.size, share)] if flat.size > share else flat
        )


def _least_error(stats: TensorStats) -> tuple[float, float]:
    """Clipping the rare extremes buys finer steps for everything else."""
    low, high, values = min(stats.lows), max(stats.highs), np.concatenate(stats.drawn)
    counts, edges = np.histogram(values[values != 0], 1024, (low, high if high > low else low + 1))
    centres, shares = (edges[1:] + edges[:-1]) / 2, np.linspace(0.3, 1, 15)[:, None]
    clipping = (centres - np.clip(centres, low * shares, high * shares)) ** 2
    rounding = ((high - low) * shares / 255) ** 2 / 12
    share = float(shares[np.argmin((clipping + rounding) @ counts), 0])
    # A draw can miss the extremes that every sample has, and that may carry the signal.
    return min(low * share, max(stats.lows)), max(high * share, min(stats.highs))


RANGES: dict[str, Callable[[TensorStats], tuple[float, float]]] = {
    "extremes": lambda stats: (min(stats.lows), max(stats.highs)),
    "average": lambda stats: (float(np.mean(stats.lows)), float(np.mean(stats.highs))),
    "least_error": _least_error,
}


def in_blocks(rows: Array) -> Array:
    """From [row, input] to [block, input within it, row], padded with zeros."""
    size = min(BLOCK, rows.shape[1])
    padded = np.pad(rows.T, ((0, -rows.shape[1] % size), (0, 0)))
    return np.ascontiguousarray(padded).reshape(-1, size, len(rows))


def _patches(layer: Layer, array: Array, generator: np.random.Generator) -> Array:
    """Some of the windows that a convolution sees, each as one row."""
    kernel = layer.weights.shape[2:]
    dilations = layer.node.attributes.get_ints("dilations", [1] * len(kernel))
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    padded = np.pad(array, [(0, 0), (0, 0), *((span // 2,) * 2 for span in spans)])
    windows: Any = sliding_window_view(padded, spans, axis=tuple(range(2, array.ndim)))  # type: ignore[call-overload, unused-ignore]
    places = (len(array), *windows.shape[2 : array.ndim])
    count = min(_ROWS_PER_SAMPLE, math.prod(places))
    image, *at = np.unravel_index(generator.choice(math.prod(places), count, False), places)
    chosen: Array = windows[(image, slice(None), *at)][
        (..., *(slice(None, None, d) for d in dilations))
    ]
    return chosen.reshape(count, -1)


@dataclass
class ActivationStats:
    """What one layer multiplies its weights by."""

    peaks: Any = 0
    """The largest magnitude in each input channel of a matrix product."""
    sums: Any = 0
    products: Any = 0
    rows: int = 0
    size: float = 0

    def add(self, layer: Layer, array: Array, generator: np.random.Generator) -> None:
        if not array.size:
            return
        self.size = max(self.size, array.size)
        if layer.is_convolution:
            rows = _patches(layer, array, generator)
        else:
            rows = array.reshape(-1, array.shape[-1])
            self.peaks = np.maximum(self.peaks, np.maximum(rows.max(axis=0), -rows.min(axis=0)))
            rows = rows[generator.permutation(len(rows))[:_ROWS_PER_SAMPLE]]
        self.rows += len(rows)
        self.sums += rows.sum(axis=0, dtype=np.float64)
        if layer.groups == 1:
            blocks = in_blocks(rows)
            self.products += blocks @ blocks.transpose(0, 2, 1)

    @property
    def mean(self) -> Array:
        return np.asarray(self.sums / self.rows, np.float32)

    @property
    def covariance(self) -> Array:
        """Within each block."""
        mean = in_blocks(self.mean[None])
        return np.asarray(self.products / self.rows - mean @ mean.transpose(0, 2, 1))


def activation_stats(
    job: Derivation, model: ir.Model, layers: Sequence[Layer]
) -> dict[str, ActivationStats]:
    """By layer name. Matrix products that read one tensor share one."""
    readers = {layer.node if layer.is_convolution else layer.source: layer for layer in layers}
    found = {key: ActivationStats() for key in readers}
    sources = list(dict.fromkeys(layer.source for layer in layers))
    run, generator = runner(job, model, sources), np.random.default_rng(0)
    for feeds in job.samples:
        arrays = dict(zip(sources, run(feeds), strict=True))
        for key, layer in readers.items():
            found[key].add(layer, arrays[layer.source], generator)
    return {
        layer.name: found[layer.node if layer.is_convolution else layer.source] for layer in layers
    }


def tensor_stats(job: Derivation, model: ir.Model, values: Sequence[ir.Value]) -> list[TensorStats]:
    found = [TensorStats() for _ in values]
    run, generator = runner(job, model, values), np.random.default_rng(0)
    for feeds in job.samples:
        for stats, array in zip(found, run(feeds), strict=True):
            stats.add(array, _VALUES_KEPT // len(job.samples), generator)
    return found
