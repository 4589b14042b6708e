"""Operators in their ordinary forms, each with its own NumPy arithmetic.

None of this comes from a runtime or from onnx, so it is a reference for all of them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hal.tensors import Array
from hal_conformance.builder import NumpyNet, Tensor

UNARY: dict[str, Callable[[Array], Array]] = {
    "Abs": np.abs,
    "Elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "Erf": np.vectorize(math.erf),
    "HardSigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Identity": np.copy,
    "LeakyRelu": lambda x: np.where(x > 0, x, 0.01 * x),
    "Neg": np.negative,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Tanh": np.tanh,
}
BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "Add": np.add,
    "Div": np.divide,
    "MatMul": np.matmul,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Sub": np.subtract,
}
REDUCTIONS: dict[str, Callable[..., Array]] = {
    "ReduceMax": np.max,
    "ReduceMean": np.mean,
    "ReduceSum": np.sum,
}


def unary(net: NumpyNet, operator: str, x: Tensor) -> Tensor:
    return net.node(operator, [x], UNARY[operator](x.value))


def binary(net: NumpyNet, operator: str, a: Tensor, b: Tensor) -> Tensor:
    return net.node(operator, [a, b], BINARY[operator](a.value, b.value))


def clip(net: NumpyNet, x: Tensor, low: float, high: float) -> Tensor:
    return net.node("Clip", [x, net.constant(low), net.constant(high)], x.value.clip(low, high))


def matmul(net: NumpyNet, x: Tensor, width: int) -> Tensor:
    return binary(net, "MatMul", x, net.weight(x.shape[-1], width, scale=x.shape[-1] ** -0.5))


def dense(net: NumpyNet, x: Tensor, width: int) -> Tensor:
    return binary(net, "Add", matmul(net, x, width), net.weight(width))


def gemm(net: NumpyNet, x: Tensor, width: int) -> Tensor:
    w, b = net.weight(width, x.shape[1], scale=x.shape[1] ** -0.5), net.weight(width)
    return net.node("Gemm", [x, w, b], x.value @ w.value.T + b.value, transB=1)


def _windows(x: Array, size: int, stride: int, pad: int, fill: float, dilation: int = 1) -> Array:
    """Indexed by batch, channel, row, column, and the row and column within the window."""
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=fill)
    span = (size - 1) * dilation + 1
    windows = sliding_window_view(padded, (span, span), axis=(2, 3))
    return np.asarray(windows[:, :, ::stride, ::stride, ::dilation, ::dilation])


def conv(
    net: NumpyNet,
    x: Tensor,
    channels: int,
    size: int = 3,
    *,
    stride: int = 1,
    groups: int = 1,
    dilation: int = 1,
) -> Tensor:
    depth, pad = x.shape[1] // groups, size // 2 * dilation
    w = net.weight(channels, depth, size, size, scale=(depth * size * size) ** -0.5)
    b = net.weight(channels, scale=0.1)
    windows = _windows(x.value, size, stride, pad, 0, dilation)
    pairs = zip(np.split(windows, groups, 1), np.split(w.value, groups), strict=True)
    parts = [np.einsum("nchwij,ocij->nohw", *pair, optimize=True) for pair in pairs]
    return net.node(
        "Conv",
        [x, w, b],
        np.concatenate(parts, 1) + b.value[:, None, None],
        kernel_shape=[size] * 2,
        strides=[stride] * 2,
        dilations=[dilation] * 2,
        pads=[pad] * 4,
        group=groups,
    )


def pool(net: NumpyNet, operator: str, x: Tensor, size: int, stride: int, pad: int = 0) -> Tensor:
    combine: Any = {"MaxPool": np.nanmax, "AveragePool": np.nanmean}[operator]
    value = combine(_windows(x.value, size, stride, pad, np.nan), axis=(4, 5))
    shape = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
    return net.node(operator, [x], value, **shape)


def global_average(net: NumpyNet, x: Tensor) -> Tensor:
    return net.node("GlobalAveragePool", [x], x.value.mean((2, 3), keepdims=True))


def batch_norm(net: NumpyNet, x: Tensor) -> Tensor:
    n = x.shape[1]
    parameters = [net.positive(n), net.weight(n), net.weight(n), net.positive(n)]
    scale, bias, mean, variance = (p.value[:, None, None] for p in parameters)
    value = (x.value - mean) / np.sqrt(variance + 1e-5) * scale + bias
    return net.node("BatchNormalization", [x, *parameters], value)


def layer_norm(net: NumpyNet, x: Tensor) -> Tensor:
    scale, bias = net.positive(x.shape[-1]), net.weight(x.shape[-1])
    centred = x.value - x.value.mean(-1, keepdims=True)
    value = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-2) * scale.value + bias.value
    return net.node("LayerNormalization", [x, scale, bias], value, epsilon=1e-2)


def softmax(net: NumpyNet, x: Tensor, axis: int = -1) -> Tensor:
    powers = np.exp(x.value - x.value.max(axis, keepdims=True))
    return net.node("Softmax", [x], powers / powers.sum(axis, keepdims=True), axis=axis)


def reduce(net: NumpyNet, operator: str, x: Tensor, axis: int, keep: bool) -> Tensor:
    value = REDUCTIONS[operator](x.value, axis, keepdims=keep)
    if net.opset < 18 and operator != "ReduceSum":
        return net.node(operator, [x], value, axes=[axis], keepdims=int(keep))
    return net.node(operator, [x, net.constant([axis], np.int64)], value, keepdims=int(keep))


def transpose(net: NumpyNet, x: Tensor, *order: int) -> Tensor:
    return net.node("Transpose", [x], x.value.transpose(order), perm=order)


def reshape(net: NumpyNet, x: Tensor, *shape: int) -> Tensor:
    """`shape` leaves out the batch."""
    target = net.constant([-1, *shape], np.int64)
    return net.node("Reshape", [x, target], x.value.reshape(-1, *shape))


def flatten(net: NumpyNet, x: Tensor) -> Tensor:
    return net.node("Flatten", [x], x.value.reshape(len(x.value), -1))


def concat(net: NumpyNet, parts: Sequence[Tensor], axis: int) -> Tensor:
    return net.node("Concat", parts, np.concatenate([p.value for p in parts], axis), axis=axis)


def crop(net: NumpyNet, x: Tensor, axis: int, start: int, step: int) -> Tensor:
    end = x.shape[axis]
    bounds = [net.constant([number], np.int64) for number in (start, end, axis, step)]
    return net.node("Slice", [x, *bounds], x.value.take(range(start, end, step), axis))


def pad(net: NumpyNet, x: Tensor, axis: int, before: int, after: int) -> Tensor:
    widths = np.zeros((x.value.ndim, 2), np.int64)
    widths[axis] = before, after
    return net.node("Pad", [x, net.constant(widths.T.ravel(), np.int64)], np.pad(x.value, widths))


def upsample(net: NumpyNet, x: Tensor) -> Tensor:
    return net.node(
        "Resize",
        [x, None, net.constant([1, 1, 2, 2])],
        x.value.repeat(2, 2).repeat(2, 3),
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )


def embed(net: NumpyNet, ids: Tensor, words: int, width: int) -> Tensor:
    table = net.weight(words, width)
    return net.node("Gather", [table, ids], table.value[ids.value])
