"""What OpenVINO, used directly, gets wrong without a word. Verification is off throughout."""

import numpy as np
import pytest

import graphs
import hal


def test_int64_keeps_its_dtype_and_must_fit(run):
    text = "(int64[n] x) => (int64[n] y) { y = Neg(x) }"
    np.testing.assert_array_equal(run(text, [2**31 - 1]), np.array([1 - 2**31]), strict=True)
    with pytest.raises(hal.InputError, match="'x' holds 2147483648"):
        run(text, [2**31])


@pytest.mark.parametrize(
    ("dtype", "node", "fine", "result", "too_large"),
    [
        ("int64", "Mul(x, x)", 46340, 46340**2, 65536),
        ("int64", "Add(x, x)", 2**29 + 1, 2**30 + 2, 2**30),
        ("int32", "Div(x, three)", 2**24 - 2, (2**24 - 2) // 3, 2**30 + 1),
        ("int32", "Mod(x, three)", 2**24 - 2, 2, 2**24 + 1),
        ("int64", "ReduceSum(x)", 2**24 - 1, 2**24 - 1, 2**24 + 1),
        ("uint8", "Mul(x, x)", 15, 225, 16),
        ("int64", "Neg(x)", 1 - 2**31, 2**31 - 1, -(2**31)),
        ("int64", "Abs(x)", 1 - 2**31, 2**31 - 1, -(2**31)),
        ("int64", "Div(x, x)", 2**30 + 1, 1, 0),
        ("int64", "Relu(x)", 2**24 - 1, 2**24 - 1, 2**24 + 1),
        ("int64", 'ScatterND<reduction="add">(x, first, x)', 2**29 + 1, 2**30 + 2, 2**30),
    ],
)
def test_integer_arithmetic_is_exact_or_an_error(run, dtype, node, fine, result, too_large):
    text = f"({dtype}[n] x) => ({dtype}[n] y) {{ [step] y = {node} }}"
    weights = {"three": np.array(3, dtype), "first": [[0]]}
    assert run(text, [fine], **weights).tolist() == [result]
    with pytest.raises(hal.InputError, match="'step' doesn't fit"):
        run(text, [too_large], **weights)


@pytest.mark.parametrize(
    ("body", "fine", "result", "wrong"),
    [
        ("n = Shape(x) m = Mul(n, big) y = Mul(m, big)", [0], [40_000**2], [0, 0]),
        ("c = Cast<to=5>(x) y = Cast<to=7>(c)", [-5], [-5], [70_000]),
        ("y = ReduceSum(x)", [5, -4], [1], [2**30 + 1, -(2**30)]),
        ("s = Gather(x, zero) e = Neg(s) y = Range(s, e, big)", [-3], [-3], [1 - 2**31]),
    ],
)
def test_an_integer_is_watched_wherever_it_comes_from(run, body, fine, result, wrong):
    text = f"(int64[n] x) => (int64[m] y) {{ {body} }}"
    assert run(text, fine, big=40_000, zero=0).tolist() == result
    with pytest.raises(hal.InputError, match="doesn't fit"):
        run(text, wrong, big=40_000, zero=0)


def test_a_constant_beyond_int32_is_refused(run):
    with pytest.raises(hal.UnsupportedError, match="doesn't fit int32"):
        run("(int64[1] x) => (int64[1] y) { y = Add(x, k) }", [1], k=2**40)


def test_float64_is_refused_rather_than_computed_in_float32(run):
    with pytest.raises(hal.UnsupportedError, match="double"):
        run("(double[n] x) => (double[n] y) { y = Neg(x) }", [1 + 1e-12])


@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_is_an_input_error(run, index):
    with pytest.raises(hal.InputError, match="index"):
        run("(int64[n] x) => (float[n] y) { y = Gather(w, x) }", [index], w=graphs.random(3))


@pytest.mark.parametrize("node", ["Tanh(x)", "Relu(x)", "Exp(x)", "Max(x, one)", "Clip(x, one)"])
def test_an_elementwise_node_passes_nan_on(run, node):
    text = f"(float[2] x) => (float[2] y) {{ y = {node} }}"
    assert np.isnan(run(text, [np.nan, 1], one=np.float32(1))).tolist() == [True, False]


def test_nan_is_an_error_where_it_would_be_hidden(run):
    with pytest.raises(hal.InputError, match=r"'x' holds NaN, which node .* \(ReduceMax\) would"):
        run("(float[2] x) => (float[1] y) { y = ReduceMax(x) }", [np.nan, 1])


@pytest.mark.parametrize(("name", "sign"), [("ReduceMax", -1), ("ReduceMin", 1)])
def test_an_extreme_can_be_infinite(run, name, sign):
    x = sign * np.array([[np.inf, np.inf], [np.inf, np.finfo("f").max], [np.inf, 1]], np.float32)
    y = run(f"(float[3, 2] x) => (float[3, 1] y) {{ y = {name}(x, axes) }}", x, axes=[1])
    np.testing.assert_array_equal(y, x[:, 1:])


def test_top_k_keeps_ties_in_order(run):
    y = run("(int64[4] x) => (int64[3] y) { top, y = TopK(x, k) }", [0, 0, 0, 0], k=[3])
    assert y.tolist() == [0, 1, 2]


@pytest.mark.parametrize("test", ["IsInf", "IsNaN"])
def test_testing_a_value_leaves_it_as_it_was(run, test):
    text = f"""(float[3, 40] x) => (float[3, 40] y) {{
        twice = Add(x, x) \n odd = {test}(twice)
        kept = Where(odd, zero, x) \n y = Add(kept, twice) }}"""
    x = graphs.random(3, 40)
    np.testing.assert_allclose(run(text, x, zero=np.float32(0)), 3 * x, rtol=1e-6)


def test_shapes_that_do_not_broadcast_are_an_input_error(run):
    with pytest.raises(hal.InputError, match="can't take these inputs"):
        run("(float[n] x) => (float[m] y) { y = Add(x, w) }", [1, 2, 3], w=graphs.random(4))


def test_negative_pads_may_remove_more_than_there_is(run):
    text = "(float[3] x) => (float[n] y) { y = Pad(x, pads, fill) }"
    assert run(text, [1, 2, 3], pads=[-4, 3], fill=np.float32(9)).tolist() == [9, 9]
