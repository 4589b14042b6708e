"""The windows that convolutions and pools slide over their spatial axes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hal.plugin import Array
from hal_armnn.lowering.node import Node
from hal_armnn.lowering.tensor import Refused, Tensor
from hal_armnn.plan import Record

# Arm NN's names for the last three spatial axes, and for their two ends.
_NAMES = (("Z", "Front", "Back"), ("Y", "Top", "Bottom"), ("X", "Left", "Right"))


@dataclass(frozen=True)
class Window:
    """Along one axis, of length `size`."""

    size: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        return (self.before + self.size + self.after - self.span) // self.stride + 1

    def taps(self) -> Array:
        """[count, kernel] places in the padded axis."""
        return np.arange(self.count)[:, None] * self.stride + np.arange(self.kernel) * self.dilation


def sliding_windows(node: Node, sizes: Sequence[int], kernel: Sequence[int]) -> list[Window]:
    if node.attribute("auto_pad") != "NOTSET" or node.attribute("output_shape"):
        raise Refused("its padding couldn't be worked out")
    rank = len(sizes)
    strides, dilations = (node.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = node.attribute("pads") or [0] * 2 * rank
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("a kernel, stride, dilation or pad is too small")
    columns = zip(sizes, kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [Window(*column) for column in columns]


def channels_last(x: Tensor) -> Tensor:
    """NHWC or NDHWC. One spatial axis becomes a picture of height one."""
    x = x.move_axis(1, -1)
    return x.reshape(x.shape[0], 1, *x.shape[1:]) if x.rank == 3 else x


def channels_first(x: Tensor, spatial_rank: int) -> Tensor:
    return (x.reshape(x.shape[0], *x.shape[2:]) if spatial_rank == 1 else x).move_axis(-1, 1)


def at_least_two(windows: Sequence[Window]) -> list[Window]:
    return [Window(), *windows] if len(windows) == 1 else list(windows)


def descriptor(windows: Sequence[Window]) -> Record:
    fields: Record = {"DataLayout": "DataLayout_NDHWC" if len(windows) == 3 else "DataLayout_NHWC"}
    for window, (axis, start, end) in zip(windows, _NAMES[-len(windows) :], strict=True):
        fields |= {f"Stride{axis}": window.stride}
        fields |= {f"Pad{start}": window.before, f"Pad{end}": window.after}
        if window.dilation != 1:
            fields[f"Dilation{axis}"] = window.dilation
    return fields
