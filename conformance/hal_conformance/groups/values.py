"""The contract on values: dtypes, precision, quantised sums, overflow and bad indices.

The model is computed as written, also where a quicker kernel or an optimiser would stray.
"""

import contextlib
from typing import Any

import ml_dtypes
import numpy as np
import onnx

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


def _gives(target: Target, model: onnx.ModelProto, y: Any, **feeds: Any) -> None:
    expect_model_right(target, Sample(model, feeds, {"y": y}))


@contract(refusable=True, quick=True)
def integer_sums(target: Target) -> None:
    """Each pair of these products overflows 16 bits."""
    model = from_text(
        "(uint8[1, 2] x) => (int32[1, 1] y) { y = MatMulInteger(x, w) }",
        w=np.array([[127], [127]], np.int8),
    )
    _gives(target, model, np.array([[64770]], np.int32), x=np.array([[255, 255]], np.uint8))


@contract(refusable=True)
def integer_sums_of_two_inputs(target: Target) -> None:
    text = "(uint8[1, 2] x, int8[2, 1] w) => (int32[1, 1] y) { y = MatMulInteger(x, w) }"
    x, w = np.full((1, 2), 255, np.uint8), np.full((2, 1), -128, np.int8)
    _gives(target, from_text(text), np.array([[-65280]], np.int32), x=x, w=w)


_PRODUCTS = {
    f"{operator.lower()}_of_{dtype}": (operator, dtype)
    for operator in ("MatMul", "Gemm", "Conv")
    for dtype in ("uint8", "int8")
}


@contract_for_each("quantised_{}", _PRODUCTS)
def quantised_sums(product: str, target: Target) -> None:
    operator, activations = _PRODUCTS[product]
    image = (1, 1) * (operator == "Conv")
    shape, lowest = [1, 16, *image], np.iinfo(activations).min
    model = from_text(
        f"""(float{shape} x) => (float{shape} y) {{
            q = QuantizeLinear(x, step, zero)
            a = DequantizeLinear(q, step, zero)
            b = DequantizeLinear(w, w_step, w_zero)
            sums = {operator}(a, b)
            rounded = QuantizeLinear(sums, y_step, zero)
            y = DequantizeLinear(rounded, y_step, zero) }}""",
        step=np.float32(1 / 255),
        zero=np.array(lowest, activations),
        w=np.full((16, 16, *image), 127, np.int8),
        w_step=np.float32(1 / 127),
        w_zero=np.int8(0),
        y_step=np.float32(0.125),
    )
    _gives(target, model, np.full(shape, 16, np.float32), x=np.ones(shape, np.float32))


@contract_for_each("only_weights_are_{}", ("int4", "int8"))
def quantised_weights(dtype: str, target: Target) -> None:
    """Rounded to 8 bits beside 1000, the other inputs would vanish."""
    model = from_text(
        """(float[1, 32] x) => (float[1, 1] y) {
            b = DequantizeLinear <axis = 0, block_size = 32> (w, step)
            y = MatMul(x, b) }""",
        w=np.array([[0]] + [[1]] * 31, ml_dtypes.int4 if dtype == "int4" else dtype),
        step=np.array([[1]], np.float32),
    )
    _gives(target, model, np.array([[31]], np.float32), x=np.array([[1000] + [1] * 31], np.float32))


@contract(refusable=True)
def quantised_twice(target: Target) -> None:
    model = from_text(
        """(float[2] x) => (float[2] y) {
            first = QuantizeLinear(x, coarse, zero)
            between = DequantizeLinear(first, coarse, zero)
            second = QuantizeLinear(between, fine, zero)
            y = DequantizeLinear(second, fine, zero) }""",
        coarse=np.float32(1),
        fine=np.float32(0.01),
        zero=np.uint8(0),
    )
    _gives(target, model, np.array([0, 1], np.float32), x=np.array([0.3, 0.7], np.float32))


_RESHAPED = "r = Relu(x) \n sizes = Shape(r) \n {} = Reshape(x, sizes)"
_STALE = {
    "stale_shape": f"(float[n, 2] y) <float[1, 2] r> {{ {_RESHAPED.format('y')} }}",
    "stale_output_shape": """(float[1, 2] y) {
        flat = Flatten <axis = 0> (x) \n sizes = Shape(x) \n y = Reshape(flat, sizes) }""",
    "stale_shape_in_a_branch": f"""(float[n, 2] y) {{
        total = ReduceSum <keepdims = 0> (x) \n any = Cast <to = 9> (total)
        y = If (any) <
            then_branch = yes () => (float[1, 2] a) <float[1, 2] r> {{ {_RESHAPED.format("a")} }},
            else_branch = no () => (float[1, 2] b) {{ b = Neg(x) }} > }}""",
}


@contract_for_each("{}", _STALE, quick="stale_shape")
def stale(name: str, target: Target) -> None:
    """The model was exported for one row, and its input was then edited to take any number."""
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    _gives(target, from_text(f"(float[n, 2] x) => {_STALE[name]}"), x, x=x)


@contract(refusable=True)
def integers_grow_in_a_loop(target: Target) -> None:
    model = from_text(
        """(int64[2] x, int64 count) => (int64[2] y) {
            y = Loop (count, "", x) <
                body = step (int64 i, bool go, int64[2] a) => (bool on, int64[2] b) {
                    on = Identity(go) \n b = Mul(a, factor) } > }""",
        factor=np.int64(31),
    )
    x = np.array([101, 7], np.int64)
    few, many = (Sample(model, {"x": x, "count": np.array(n)}, {"y": x * 31**n}) for n in (2, 6))
    with target.load(model) as session:
        expect_right(session, few)
        with contextlib.suppress(hal.InputError):  # A backend may have only int32, if it says so.
            expect_right(session, many, "past the range of int32")


@contract(refusable=True)
def integer_division_never_traps(target: Target) -> None:
    model = from_text("(int32[2] a, int32[2] b) => (int32[2] y) { y = Div(a, b) }")
    sample = Sample(
        model,
        {"a": np.array([7, -7], np.int32), "b": np.array([-1, 2], np.int32)},
        {"y": np.array([-7, -3], np.int32)},
    )
    with target.load(model) as session:
        for a, b in ((7, 0), (-(2**31), -1)):
            expect_right(session, sample)
            with raises(hal.InputError, f"{a} divided by {b}"):
                session.run({"a": [a, 1], "b": [b, 1]})
