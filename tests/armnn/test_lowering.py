"""What ONNX's node cases leave out: special values, integer limits, layouts and odd shapes."""

import json

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import hal
from graphs import model, random
from hal.runtime.remote import reuse_workers

UNVERIFIED = hal.Context(verify=False)
LARGEST = np.finfo(np.float32).max
SPECIAL = np.float32(
    [np.nan, np.inf, -np.inf, LARGEST, -LARGEST, 0, 1e-40, 1, -1, 2.5, -3.5, 0.49999997, 8388609]
)


@pytest.fixture(scope="module", autouse=True)
def _one_worker():
    with reuse_workers():
        yield


def graph(body, feeds, **weights):
    """A model that computes `y`, with the types and shapes of these feeds."""
    built = model(f"() => (float y) {{ {body} }}", **weights)
    built.graph.output[0].ClearField("type")
    built.graph.input.extend(
        onnx.helper.make_tensor_value_info(
            n, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
        )
        for n, x in feeds.items()
    )
    return onnx.shape_inference.infer_shapes(built, strict_mode=True)


def run(body, weights=None, backend="armnn", **feeds):
    with hal.load(graph(body, feeds, **weights or {}), backend, UNVERIFIED) as session:
        return session.run(feeds)["y"]


def assert_same(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(got, expected, rtol=1e-4 if got.dtype.kind == "f" else 0, atol=1e-5)


def assert_like_onnxruntime(body, weights=None, **feeds):
    assert_same(run(body, weights, **feeds), run(body, weights, "onnxruntime", **feeds))


UNARY = {
    "Relu": lambda x: np.maximum(x, 0),
    "Clip(x, low, high)": lambda x: np.clip(x, 0, 6),
    "HardSigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Exp": np.exp,
    "Log": np.log,
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
    "Abs": np.abs,
    "Reciprocal": np.reciprocal,
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "LeakyRelu": lambda x: np.where(x < 0, x * np.float32(0.01), x),
    "Sign": np.sign,
    "Round": np.round,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "IsNaN": np.isnan,
    "IsInf": np.isinf,
    "Cast<to=9>": lambda x: x != 0,
    "Cast<to=10>": lambda x: x.astype(np.float16),
}
BINARY = {
    "Max": np.maximum,
    "Min": np.minimum,
    "Div": np.divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "LessOrEqual": np.less_equal,
}


@pytest.mark.parametrize("operator", UNARY)
def test_special_values_through_one_input(operator):
    call = operator if "(" in operator else f"{operator}(x)"
    bounds = {"low": np.float32(0), "high": np.float32(6)}
    with np.errstate(all="ignore"):
        assert_same(run(f"y = {call}", bounds, x=SPECIAL), UNARY[operator](SPECIAL))


@pytest.mark.parametrize("operator", BINARY)
def test_special_values_through_two_inputs(operator):
    a, b = SPECIAL[:, None], SPECIAL
    with np.errstate(all="ignore"):
        assert_same(run(f"y = {operator}(a, b)", a=a, b=b), BINARY[operator](a, b))


def test_special_values_through_a_power():
    x = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 2, -3, 0.5, -2.5, 200, 1e-40])
    with np.errstate(all="ignore"):
        assert_same(run("y = Pow(a, b)", a=x[:, None], b=x), x[:, None] ** x)


@pytest.mark.parametrize(("operator", "reference"), [("Sin", np.sin), ("Cos", np.cos)])
def test_large_angles_stay_accurate_or_are_an_error(operator, reference):
    x = np.float32([np.nan, np.inf, -np.inf, 0, 1e-20, *np.geomspace(1e-3, 1.5e6, 59)])
    with np.errstate(all="ignore"):
        expected = reference(np.float64([x, -x]))
    got = run(f"y = {operator}(x)", x=np.stack([x, -x]))
    np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5)
    with pytest.raises(hal.InputError, match="angle beyond"):
        run(f"y = {operator}(x)", x=np.float32([1, -1e7]))


@pytest.mark.parametrize("mode", ["floor", "ceil"])
@pytest.mark.parametrize("scale", [1 / 3, 0.7, 1.1])
def test_a_nearest_place_that_is_whole_but_for_the_scales_rounding(mode, scale):
    call = f'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="{mode}">(x, , s)'
    assert_like_onnxruntime(f"y = {call}", {"s": np.float32([1, scale])}, x=random(1, 301))


