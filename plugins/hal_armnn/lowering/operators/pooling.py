"""Pools, and local response normalisation, which is a pool along the channels."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from hal.plugin import Array
from hal_armnn.lowering import arithmetic, movement
from hal_armnn.lowering.arithmetic import positive_power
from hal_armnn.lowering.node import Lowering, Node
from hal_armnn.lowering.tensor import Refused, Tensor, apply
from hal_armnn.lowering.windows import (
    Window,
    at_least_two,
    channels_first,
    channels_last,
    descriptor,
    sliding_windows,
)


def _pool_axis(maximum: bool, x: Tensor, axis: int, window: Window) -> Tensor:
    padded = movement.pad(x, axis, window.before, window.after, -math.inf if maximum else 0)
    taps = movement.gather(padded, axis, window.taps())
    taps = taps.reshape(*x.shape[:axis], window.count, window.kernel, *x.shape[axis + 1 :])
    pooled = arithmetic.reduce("Max" if maximum else "Sum", taps, [axis + 1])
    pooled = pooled.reshape(*movement.resized(x.shape, axis, window.count))
    return pooled if maximum else pooled / window.kernel


def _pool(maximum: bool, x: Tensor, windows: Sequence[Window]) -> Tensor:
    """The maximum of each window, or its mean with padding counted as zero."""
    # pyarmnn can't set the depth of a 3-D pool, and no pool of Arm NN's dilates.
    if len(windows) > 2 or any(window.dilation != 1 for window in windows):
        for axis, window in enumerate(windows, 2):
            x = _pool_axis(maximum, x, axis, window)
        return x
    height, width = both = at_least_two(windows)
    fields = descriptor(both) | {
        "PoolType": "PoolingAlgorithm_Max" if maximum else "PoolingAlgorithm_Average",
        "PaddingMethod": "PaddingMethod_IgnoreValue",
        "PoolHeight": height.kernel,
        "PoolWidth": width.kernel,
    }
    shape = (x.shape[0], height.count, width.count, x.shape[1])
    return channels_first(
        apply("Pooling2d", [channels_last(x)], shape, "float32", **fields), len(windows)
    )


def _windows(node: Node, padding_counts: bool = False) -> tuple[list[Window], Array]:
    """The windows, and the share of each that counts towards an average."""
    windows, shares = [], []
    declared = sliding_windows(node, node.input().shape[2:], node.attribute("kernel_shape"))
    for window, count in zip(declared, node.shape[2:], strict=True):
        # With ceil_mode, the last window can hang over the end of the padding.
        reach = (count - 1) * window.stride + window.span - window.before - window.size
        windows.append(dataclasses.replace(window, after=max(reach, 0)))
        taps = windows[-1].taps() - window.before
        inside = (taps >= 0) & (taps < window.size)
        if not inside.any(axis=1).all():
            raise Refused("one of its windows holds only padding")
        if padding_counts and window.dilation > 1 and reach > window.after:
            raise Refused("runtimes disagree on the size of a dilated window that overhangs")
        counted = taps < window.size + window.after if padding_counts else inside
        shares.append(counted.mean(axis=1))
    return windows, functools.reduce(np.multiply.outer, shares)


def _max_pool(node: Node) -> Tensor:
    x, (windows, _) = node.input(), _windows(node)
    return arithmetic.repaired_maximum(
        _pool(True, x, windows), x, lambda witness: _pool(False, witness, windows)
    )


def _average_pool(node: Node) -> Tensor:
    windows, shares = _windows(node, node.attribute("count_include_pad", 0))
    means = _pool(False, node.input(), windows)
    return means if (shares == 1).all() else means / shares


def _lp_pool(node: Node) -> Tensor:
    (windows, _), p = _windows(node), node.attribute("p", 2)
    means = _pool(False, positive_power(arithmetic.absolute(node.input()), p), windows)
    return positive_power(means * math.prod(window.kernel for window in windows), 1 / p)


def _local_response(node: Node) -> Tensor:
    x, size = node.input(), node.attribute("size")
    window = Window(x.shape[1], size, before=(size - 1) // 2, after=size // 2)
    energy = _pool_axis(False, x * x, 1, window) * node.attribute("alpha") + node.attribute("bias")
    return x / positive_power(energy, node.attribute("beta"))


LOWERINGS: dict[str, Lowering] = {
    "AveragePool": _average_pool,
    "LRN": _local_response,
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
}
