"""Whole graphs against NumPy: small networks of the usual designs, and random ones."""

import functools
from collections.abc import Callable, Iterator

import onnx

import hal
from hal.config.backend import Backend
from hal_conformance import layers, plain, recorder
from hal_conformance.builder import NumpyNet, Sample, Tensor
from hal_conformance.case import Case, Target, Wrong, is_refusal
from hal_conformance.comparison import Tolerance
from hal_conformance.groups.formats import in_formats_of
from hal_conformance.layers import binary, conv, dense, unary
from hal_conformance.random_networks import random_network

RANDOM_GRAPHS = 120
_TOLERANCE = Tolerance(rtol=0, atol=1e-5, rounding=3e-4)


def perceptron(net: NumpyNet) -> Sample:
    x = net.input(20)
    for width in (32, 16):
        x = unary(net, "Relu", dense(net, x, width))
    return net.sample(dense(net, x, 5))


def lenet(net: NumpyNet) -> Sample:
    x = net.input(1, 12, 16)
    x = layers.pool(net, "MaxPool", unary(net, "Tanh", conv(net, x, 4, size=5)), 2, 2)
    x = layers.pool(net, "AveragePool", unary(net, "Relu", conv(net, x, 6)), 2, 2)
    return net.sample(layers.softmax(net, layers.gemm(net, layers.flatten(net, x), 10)))


def _classified(net: NumpyNet, x: Tensor) -> Sample:
    return net.sample(layers.gemm(net, layers.flatten(net, layers.global_average(net, x)), 10))


def resnet(net: NumpyNet) -> Sample:
    x = layers.batch_norm(net, conv(net, net.input(3, 18, 20), 8, size=7, stride=2))
    x = layers.pool(net, "MaxPool", unary(net, "Relu", x), 3, 2, pad=1)
    for channels, stride in ((8, 1), (16, 2)):
        shortcut = x if stride == 1 else conv(net, x, channels, size=1, stride=stride)
        x = unary(net, "Relu", conv(net, x, channels, stride=stride))
        x = layers.batch_norm(net, conv(net, x, channels))
        x = unary(net, "Relu", binary(net, "Add", x, shortcut))
    return _classified(net, x)


def mobilenet(net: NumpyNet) -> Sample:
    x = unary(net, "HardSwish", conv(net, net.input(3, 16, 16), 8, stride=2))
    wide = layers.clip(net, conv(net, x, 24, size=1), 0, 6)
    wide = unary(net, "HardSwish", conv(net, wide, 24, size=5, groups=24))
    gate = unary(net, "Relu", conv(net, layers.global_average(net, wide), 6, size=1))
    wide = binary(net, "Mul", wide, unary(net, "HardSigmoid", conv(net, gate, 24, size=1)))
    return _classified(net, binary(net, "Add", x, conv(net, wide, 8, size=1)))


def unet(net: NumpyNet) -> Sample:
    fine = unary(net, "LeakyRelu", conv(net, net.input(2, 8, 12), 4))
    coarse = conv(net, layers.pool(net, "MaxPool", fine, 2, 2), 8, dilation=2)
    joined = layers.concat(net, [layers.upsample(net, coarse), fine], 1)
    return net.sample(unary(net, "Sigmoid", conv(net, joined, 1)), coarse)


def transformer(net: NumpyNet) -> Sample:
    length, heads, size = 6, 2, 8
    width = heads * size
    x = layers.embed(net, net.indices(length, below=50), 50, width)
    x = layers.layer_norm(net, binary(net, "Add", x, net.weight(length, width)))
    query, key, value = (
        layers.transpose(net, layers.reshape(net, dense(net, x, width), length, heads, size), *axes)
        for axes in ((0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3))
    )
    scores = binary(net, "Div", binary(net, "MatMul", query, key), net.constant(size**0.5))
    mixed = binary(net, "MatMul", layers.softmax(net, scores), value)
    mixed = layers.reshape(net, layers.transpose(net, mixed, 0, 2, 1, 3), length, width)
    x = layers.layer_norm(net, binary(net, "Add", x, dense(net, mixed, width)))
    # GELU, spelt out as exporters do.
    wide = dense(net, x, 2 * width)
    curve = unary(net, "Erf", binary(net, "Div", wide, net.constant(2**0.5)))
    wide = binary(net, "Mul", wide, binary(net, "Add", curve, net.constant(1)))
    x = binary(net, "Add", x, dense(net, binary(net, "Mul", wide, net.constant(0.5)), width))
    return net.sample(x, layers.reduce(net, "ReduceMean", x, 1, keep=False))


NETWORKS: list[Callable[[NumpyNet], Sample]] = [
    perceptron,
    lenet,
    resnet,
    mobilenet,
    unet,
    transformer,
]


def _check(build: Callable[[NumpyNet], Sample], seed: int, dynamic: bool, target: Target) -> None:
    batches = (1, 3) if dynamic else (1 + seed % 2,) * 2
    samples = [
        build(NumpyNet(seed, batch=batch, draw=draw, dynamic=dynamic))
        for draw, batch in enumerate(batches)
    ]
    model = samples[0].model
    recorder.expect(model, samples[0].feeds, samples[0].expected, _TOLERANCE)
    try:
        for verify in (False, True) if target.verify else (False,):
            with target.load(model, verify=verify, threads=1 + seed // 2 % 2) as session:
                for sample in samples:
                    plain.expect_right(session, sample, tolerance=_TOLERANCE)
    except Wrong as complaint:
        raise Wrong(f"{complaint}\n{_shown(model)}") from None
    except hal.Error as error:
        used = {node.op_type for node in model.graph.node}
        promised = target.format == "onnx" and used <= target.backend.operators | plain.OPERATORS
        if is_refusal(error) and promised:
            promise = "it refuses a graph of operators that it declares or must support"
            raise Wrong(f"{promise}: {error}\n{_shown(model)}") from None
        raise


def _shown(model: onnx.ModelProto) -> str:
    graph = model.graph
    bare = onnx.helper.make_graph(graph.node, graph.name, graph.input, graph.output)
    return onnx.printer.to_text(bare)


def cases(backend: Backend) -> Iterator[Case]:
    return in_formats_of(backend, _cases())


def _cases() -> Iterator[Case]:
    for build in NETWORKS:
        for dynamic in (False, True):
            name = f"graphs.{build.__name__}{'.dynamic' * dynamic}"
            check = functools.partial(_check, build, 2 * dynamic, dynamic)
            yield Case(name, "graphs", check, quick=build.__name__ == "resnet" and not dynamic)
    for seed in range(RANDOM_GRAPHS):
        check = functools.partial(_check, random_network, seed, seed % 5 == 4)
        yield Case(f"graphs.random.{seed:03}", "graphs", check, quick=seed < 3)
