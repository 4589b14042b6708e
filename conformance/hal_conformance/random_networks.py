"""Seeded random compositions of operators. They find what goes wrong only between nodes."""

import math
from collections.abc import Callable

from hal_conformance import layers
from hal_conformance.builder import NumpyNet, Sample, Tensor

Step = Callable[[NumpyNet, Tensor, list[Tensor]], Tensor | None]
"""Adds nodes after a tensor, given the earlier ones too, or returns None if it doesn't apply.

No step touches the first axis or looks at its size, so that the batch can be dynamic.
"""


def _axis(net: NumpyNet, x: Tensor) -> int:
    rank = len(x.shape)
    return int(net.pick(*range(1, rank), *range(1 - rank, 0)))


def _activation(net: NumpyNet, x: Tensor, earlier: list[Tensor]) -> Tensor:
    return layers.unary(net, net.pick(*layers.UNARY), x)


def _clip(net: NumpyNet, x: Tensor, earlier: list[Tensor]) -> Tensor:
    return layers.clip(net, x, *net.pick((0, 6), (-1, 1), (-0.5, 0.25)))


def _with_a_constant(net: NumpyNet, x: Tensor, earlier: list[Tensor]) -> Tensor:
    shape = [net.pick(size, 1) for size in x.shape[net.pick(*range(1, len(x.shape) + 1)) :]]
    operator = net.pick("Add", "Sub", "Mul", "Div", "Max", "Min")
    if operator == "Div":
        return layers.binary(net, operator, x, net.positive(*shape))
    constant = net.weight(*shape)
    return layers.binary(net, operator, *net.pick((x, constant), (constant, x)))


def _skip_connection(net: NumpyNet, x: Tensor, earlier: list[Tensor]) -> Tensor:
    other = net.pick(*(tensor for tensor in earlier if tensor.shape[1:] == x.shape[1:]))
    if net.pick(True, False, False):
        return layers.concat(net, [other, x], _axis(net, x))
    return layers.binary(net, net.pick("Add", "Mul", "Max"), other, x)


def _convolution(net: NumpyNet, x: Tensor, earlier: list[Tensor]) -> Tensor | None:
    if len(x.shape) != 4:
        return None
    groups = net.pick(1, 1, x.shape[1], math.gcd(2, x.shape[1]))
    channels = groups * net.pick(1, 2) if groups > 1 else net.pick(3, 4, 8)
    stride, dilation = net.pick((1, 1), (1, 1), (2, 1), (1, 2))
    size = net.pick(1, 3, 3)
    return layers.conv(net, x, channels, size, stride=stride, groups=groups, dilation=dilation)


def _pooling(net: NumpyNet, x: Tensor, earlier: list[Tensor]) -> Tensor | None:
    if len(x.shape) != 4 or min(x.shape[2:]) < 3:
        return None
    window = net.pick((2, 2, 0), (3, 1, 1), (3, 2, 1), None)
    if window is None:
        return layers.global_average(net, x)
    return layers.pool(net, net.pick("MaxPool", "AveragePool"), x, *window)


def _normalisation(net: NumpyNet, x: Tensor, earlier: list[Tensor]) -> Tensor:
    return layers.batch_norm(net, x) if len(x.shape) == 4 else layers.layer_norm(net, x)


def _linear(net: NumpyNet, x: Tensor, earlier: list[Tensor]) -> Tensor:
    kinds = (layers.matmul, layers.dense, *[layers.gemm] * (len(x.shape) == 2))
    layer: Callable[[NumpyNet, Tensor, int], Tensor] = net.pick(*kinds)
    return layer(net, x, net.pick(3, 4, 9))


def _softmax(net: NumpyNet, x: Tensor, earlier: list[Tensor]) -> Tensor:
    return layers.softmax(net, x, _axis(net, x))


def _reduction(net: NumpyNet, x: Tensor, earlier: list[Tensor]) -> Tensor | None:
    if len(x.shape) < 3:
        return None
    return layers.reduce(net, net.pick(*layers.REDUCTIONS), x, _axis(net, x), net.pick(True, False))


def _transpose(net: NumpyNet, x: Tensor, earlier: list[Tensor]) -> Tensor | None:
    if len(x.shape) < 3:
        return None
    return layers.transpose(net, x, 0, *map(int, net.random.permutation(range(1, len(x.shape)))))


def _reshape(net: NumpyNet, x: Tensor, earlier: list[Tensor]) -> Tensor:
    if net.pick(True, False, False):
        return layers.flatten(net, x)
    rest, shape = math.prod(x.shape[1:]), []
    for _ in range(net.pick(1, 2)):
        shape.append(net.pick(*(n for n in range(1, 9) if rest % n == 0)))
        rest //= shape[-1]
    return layers.reshape(net, x, *shape, rest)


def _border(net: NumpyNet, x: Tensor, earlier: list[Tensor]) -> Tensor:
    axis = _axis(net, x)
    if x.shape[axis] > 2 and net.pick(True, False):
        return layers.crop(net, x, axis, 1, net.pick(1, 2))
    return layers.pad(net, x, axis, net.pick(0, 1), net.pick(1, 2))


# The usual layers are listed more than once, to be drawn more often.
_STEPS: list[Step] = [
    *[_activation, _convolution] * 3,
    *[_with_a_constant, _skip_connection, _pooling, _linear] * 2,
    *[_clip, _normalisation, _softmax, _reduction, _transpose, _reshape, _border],
]


def random_network(net: NumpyNet) -> Sample:
    net.opset = net.pick(17, 21)
    tensors = [net.input(*net.pick((3, 8, 6), (4, 4, 4), (2, 5, 7), (8, 6, 6), (5, 6), (12,)))]
    length = net.pick(*range(4, 10))
    while len(tensors) < length:
        if tensor := net.pick(*_STEPS)(net, tensors[-1], tensors):
            tensors.append(tensor)
    # An output from the middle must survive whatever the runtime fuses.
    middle = [net.pick(*tensors[1:-1])] if net.pick(True, False) else []
    return net.sample(tensors[-1], *middle)
