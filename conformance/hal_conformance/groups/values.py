"""The contract on values: dtypes, precision, integers that overflow and indices out of range."""

import contextlib
from typing import Any

import numpy as np

import hal
from hal_conformance import layers, plain
from hal_conformance.builder import NumpyNet, Sample, from_text
from hal_conformance.case import Target, contract, contract_for_each, raises
from hal_conformance.comparison import Tolerance
from hal_conformance.plain import expect_model_right, expect_right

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
    net = NumpyNet()
    x, one = net.feed(np.array(numbers, dtype)), net.feed(np.ones(len(numbers), dtype), "one")
    return net.sample(layers.binary(net, "Add", x, one))


@contract_for_each("dtype_{}", _HARD_NUMBERS, quick="int64")
def whole_type(dtype: str, target: Target) -> None:
    easy, hard = _plus_one([1, 2, 3], dtype), _plus_one(_HARD_NUMBERS[dtype], dtype)
    with target.load(easy.model) as session:
        expect_right(session, easy, tolerance=_EXACT)
        # A backend may narrow the type, if it says so when a value doesn't survive.
        with contextlib.suppress(hal.InputError):
            expect_right(session, hard, "for values that need the whole type", _EXACT)


@contract(refusable=True)
def dtype_bool(target: Target) -> None:
    net = NumpyNet()
    a, b = net.feed([True, True, False, False]), net.feed([True, False, True, False], "b")
    expect_model_right(target, net.sample(net.node("And", [a, b], a.value & b.value)))


@contract(refusable=True)
def dtype_string(target: Target) -> None:
    net = NumpyNet()
    words = net.feed(np.array([["naïve", ""], ["模型", "two words"]], object))
    expect_model_right(target, net.sample(layers.transpose(net, words, 1, 0)))


@contract(quick=True)
def true_fp32(target: Target) -> None:
    sample = plain.sensitive()
    with target.load(sample.model) as session:
        expect_right(session, sample, "with no lower precision asked for")


@contract()
def fp32_range(target: Target) -> None:
    net = NumpyNet()
    x = net.feed(np.array([[1e30, -1e30, 7e4, 1e-30]], np.float32))
    sample = net.sample(layers.unary(net, "Relu", layers.binary(net, "Mul", x, net.constant(3))))
    expect_model_right(target, sample, tolerance=Tolerance(rtol=1e-6, atol=0))


_TIMES_31 = "a = Mul(x, factor) b = Mul(a, factor) c = Mul(b, factor) d = Mul(c, factor)"
_OVERFLOWING = {
    "products": f"{_TIMES_31} e = Mul(d, factor) y = Mul(e, factor)",
    "a_loop": """y = Loop(six, yes, x) <body = step (int64 i, bool go, int64[2] was) =>
        (bool on, int64[2] now) { on = Identity(go) now = Mul(was, factor) }>""",
    "a_loop_that_decides_its_end": """y = Loop(, yes, x) <body =
        step (int64 i, bool go, int64[2] was) => (bool on, int64[2] now) {
            five = Constant <value = int64 {5}> () on = Less(i, five) now = Mul(was, factor) }>""",
}


@contract_for_each("integer_overflow_in_{}", _OVERFLOWING)
def overflowing(name: str, target: Target) -> None:
    """Each body multiplies by 31 six times. The small inputs use up any verification."""
    text = f"(int64[2] x) => (int64[2] y) {{ {_OVERFLOWING[name]} }}"
    model = from_text(text, factor=np.int64(31), six=np.int64(6), yes=np.True_)
    with target.load(model) as session:
        for x in np.array([[0, 0], [1, 0], [1, 1], [-2, 2], [101, 7], [-101, 7], [1, 2]], np.int64):
            # Some runtimes compute integers in fp32.
            with contextlib.suppress(hal.InputError) if x.any() else contextlib.nullcontext():
                sample = Sample(model, {"x": x}, {"y": x * 31**6})
                expect_right(session, sample, f"for {x.tolist()}", _EXACT)


def _embedding(ids: list[int]) -> Sample:
    net = NumpyNet()
    return net.sample(layers.embed(net, net.feed(np.array([ids], np.int64)), words=10, width=4))


def _refuses_indices(target: Target, sample: Sample, indices: list[int]) -> None:
    with target.load(sample.model) as session:
        for index in indices:
            expect_right(session, sample)
            with raises(hal.InputError, f"the input {index} for a table of 10 rows"):
                session.run(np.array([[0, index, 3]], np.int64))
        expect_right(session, sample, "after an index out of range")


@contract(refusable=True, quick=True)
def index_out_of_range(target: Target) -> None:
    _refuses_indices(target, _embedding([0, 9, 3]), [10, -11, 2**32])


@contract(refusable=True)
def computed_index_out_of_range(target: Target) -> None:
    net = NumpyNet()
    ids = net.feed(np.array([[0, 7, 3]], np.int64))
    shifted = layers.binary(net, "Add", ids, net.constant(2, np.int64))
    sample = net.sample(layers.embed(net, shifted, words=10, width=4))
    _refuses_indices(target, sample, [8, -13, 2**23])


@contract(refusable=True)
def negative_index(target: Target) -> None:
    sample = _embedding([-1, -10, 3])
    with target.load(sample.model) as session, contextlib.suppress(hal.InputError):
        expect_right(session, sample)
