"""Matrix products and convolutions."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from hal_armnn.lowering import movement
from hal_armnn.lowering.arithmetic import absolute
from hal_armnn.lowering.node import Lowering, Node
from hal_armnn.lowering.tensor import Refused, Tensor
from hal_armnn.lowering.windows import (
    Window,
    at_least_two,
    channels_first,
    channels_last,
    descriptor,
    sliding_windows,
)


def _exactly(
    node: Node, product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor
) -> Tensor:
    if not node.integer:
        return product(a, b)
    return node.exact(product(a, b), largest=product(absolute(a), absolute(b)))


def _matrices(node: Node, a: Tensor, b: Tensor) -> Tensor:
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    if depth != b.shape[-2]:
        raise ValueError(f"{list(a.shape)} can't be multiplied by {list(b.shape)}")
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if b.values is not None and b.size == depth * columns:
        inputs = [a.reshape(-1, depth), b.reshape(depth, columns).transpose((1, 0))]
        shape = (a.size // depth, columns)
        result = node.product("FullyConnected", inputs, shape, TransposeWeightMatrix=True)
    else:
        stacks = [movement.broadcast(x, batch + x.shape[-2:]) for x in (a, b)]
        inputs = [x.reshape(-1, *x.shape[-2:]) for x in stacks]
        stacked = (math.prod(batch), rows, columns)
        result = node.product("BatchMatMul", inputs, stacked, TransposeX=False)
    return result.reshape(*batch, rows, columns)


def _matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    left, right = a.with_rank(max(a.rank, 2)), b.reshape(-1, 1) if b.rank == 1 else b
    result = _exactly(node, lambda x, y: _matrices(node, x, y), left, right)
    return result.reshape(*result.shape[:-2], *a.shape[-2:-1], *b.shape[1:][-1:])


def _convolve(
    node: Node, x: Tensor, weights: Tensor, bias: Tensor | None, windows: Sequence[Window]
) -> Tensor:
    """With ONNX's layouts. The number of groups follows from the shapes."""
    groups, rest = divmod(x.shape[1], weights.shape[1])
    if rest or groups != node.attribute("group", 1) or weights.shape[0] % groups:
        raise ValueError("its channels don't divide into its groups")
    if len(windows) > 3:
        raise Refused("Arm NN convolves along at most three axes")
    depthwise = groups > 1 and weights.shape[1] == 1 and len(windows) < 3
    if node.integer and len(windows) < 3 and not depthwise:
        # CpuAcc may do a 2-D one by Winograd's method, which isn't exact.
        x, weights = (y.reshape(*y.shape, 1) for y in (x, weights))
        result = _convolve(node, x, weights, bias, [*windows, Window()])
        return result.reshape(*result.shape[:-1])
    parts, results = 1 if depthwise else groups, []
    images, kernels = movement.split(x, 1, parts), movement.split(weights, 0, parts)
    biases = movement.split(bias, 0, parts) if bias else []
    for part, (image, kernel) in enumerate(zip(images, kernels, strict=True)):
        image, kernel, kind = channels_last(image), channels_last(kernel), "Convolution2d"
        shape = (x.shape[0], *(window.count for window in at_least_two(windows)), kernel.shape[0])
        if depthwise:
            kernel, kind = kernel.transpose((3, 1, 2, 0)), "DepthwiseConvolution2d"
        elif len(windows) == 3:
            kernel, kind = kernel.move_axis(0, -1), "Convolution3d"
        inputs = [image, kernel, *biases[part : part + 1]]
        fields = descriptor(at_least_two(windows)) | {"BiasEnabled": bias is not None}
        results.append(channels_first(node.product(kind, inputs, shape, **fields), len(windows)))
    return movement.concatenate(results, 1)


def _convolution(node: Node, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    windows = sliding_windows(node, x.shape[2:], weights.shape[2:])
    if min(window.count for window in windows) < 1:
        raise ValueError("its kernel is larger than its input")
    return _exactly(node, lambda a, b: _convolve(node, a, b, bias, windows), x, weights)


def _spread_natively(node: Node, x: Tensor, weights: Tensor, windows: list[Window]) -> Tensor:
    both = [dataclasses.replace(window, before=0, after=0) for window in at_least_two(windows)]
    sizes = [(window.size - 1) * window.stride + window.span for window in both]
    inputs = [channels_last(x), channels_last(weights.move_axis(0, 1))]
    shape = (x.shape[0], *sizes, weights.shape[1])
    result = node.product("TransposeConvolution2d", inputs, shape, **descriptor(both))
    return channels_first(result, len(windows))


def _spread_by_convolving(node: Node, x: Tensor, weights: Tensor, windows: list[Window]) -> Tensor:
    """Put zeros between the elements, and convolve with the mirrored kernel."""
    full = []
    for axis, window in enumerate(windows, 2):
        places = np.full((window.size - 1) * window.stride + 1, window.size)
        places[:: window.stride] = range(window.size)
        x = movement.gather(movement.pad(x, axis, 0, 1), axis, places)
        weights = movement.flip(weights, axis)
        border = window.span - 1
        full.append(Window(places.size, window.kernel, 1, window.dilation, border, border))
    groups, kernel = node.attribute("group", 1), weights.shape[2:]
    weights = weights.reshape(groups, -1, *weights.shape[1:]).move_axis(1, 2)
    return _convolve(node, x, weights.reshape(-1, x.shape[1] // groups, *kernel), None, full)


def _transposed_convolution(node: Node) -> Tensor:
    x, weights = node.input(0), node.input(1)
    windows = sliding_windows(node, x.shape[2:], weights.shape[2:])
    plain = node.attribute("group", 1) == 1 and all(window.dilation == 1 for window in windows)
    native = plain and len(windows) < 3 and weights.values is not None
    result = (_spread_natively if native else _spread_by_convolving)(node, x, weights, windows)
    for axis, window in enumerate(windows, 2):
        excess = result.shape[axis] - node.shape[axis]
        result = movement.pad(result, axis, -window.before, window.before - excess)
    return result + node.input(2).reshape(-1, *[1] * len(windows)) if node.given(2) else result


def _centred(node: Node, index: int, axis: int) -> Tensor:
    """An integer input less its zero point, which may differ along one axis."""
    x, zero = node.input(index), node.input(index + 2, default=0)
    if zero.rank == 1 and zero.size > 1:
        zero = zero.reshape(*movement.resized((1,) * x.rank, axis, zero.size))
    return x - (zero.reshape() if zero.size == 1 else zero)


LOWERINGS: dict[str, Lowering] = {
    "Conv": lambda node: _convolution(
        node, node.input(0), node.input(1), node.input(2) if node.given(2) else None
    ),
    "ConvInteger": lambda node: _convolution(
        node, _centred(node, 0, 1), _centred(node, 1, 0), None
    ),
    "ConvTranspose": _transposed_convolution,
    "MatMul": lambda node: _matmul(node, *node.inputs()),
    "MatMulInteger": lambda node: _matmul(node, _centred(node, 0, -2), _centred(node, 1, -1)),
}
