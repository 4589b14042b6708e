"""The contract on values: dtypes, precision, and those that runtimes mishandle."""

import contextlib
import functools
from typing import Any

import numpy as np

from hal_conformance import layers, plain
from hal_conformance.case import CLEAN_ERRORS, Cases, Target, expect, raises
from hal_conformance.comparison import Tolerance
from hal_conformance.network import Network, Sample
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
def negative_index(target: Target) -> None:
    sample = _embedding([-1, -10, 3])
    with target.load(sample.model) as session, contextlib.suppress(*CLEAN_ERRORS):
        expect_right(session, sample)
