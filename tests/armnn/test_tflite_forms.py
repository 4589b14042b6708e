"""Forms of TensorFlow Lite operators that Arm NN's parser would abort on, refuse or misread."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import hal
from graphs import random
from hal.runtime.remote import reuse_workers
from tflite_graphs import Net

X, IMAGE, ONES = (2, 3, 4), (1, 4, 6, 4), {"strideW": 1, "strideH": 1}


@pytest.fixture(scope="module", autouse=True)
def _one_worker():
    with reuse_workers():
        yield


def case(kind, *inputs, **fields):
    """A tuple is the shape of an input, a list is constant int32, and a set is one fed integer."""
    return pytest.param(kind, inputs, fields, id=kind)


def cut(begin, end, steps, **masks):
    return case("STRIDED_SLICE", X, begin, end, steps, options="StridedSlice", **masks)


def built(kind, inputs, fields, dtype=np.float32):
    net = Net()

    def operand(x, seed):
        if isinstance(x, tuple):
            return net.feed(np.asarray(np.random.default_rng(seed).normal(0, 9, x)).astype(dtype))
        if isinstance(x, set):
            return net.feed(np.int32([*x]))
        return np.int32(x) if isinstance(x, list) else x

    net.add(kind, *map(operand, inputs, range(9)), **{"dtype": dtype, **fields})
    for tensor in net.graph.tensors:
        if tensor.type == schema.TensorType.INT8:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale, tensor.quantization.zeroPoint = [0.5], [3]
    return net


def check(net):
    expected = net.settle()
    with hal.load(net.content(), "armnn", hal.Context(verify=False)) as session:
        for got, wanted in zip(session.run(net.feeds).values(), expected, strict=True):
            np.testing.assert_allclose(got, wanted, 1e-4, 1e-4, strict=True)


MOVES = [
    *(case("PACK", X, X, options="Pack", valuesCount=2, axis=axis) for axis in (-1, -2, -4)),
    case("PACK", (), (), options="Pack", valuesCount=2, axis=-1),
    case("UNPACK", X, options="Unpack", num=4, count=4, axis=-1),
    case("UNPACK", (3,), options="Unpack", num=3, count=3),
    case("CONCATENATION", X, X),
    case("GATHER", X, np.array(1, np.int32), options="Gather", axis=-2),
    case("GATHER", X, np.int64([1, 0])),
    case("GATHER_ND", X, [1, 2, 3]),
    case("SQUEEZE", (1, 1)),
    case("EXPAND_DIMS", (), [-1]),
    case("RESHAPE", (1,), []),
    case("TRANSPOSE", X, [-1, 0, 1]),
    case("TILE", X, np.int64([1, 2, 2])),
    case("MIRROR_PAD", X, np.int64([[0, 0], [1, 2], [2, 0]]), options="MirrorPad"),
    cut([1], [2], [1]),
    cut([0, 1], [0, 3], [1, 1], ellipsisMask=1),
    cut([0, 0, 0], [0, 2, 2], [1, 1, 1], newAxisMask=1),
    cut([0, -1, 0], [2, 3, 4], [1, 1, 1], shrinkAxisMask=2),
    cut([0, 1, 1], [2, 1, 2], [1, 1, 1], offset=True),
    cut([1, 2, 3], [-9, 0, -9], [-1, -1, -2]),
]


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize(("kind", "inputs", "fields"), MOVES)
def test_moves_agree_with_litert(kind, inputs, fields, dtype):
    check(built(kind, inputs, fields, dtype))


@pytest.mark.parametrize(
    ("kind", "inputs", "fields"),
    [
        case("SUM", X, [-1]),
        case("MEAN", X, [], options="Reducer"),
        case("LEAKY_RELU", X),
        case("GREATER", X, (4,), dtype=bool),
        case("BATCH_MATMUL", X, random(4, 5)),
        case("FULLY_CONNECTED", (4,), random(3, 4), random(3)),
        case("FULLY_CONNECTED", (2, 4), random(3, 8), random(3)),
        case("RESIZE_BILINEAR", IMAGE, [3, 9]),
    ],
)
def test_arithmetic_agrees_with_litert(kind, inputs, fields):
    check(built(kind, inputs, fields))


def test_an_input_may_be_unused_or_an_output():
    net = built("ABS", [X], {})
    net.feed(random(3))
    net.graph.outputs = [*net.graph.outputs, net.feed(random(2))]
    check(net)


@pytest.mark.parametrize(
    ("kind", "inputs", "fields"),
    [
        case("SUM", X, {1}, options="Reducer"),
        case("TILE", (3,), {2}),
        case("RESHAPE", X, {24}),
        case("FLOOR", X),
        case("GELU", X),
        case("ABS", (1, 1, 2, 3, 2, 2)),
        case("ABS", (0, 3)),
        case("PAD", (1, 2, 2, 2, 2), [[1, 0]] * 5),
        case("L2_NORMALIZATION", (1, 2, 3, 2, 2)),
        case("CONV_2D", IMAGE, random(4, 3, 3, 2), random(4), options="Conv2D", **ONES),
        case(
            "TRANSPOSE_CONV",
            *([1, 10, 14, 3], random(3, 3, 3, 4), IMAGE),
            **{"options": "TransposeConv", "strideW": 2, "strideH": 2, "padding": 1},
        ),
    ],
)
def test_a_valid_model_that_it_cannot_run_is_unsupported(kind, inputs, fields):
    net = built(kind, inputs, fields)
    net.settle()
    with pytest.raises(hal.UnsupportedError):
        hal.load(net.content(), "armnn")