@pytest.mark.parametrize(
    ("call", "x", "w"),
    [
        ("Conv<pads=[1,1,1,1]>(x, w, b)", (1, 16, 8, 8), (16, 16, 3, 3)),
        ("Conv(x, w, b)", (1, 16, 8, 8), (16, 16, 1, 1)),
        ("Conv<strides=[2,2]>(x, w, b)", (1, 3, 8, 8), (16, 3, 2, 2)),
        ("Conv<group=16>(x, w, b)", (1, 16, 8, 8), (16, 1, 3, 3)),
        ("Conv(x, w, b)", (1, 4, 4, 4, 4), (16, 4, 2, 2, 2)),
        ("ConvTranspose(x, w, b)", (1, 16, 4, 4), (16, 16, 3, 3)),
        ("Gemm(x, w, b)", (5, 32), (32, 16)),
    ],
)
@pytest.mark.parametrize("changing", ["w", "b", "wb"])
def test_weights_that_are_inputs_may_change_between_runs(call, x, w, changing):
    def drawn(seed):
        return {"x": random(*x, seed=seed), "w": random(*w, seed=seed), "b": random(16, seed=seed)}

    def fed(seed):
        return {name: array for name, array in drawn(seed).items() if name in f"x{changing}"}

    built = graph(f"y = {call}", fed(0), **{n: a for n, a in drawn(0).items() if n not in fed(0)})
    with hal.load(built, "armnn", UNVERIFIED) as session, hal.load(built) as reference:
        for seed in (1, 2):
            got, expected = (each.run(fed(seed))["y"] for each in (session, reference))
            np.testing.assert_allclose(got, expected, atol=2e-4)


def test_a_logarithm_near_one_keeps_its_digits():
    x = np.float32([1, *(1 + np.geomspace(1e-7, 0.5, 31)), *(1 - np.geomspace(1e-7, 0.5, 32))])
    np.testing.assert_allclose(run("y = Log(x)", x=x), np.log(np.float64(x)), rtol=3e-5)


@pytest.mark.parametrize("shape", [(2**15,), (2, 4, 8, 32, 32), (1024, 1024)])
def test_sizes_whose_square_overflows_go_in_and_out_and_are_guarded(shape):
    x = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    np.testing.assert_array_equal(run("y = Neg(x)", x=x), -x)


def test_where_leaks_nothing_from_the_side_not_chosen():
    c, a, b = np.array([True, False])[:, None, None], SPECIAL[:, None], SPECIAL
    np.testing.assert_array_equal(run("y = Where(c, a, b)", c=c, a=a, b=b), np.where(c, a, b))


@pytest.mark.parametrize(
    ("call", "reference"),
    [
        ("ReduceMax(x, last)", np.max),
        ("ReduceMin(x, last)", np.min),
        ("MaxPool<kernel_shape=[2]>(x)", np.max),
    ],
)
def test_extremes_keep_nan_and_infinity(call, reference):
    x = np.stack(np.broadcast_arrays(SPECIAL[:, None], SPECIAL), axis=-1)
    got = run(f"y = {call}", {"last": [-1]}, x=x)
    np.testing.assert_array_equal(got, reference(x, axis=-1, keepdims=True))


@pytest.mark.parametrize("call", ["ArgMax(x)", "Cast<to=6>(x)", "QuantizeLinear(x, scale)"])
def test_a_nan_that_would_become_an_integer_is_an_error(call):
    with pytest.raises(hal.InputError, match=call[:4]):
        run(f"y = {call}", {"scale": np.float32(1)}, x=np.float32([1, np.nan, 2]))


