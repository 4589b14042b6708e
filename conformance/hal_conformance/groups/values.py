"""The contract on values: dtypes, precision, and those that runtimes mishandle."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from hal_conformance import layers, plain
from hal_conformance.case import CLEAN_ERRORS, Cases, Permitted, Target, Wrong, expect, raises
from hal_conformance.comparison import Tolerance
from hal_conformance.network import Network, Sample, Tensor
from hal_conformance.plain import expect_right

CASES = Cases("contract")

_EXACT = Tolerance(rtol=0, atol=0)
# For each dtype, numbers that any type holds, and then some that a narrower type would spoil.
_HARD_NUMBERS: dict[str, list[Any]] = {
    "float16": [2046, 0.5, -60000],
    "float64": [1 + 2**-40, 1e300, -(2**40)],
    "int8": [-128, 126, 0],
    "uint8": [254, 128, 0],
    "int32": [2**24 + 1, 2**31 - 2, -(2**31)],
    "int64": [2**31, 2**53 + 1, -(2**62)],
}


def _plus_one(numbers: list[Any], dtype: str) -> Sample:
    net = Network()
    x, one = net.feed(np.array(numbers, dtype)), net.feed(np.ones(len(numbers), dtype), "one")
    return net.sample(layers.binary(net, "Add", x, one))


def _dtype(dtype: str, target: Target) -> None:
    easy, hard = _plus_one([1, 2, 3], dtype), _plus_one(_HARD_NUMBERS[dtype], dtype)
    with target.load(easy.model) as session:
        expect_right(session, easy, tolerance=_EXACT)
        # A backend may narrow the type, if it says so when a value doesn't survive.
        with contextlib.suppress(*CLEAN_ERRORS):
            expect_right(session, hard, "for values that need the whole type", _EXACT)


for _name in _HARD_NUMBERS:
    CASES.case(f"dtype_{_name}", refusable=True, quick=_name == "int64")(
        functools.partial(_dtype, _name)
    )


@CASES.case(refusable=True)
def dtype_bool(target: Target) -> None:
    net = Network()
    a, b = net.feed([True, True, False, False]), net.feed([True, False, True, False], "b")
    sample = net.sample(net.node("And", [a, b], a.value & b.value))
    with target.load(sample.model) as session:
        expect_right(session, sample)


@CASES.case(refusable=True)
def dtype_string(target: Target) -> None:
    net = Network()
    words = net.feed(np.array([["naïve", ""], ["模型", "two words"]], object))
    sample = net.sample(layers.transpose(net, words, 1, 0))
    with target.load(sample.model) as session:
        expect_right(session, sample)


@CASES.case(quick=True)
def true_fp32(target: Target) -> None:
    sample = plain.sensitive()
    with target.load(sample.model) as session:
        expect_right(session, sample, "with no lower precision asked for")


@CASES.case()
def fp32_range(target: Target) -> None:
    net = Network()
    x = net.feed(np.array([[1e30, -1e30, 7e4, 1e-30]], np.float32))
    sample = net.sample(layers.unary(net, "Relu", layers.binary(net, "Mul", x, net.constant(3))))
    with target.load(sample.model) as session:
        expect_right(session, sample, tolerance=Tolerance(rtol=1e-6, atol=0))


def _nan_is_not_hidden(target: Target, sample: Sample) -> None:
    """Every output of the first item depends on the NaN, so none may look like an answer."""
    x = sample.feeds["x"].copy()
    x[0] = np.nan
    with target.load(sample.model) as session:
        expect_right(session, sample)
        with contextlib.suppress(*CLEAN_ERRORS):
            (y,) = session.run({"x": x}).values()
            plausible = y[0][np.isfinite(y[0])]
            expect(not plausible.size, f"a NaN came out as {plausible[:1].tolist()}")
        expect_right(session, sample, "after a NaN")


@CASES.case(quick=True)
def nan_through_relu(target: Target) -> None:
    net = Network()
    _nan_is_not_hidden(target, net.sample(layers.unary(net, "Relu", net.input(37))))


@CASES.case()
def nan_through_matmul_and_relu(target: Target) -> None:
    _nan_is_not_hidden(target, plain.mlp())


@CASES.case()
def nan_through_conv_and_relu(target: Target) -> None:
    net = Network()
    features = layers.conv(net, net.input(3, 6, 6), 16)
    _nan_is_not_hidden(target, net.sample(layers.unary(net, "Relu", features)))


_Layer = Callable[[Network, Tensor], Tensor]


def _difference_of_squares(net: Network, x: Tensor) -> Tensor:
    square = layers.binary(net, "Mul", x, x)
    return layers.binary(net, "Sub", square, layers.binary(net, "Mul", square, net.constant(0.5)))


# Each makes NaN of a number that is finite.
_MAKERS: dict[str, tuple[_Layer, float]] = {
    "log": (lambda net, x: net.node("Log", [x], np.log(x.value)), -1),
    "sqrt": (lambda net, x: net.node("Sqrt", [x], np.sqrt(x.value)), -1),
    "division": (lambda net, x: layers.binary(net, "Div", layers.unary(net, "Tanh", x), x), 0),
    "overflow": (_difference_of_squares, 1e30),
}
_HIDERS: dict[str, _Layer] = {
    "relu": lambda net, x: layers.unary(net, "Relu", x),
    "clip": lambda net, x: layers.clip(net, x, 0, 6),
    "max": lambda net, x: layers.binary(net, "Max", x, net.constant(0.5)),
    "softmax": layers.softmax,
    "conv_and_relu": lambda net, x: layers.unary(net, "Relu", layers.conv(net, x, 4)),
    "max_pool": lambda net, x: layers.pool(net, "MaxPool", x, 2, 2),
    "reduce_max": lambda net, x: layers.reduce(net, "ReduceMax", x, 3, keep=False),
    "arg_max": lambda net, x: net.node("ArgMax", [x], x.value.argmax(3), axis=3, keepdims=0),
}
_LEFT_OPEN_BY_ONNX = ("max_pool", "reduce_max", "arg_max")


def _arising_nan(name: str, maker: str, hider: str, target: Target) -> None:
    """The result depends on a NaN that no input holds."""
    net, (make, trigger) = Network(), _MAKERS[maker]
    x = net.feed(net.random.uniform(0.5, 2, (1, 4, 4, 18)).astype(np.float32))
    sample, bad = net.sample(_HIDERS[hider](net, make(net, x))), x.value.astype(np.float32)
    bad[0, 0, 0, 1] = trigger
    with target.load(sample.model) as session:
        expect_right(session, sample)
        try:
            (y,) = session.run({"x": bad}).values()
        except CLEAN_ERRORS:
            y = None
        expect_right(session, sample, "after a NaN")
    # To point at the NaN, as NumPy does, doesn't hide it.
    if y is None or (y.flat[0] == 1 if hider == "arg_max" else np.isnan(y).any()):
        return
    excuse = target.backend.known_differences.get(name)
    if hider in _LEFT_OPEN_BY_ONNX and excuse:
        raise Permitted(excuse)
    raise Wrong("a NaN inside the network left no trace in its result")


for _maker, _hider in (
    *(("log", hider) for hider in _HIDERS),
    *((maker, hider) for maker in list(_MAKERS)[1:] for hider in ("relu", "conv_and_relu")),
):
    _name = f"nan_from_{_maker}_into_{_hider}"
    CASES.case(_name, refusable=True, quick=_name == "nan_from_log_into_relu")(
        functools.partial(_arising_nan, f"contract.{_name}", _maker, _hider)
    )


@CASES.case()
def overflow_in_a_layer(target: Target) -> None:
    """The sum is 0, or NaN if the terms are rounded first. With a bias of 1, Relu never gives 0."""
    net = Network()
    x = net.feed(np.ones((2, 2), np.float32))
    product = layers.binary(net, "MatMul", x, net.constant([[4] * 8, [-4] * 8]))
    biased = layers.binary(net, "Add", product, net.constant([1] * 8))
    sample = net.sample(layers.unary(net, "Relu", biased))
    with target.load(sample.model) as session:
        expect_right(session, sample)
        with contextlib.suppress(*CLEAN_ERRORS):
            (y,) = session.run({"x": np.full((2, 2), 3e38, np.float32)}).values()
            expect(y.all(), "infinity minus infinity came out as 0")


@CASES.case(refusable=True)
def nan_in_comparisons(target: Target) -> None:
    """Each is false for NaN. Models count on that to choose around one, so it is no error."""
    net = Network()
    x, zero = net.feed(np.array([[-1, 0, 1, 2] * 5], np.float32)), net.constant(0)
    tests = {"Equal": np.equal, "Greater": np.greater, "GreaterOrEqual": np.greater_equal}
    tests |= {"Less": np.less, "LessOrEqual": np.less_equal}
    with np.errstate(all="ignore"):
        logarithm = net.node("Log", [x], np.log(x.value))
    results = {
        name: net.node(name, [logarithm, zero], test(logarithm.value, 0))
        for name, test in tests.items()
    }
    chosen = np.where(results["Greater"].value, logarithm.value, 0)
    safe = layers.unary(
        net, "Relu", net.node("Where", [results["Greater"], logarithm, zero], chosen)
    )
    sample = net.sample(*results.values(), safe)
    with target.load(sample.model) as session:
        expect_right(session, sample)


def _embedding(ids: list[int]) -> Sample:
    net = Network()
    return net.sample(layers.embed(net, net.feed(np.array([ids], np.int64)), words=10, width=4))


@CASES.case(refusable=True, quick=True)
def index_out_of_range(target: Target) -> None:
    sample = _embedding([0, 9, 3])
    with target.load(sample.model) as session:
        for index in (10, -11, 2**32):
            expect_right(session, sample)
            with raises(CLEAN_ERRORS, f"the index {index} into 10 rows"):
                session.run(np.array([[0, index, 3]], np.int64))
        expect_right(session, sample, "after an index out of range")


@CASES.case(refusable=True)
def computed_index_out_of_range(target: Target) -> None:
    net = Network()
    ids = net.feed(np.array([[0, 7, 3]], np.int64))
    shifted = layers.binary(net, "Add", ids, net.constant(2, np.int64))
    sample = net.sample(layers.embed(net, shifted, words=10, width=4))
    with target.load(sample.model) as session:
        for index in (8, -13, 2**23):
            expect_right(session, sample)
            with raises(CLEAN_ERRORS, f"the index {index} + 2 into 10 rows"):
                session.run(np.array([[0, index, 3]], np.int64))


@CASES.case(refusable=True)
def negative_index(target: Target) -> None:
    sample = _embedding([-1, -10, 3])
    with target.load(sample.model) as session, contextlib.suppress(*CLEAN_ERRORS):
        expect_right(session, sample)
