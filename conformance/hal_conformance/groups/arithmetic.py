"""The model is computed as written, also where a quicker kernel or an optimiser would stray."""

import contextlib
from typing import Any

import ml_dtypes
import numpy as np
import onnx

import hal
from hal_conformance.builder import Sample, from_text
from hal_conformance.case import Target, contract, contract_for_each, raises
from hal_conformance.plain import expect_model_right, expect_right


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
    model = from_text(
        "(uint8[1, 2] x, int8[2, 1] w) => (int32[1, 1] y) { y = MatMulInteger(x, w) }"
    )
    _gives(
        target,
        model,
        np.array([[-65280]], np.int32),
        x=np.array([[255, 255]], np.uint8),
        w=np.array([[-128], [-128]], np.int8),
    )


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