def test_integers_are_exact_up_to_the_limit_and_an_error_past_it():
    last = np.int64([2**24 - 1, 1 - 2**24])
    np.testing.assert_array_equal(run("y = Neg(x)", x=last), -last)
    with pytest.raises(hal.InputError, match="'x' holds 16777217"):
        run("y = Neg(x)", x=last + 2)
    with pytest.raises(hal.UnsupportedError, match="constant is too large"):
        run("y = Add(x, c)", {"c": np.int64(2**24 + 1)}, x=last)


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("square = Mul(x, x) \n y = Div(square, x)", np.int64([4097])),
        ("y = ReduceSum(x)", np.int32([2**24 - 1, 2, 1 - 2**24])),
        ("twice = Add(x, x) \n y = Sub(x, twice)", np.uint32([1])),
        ("y = Div(x, x)", np.int32([0])),
    ],
)
def test_an_inexact_integer_on_the_way_is_an_error(body, x):
    with pytest.raises(hal.InputError, match="exact only up to"):
        run(body, x=x)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("operator", ["Add", "Sub", "Mul"])
def test_small_integers_wrap(operator, dtype):
    a = np.arange(256).astype(dtype)
    assert_like_onnxruntime(f"y = {operator}(a, b)", a=a[:, None], b=a)


@pytest.mark.parametrize("operator", ["Div", "Mod", "Mod<fmod=1>"])
def test_integer_division(operator):
    generator = np.random.default_rng(0)
    a = generator.integers(-(2**23), 2**23, (200, 1))
    assert_like_onnxruntime(f"y = {operator}(a, b)", a=a, b=np.int64([1, -1, 3, -7, 255, 4099]))


def test_integer_powers_are_exact():
    a, b = np.int64([3, -3, -1, -1, 0, 0, 4095]), np.int64([15, 15, 1001, 1000, 0, 99, 2])
    assert_same(run("y = Pow(a, b)", a=a, b=b), a**b)
    for exponent, problem in ((40, "too large"), (-1, "whole exponent")):
        with pytest.raises(hal.InputError, match=problem):
            run("y = Pow(a, b)", a=np.int64([2]), b=np.int64([exponent]))


@pytest.mark.parametrize("row", [[1, np.nan], [1, np.inf], [1, -np.inf], [-np.inf, -np.inf]])
def test_special_values_through_softmax(row):
    x = np.float32([row * 4, [0, 1] * 4])
    with np.errstate(all="ignore"):
        terms = np.exp(x - x.max(1, keepdims=True))
        expected = terms / terms.sum(1, keepdims=True)
        assert_same(run("y = Softmax(x)", x=x), expected)
        assert_same(run("y = LogSoftmax(x)", x=x), np.log(expected))


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(
    ("operator", "x", "w"),
    [
        ("Conv<group=2, pads=[1,0,2,1], strides=[2,1]>", (2, 4, 7, 6), (6, 2, 3, 2)),
        ("Conv<group=3, dilations=[2,1], pads=[1,1,1,1]>", (2, 3, 7, 6), (6, 1, 3, 2)),
        ("Conv<group=6, strides=[2], pads=[4,0]>", (2, 6, 9), (6, 1, 3)),
        ("Conv<group=2, pads=[1,0,1,0,2,1], dilations=[1,2,1]>", (2, 4, 4, 5, 6), (6, 2, 2, 2, 3)),
        ("ConvTranspose<strides=[2,3], pads=[1,0,0,2]>", (2, 4, 3, 5), (4, 6, 3, 2)),
        ("ConvTranspose<group=2, strides=[2], output_padding=[1]>", (2, 4, 5), (4, 3, 3)),
        ('ConvTranspose<strides=[2,2], auto_pad="SAME_LOWER">', (1, 2, 3, 4), (2, 6, 3, 3)),
        ("ConvTranspose<strides=[1,2,1], dilations=[2,1,1]>", (1, 2, 3, 2, 4), (2, 6, 2, 3, 2)),
    ],
)
def test_convolutions(operator, x, w, constant):
    weights = {"w": random(*w, seed=1), "b": random(6, seed=2)}
    feeds = {"x": random(*x)} | ({} if constant else weights)
    assert_like_onnxruntime(f"y = {operator}(x, w, b)", weights if constant else {}, **feeds)


@pytest.mark.parametrize(
    ("a", "b"), [((3,), (2, 3, 4)), ((2, 1, 4, 3), (5, 3, 2)), ((2, 4, 3), (3,)), ((3,), (3,))]
)
def test_matrix_products(a, b):
    a, b = random(*a), random(*b, seed=1)
    assert_same(run("y = MatMul(a, b)", a=a, b=b), np.asarray(a @ b))
    assert_same(run("y = MatMul(a, b)", {"b": b}, a=a), np.asarray(a @ b))


@pytest.mark.parametrize("seed", range(25))
def test_views_of_any_rank_are_moved_rightly(seed):
    generator = np.random.default_rng(seed)
    shape = generator.integers(1, 4, generator.integers(2, 8))
    first, second = (generator.permutation(shape.size).tolist() for _ in range(2))
    axis, moved = generator.integers(shape.size), shape[first]
    body = f"""
        t = Transpose<perm={first}>(x)
        s = Add(t, z)
        g = Gather<axis={axis}>(s, picks)
        c = Concat<axis={axis}>(g, t)
        m = ReduceMax(c, axes)
        d = Sub(c, m)
        u = Transpose<perm={second}>(d)
        y = Flatten<axis={axis}>(u)
    """
    weights = {"picks": [-1, 0], "axes": second[:2]}
    feeds = {"x": random(*shape), "z": random(*moved[-2:-1], 1, seed=1)}
    (expected,) = ReferenceEvaluator(graph(body, feeds, **weights)).run(None, feeds)
    assert_same(run(body, weights, **feeds), expected)


def test_a_pad_may_crop_more_than_the_input_has():
    got = run("y = Pad(x, pads)", {"pads": [3, -4]}, x=random(2))
    assert_same(got, np.zeros(1, np.float32))


def test_a_long_sum_stays_accurate():
    assert_same(run("y = ReduceMean(x)", x=np.full(1_000_003, 0.1, np.float32)), np.float32([0.1]))


def test_integer_convolution_is_exact():
    generator = np.random.default_rng(0)
    x, w = (generator.integers(256, size=s, dtype=np.uint8) for s in [(1, 24, 9, 9), (8, 24, 3, 3)])
    assert_like_onnxruntime("y = ConvInteger(x, w, zero)", {"w": w, "zero": np.uint8(3)}, x=x)


def test_quantised_convolution():
    body = """
        q = QuantizeLinear(x, scale, zero)
        real = DequantizeLinear(q, scale, zero)
        kernel = DequantizeLinear<axis=0>(w, scales)
        c = Conv(real, kernel)
        y = QuantizeLinear(c, scale, zero)
    """
    weights = {
        "scale": np.float32(0.03),
        "zero": np.int8(-5),
        "w": (random(4, 3, 3, 3) * 40).astype(np.int8),
        "scales": np.float32([0.001, 0.002, 0.003, 0.004]),
    }
    got, expected = (run(body, weights, name, x=random(1, 3, 8, 8)) for name in ("armnn", None))
    assert np.abs(got.astype(int) - expected).max() <= 1


def test_a_run_of_convolutions_stays_channels_last(tmp_path):
    body = """
        a = Conv<pads=[1,1,1,1]>(x, w)
        r = Relu(a)
        b = Conv<pads=[1,1,1,1]>(r, w)
        s = Add(a, b)
        p = MaxPool<kernel_shape=[2,2]>(s)
        g = GlobalAveragePool(p)
        e = Mul(p, g)
        y = Conv(e, w)
    """
    feeds, w = {"x": random(2, 4, 8, 8)}, random(4, 4, 3, 3, seed=1) / 6
    with hal.load(graph(body, feeds, w=w), "armnn", hal.Context(cache_dir=tmp_path)) as session:
        assert_same(session.run(feeds)["y"], run(body, {"w": w}, "onnxruntime", **feeds))
    (plan,) = tmp_path.rglob("plan.json")
    layers = json.loads(plan.read_text())["layers"]
    assert sum(layer["kind"] == "Transpose" for layer in layers) == 2
    assert sum(layer["shape"] == [4, 3, 3, 4] for layer in layers) == 1


@pytest.mark.parametrize(
    ("body", "feeds", "reason"),
    [
        ("y = Det(x)", {"x": random(9, 9)}, "no layer"),
        ("y = Add(x, x)", {"x": np.float64([1])}, "no double"),
        ("y = Tile(x, n)", {"x": random(2), "n": np.int64([2])}, "repeats to be a constant"),
    ],
)
def test_a_refusal_says_why(body, feeds, reason):
    with pytest.raises(hal.UnsupportedError, match=reason):
        run(body, **feeds)
