"""What the runtime gets wrong when it is given these graphs as they are."""

import math

import numpy as np
import pytest

import hal
from graphs import model, random

pytestmark = pytest.mark.usefixtures("shared_worker")

NAN, INF = np.nan, np.inf
# Long enough for both the vector kernels and their scalar tails.
EXTREMES = np.float32([NAN, INF, -INF, 0, 1e-6, -0.5, 5.1, 30, 88.5, -100, 1e10, 2.5, -2.5] * 3)
IMAGE = random(2, 4, 7, 8)
WEIGHTS = {
    "w": random(4, 4, 3, 3, seed=1),
    "w1": random(4, 4, 3, seed=2),
    "m": random(8, 8, seed=3),
    "row": random(8, seed=4),
    "channel": random(4, 1, 1, seed=5),
    "bias": random(4, seed=6),
    "positive": random(4, seed=7) ** 2,
    "zero": np.float32(0),
    "tiny": np.float32(1e-30),
    "never": np.float32(-INF),
    "six": np.float32(6),
    "half": np.float32(0.5),
    "unity": np.float32(1),
    "root": np.float32(2**0.5),
    "first": [0],
    "second": [1],
    "last": [-1],
    "three": [3],
    "axis": 1,
    "border": [0, 0, 1, 2, 0, 0, 2, 1],
    "double": np.float32([1, 1, 2, 2]),
}


def graph(body, x, output="float"):
    """One input `x`, like the array, and one output `y`."""
    dtype = {"float32": "float"}.get(x.dtype.name, x.dtype.name)
    used = {name: array for name, array in WEIGHTS.items() if name in body}
    nodes = body.replace(";", "\n")
    made = model(f"({dtype}{list(x.shape) or ''} x) => ({output}[] y) {{ {nodes} }}", **used)
    made.graph.output[0].type.tensor_type.ClearField("shape")
    return made


@pytest.mark.parametrize(
    "body",
    [
        *(f"y = {op}(x)" for op in ("Relu", "Sigmoid", "Tanh", "Softplus", "Exp", "Log", "Sqrt")),
        *(f"y = {op}(x)" for op in ("Reciprocal", "Cos", "Elu", "HardSigmoid", "Round")),
        "y = Clip(x, zero, six)",
        "y = Identity(x)",
        "y = Max(x, zero)",
        "y = Min(six, x)",
        "h = Cast<to=10>(x); y = Cast<to=1>(h)",
        "b = Cast<to=9>(x); y = Cast<to=1>(b)",
    ],
)
def test_extreme_values(agrees, body):
    agrees(graph(body, EXTREMES), EXTREMES)


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv(x, w)",
        "y = MaxPool<kernel_shape=[2,2], dilations=[1,1]>(x)",
        "y = MaxPool<kernel_shape=[2,3], strides=[2,2], ceil_mode=1>(x)",
        "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)",
        "y = HardSwish(x)",
        "y = LogSoftmax(x)",
        "s = Mul(x, tiny); y = LpNormalization(s)",
        "p = Pad(x, border, never); y = MaxPool<kernel_shape=[3,3]>(p)",
        "n = Abs(x); k = Neg(n); y = ReduceMax(k, first)",
        "y = ReduceMean(x)",
        "y = ReduceL2<keepdims=0>(x)",
        "y = CumSum<reverse=1, exclusive=1>(x, axis)",
        "y, i = TopK<largest=0>(x, three)",
        "k = Round(x); i = ArgMax<axis=2, select_last_index=1>(k); y = Cast<to=1>(i)",
        "y = MatMul(x, row)",
        "y = LayerNormalization(x, row, row)",
        'y = Pad<mode="edge">(x, border)',
        'y = Resize<nearest_mode="ceil">(x, , double)',
        # What the converter fuses or moves.
        "c = Conv(x, w, bias); n = BatchNormalization(c, bias, bias, bias, positive); y = Relu(n)",
        "c = Conv(x, w); r = Relu(c); y = Add(r, c)",
        "c = Conv(x, w); s = Mul(c, channel); y = Add(s, channel)",
        "c = Conv<pads=[1,1,1,1]>(x, w); s = Mul(c, row); y = Add(s, row)",
        "c = Conv(x, w); t = Transpose<perm=[0,2,3,1]>(c); r = Relu(t); y = Transpose(r)",
        "p = MatMul(x, m); r = Relu(p); y = Add(r, p)",
        "c = Conv(x, w); y = PRelu(c, channel)",
        "p = Pad(x, border, six); y = Conv(p, w)",
        'p = Pad<mode="reflect">(x, border); y = Conv(p, w)',
        "p = Pad(x, border); y = MaxPool<kernel_shape=[3,3]>(p)",
        "p = MatMul(x, m); s = Add(p, channel); y = Mul(s, row)",
        "p = MatMul(x, m); s = Mul(p, row); y = Clip(s, zero, six)",
        "t = Transpose<perm=[0,1,3,2]>(x); y = MatMul(x, t)",
    ],
)
def test_images(agrees, body):
    agrees(graph(body, IMAGE), IMAGE)


@pytest.mark.parametrize(
    "body",
    [
        "c = Conv<pads=[1,1,1,1]>(x, w); y = Flatten(c)",
        "c = Conv<pads=[1,1,1,1]>(x, w); s = Mul(c, bias); y = Add(s, positive)",
        "t = Transpose<perm=[0,3,1,2]>(x); y = Conv(t, w)",
        "c = Conv<pads=[1,1,1,1]>(x, w); t = Transpose<perm=[1,0,2,3]>(c); y = Conv(t, w)",
    ],
)
def test_axes_of_equal_size_are_not_confused(agrees, body):
    x = random(4, 4, 4, 4)
    agrees(graph(body, x), x, atol=1e-4)


@pytest.mark.parametrize(
    ("body", "x", "output"),
    [
        ("y = Mul(x, x)", np.int8([-128, -12, 5, 127]), "int8"),
        ("s = Add(x, x); y = Greater(s, x)", np.uint8([1, 100, 200]), "bool"),
        ("d = Slice(x, first, second); y = Mod(x, d)", np.int64([-3, 7, -7, 9]), "int64"),
        ("d = Slice(x, first, second); y = Div(x, d)", np.int32([-3, 7, -7, 9]), "int32"),
        ("y = ArgMax(x)", np.int32([2**24, 2**24 + 1, 5]), "int64"),
        ("n = Not(x); y = Equal(x, n)", np.array([True, False]), "bool"),
        ("y = Relu(x)", np.array(-2, np.float32), "float"),
        ("y = Conv<strides=[2]>(x, w1, bias)", random(2, 4, 9), "float"),
    ],
)
def test_other_types_and_ranks(agrees, body, x, output):
    agrees(graph(body, x, output), x)


@pytest.mark.parametrize("op", ["Softmax(x)", "LogSoftmax(x)", "ReduceMax(x, last)"])
def test_a_nan_spoils_its_own_row_only(load, op):
    x = random(2, 19)
    x[0, 3] = NAN
    y = load(graph(f"y = {op}", x)).run(x)["y"]
    assert np.isnan(y[0]).all()
    assert np.isfinite(y[1]).all()


@pytest.mark.parametrize(
    ("body", "bad"),
    [
        ("c = Conv(x, w); y = Relu(c)", NAN),
        ("c = Conv(x, w); y = Relu(c)", INF),
        ("q = Div(x, x); c = Conv(q, w); y = Relu(c)", 0),
        ("y = MaxPool<kernel_shape=[2,2]>(x)", NAN),
        ("y, i = TopK(x, three)", NAN),
        ("y = Hardmax(x)", NAN),
        ("i = Cast<to=6>(x); y = Cast<to=1>(i)", NAN),
    ],
)
def test_a_nan_that_a_kernel_would_hide_is_an_error(load, body, bad):
    session, x = load(graph(body, IMAGE)), IMAGE.copy()
    x[0, 0, 3, 3] = bad
    with pytest.raises(hal.InputError, match="NaN"):
        session.run(x)
    assert np.isfinite(session.run(IMAGE)["y"]).all()


def test_int64_that_overflows_int32_is_an_error(load):
    session = load(graph("y = Mul(x, x)", np.int64([1]), "int64"))
    assert session.run(np.int64([40_000]))["y"].tolist() == [1_600_000_000]
    with pytest.raises(hal.InputError, match="overflows"):
        session.run(np.int64([70_000]))
    with pytest.raises(hal.InputError, match="'x'"):
        session.run(np.int64([2**40]))


def test_integer_division_by_zero_is_an_input_error(load):
    with pytest.raises(hal.InputError, match="zero"):
        load(graph("y = Div(x, x)", np.int32([1, 1]), "int32")).run(np.int32([1, 0]))


def test_a_refusal_names_the_node(load):
    with pytest.raises(hal.UnsupportedError, match="NonZero"):
        load(graph("y = NonZero(x)", IMAGE, "int64"))


def test_verification_catches_what_the_runtime_miscomputes(load, monkeypatch):
    from hal_mindspore_lite.dialect import reductions

    def unguarded(w, x, axes, keepdims, sign):
        return w.op("ReduceMax", x, axes=axes, keepdims=keepdims)

    monkeypatch.setattr(reductions, "largest", unguarded)
    x = -1 - random(30, 19) ** 2
    with pytest.raises(hal.MismatchError, match="miscomputes"):
        load(graph("y = ReduceMax(x, first)", x), verify=True).run(x)


def test_integers_too_large_to_rank_exactly_are_an_error(load):
    x = np.int64([3, 2**24 - 1, 2**24 - 2, 0])
    session = load(graph("y, i = TopK(x, three)", x, "int64"))
    assert session.run(x)["y"].tolist() == [2**24 - 1, 2**24 - 2, 3]
    with pytest.raises(hal.InputError, match="can't rank"):
        session.run(x + 2**29)


@pytest.mark.parametrize(
    ("body", "right"),
    [
        ("y = Gelu(x)", lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2),
        (
            "a = Div(x, root); b = Erf(a); c = Add(b, unity); d = Mul(x, c); y = Mul(d, half)",
            lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
        ),
        ("y = Exp(x)", np.exp),
        ("y = Elu(x)", lambda x: np.where(x < 0, np.expm1(x), x)),
        ("y = Softplus(x)", lambda x: np.log1p(np.exp(x))),
    ],
)
def test_no_short_series_stands_in_for_a_function(load, body, right):
    """The runtime's own are off by 2e-6 to 5e-6, which a deep network makes hundreds of times."""
    x = np.linspace(-4, 4, 2000, dtype=np.float32)
    y = load(graph(body, x)).run(x)["y"]
    np.testing.assert_allclose(y, right(np.float64(x)), rtol=6e-7, atol=3e-7)


def test_a_sigmoid_that_gates_its_input_keeps_its_value(agrees):
    agrees(graph("s = Sigmoid(x); g = Mul(x, s); y = Sub(g, s)", IMAGE), IMAGE)


@pytest.mark.parametrize(
    ("layer", "weights", "sizes"),
    [
        ("Conv<group=16, dilations=[9], pads=[9, 9]>", (16, 1, 3), [(7,), (1,), (30,)]),
        ("Conv<group=8, pads=[2, 2, 2, 2]>", (8, 1, 5, 5), [(4, 1), (1, 9)]),
        ("Conv<group=3, pads=[0, 2]>", (3, 1, 3), [(1,)]),
        ("Conv<dilations=[2], pads=[1, 1]>", (8, 8, 2), [(1,), (5,)]),
        ("Conv<pads=[3, 0, 0, 1]>", (8, 8, 3, 1), [(12, 70)]),
        ("ConvTranspose<pads=[2, 1, 2, 1]>", (1, 1, 5, 3), [(1, 12)]),
    ],
)
@pytest.mark.parametrize("free", [True, False])
def test_padding_that_is_wide_for_the_image(agrees, layer, weights, sizes, free):
    images = [random(2, weights[0], *size) for size in (sizes if free else sizes[:1])]
    shape = ", ".join(["2", str(weights[0]), *("?" if free else str(n) for n in sizes[0])])
    unknown = ", ".join("?" * len(weights))
    text = f"(float[{shape}] x) => (float[{unknown}] y) {{ y = {layer}(x, w) }}"
    agrees(model(text, w=random(*weights)), *images)


@pytest.mark.parametrize(
    ("body", "rank"),
    [
        ("a, y = Split<axis=2>(x, parts)", 3),
        ("y = Flatten<axis=-2>(x)", 2),
        ("c = Conv(x, w); r = Relu(c); y = MaxPool<kernel_shape=[2]>(r)", 3),
        ("y = GlobalAveragePool(x)", 3),
        ("y = ReduceL2(x, last)", 3),
        ("y = Pad(x, ends, , last)", 3),
    ],
)
def test_shared_rewrites_keep_one_network_for_all_shapes(agrees, monkeypatch, body, rank):
    monkeypatch.delattr("hal.session.engine.PerShape")
    nodes, sizes = body.replace(";", "\n"), ", ".join("?" * rank)
    weights = {"w": WEIGHTS["w1"], "parts": [4, 5], "ends": [1, 2], "last": [-1]}
    used = {name: array for name, array in weights.items() if name in body}
    made = model(f"(float[n, 4, t] x) => (float[{sizes}] y) {{ {nodes} }}", **used)
    agrees(made, random(2, 4, 9), random(3, 4, 9))


@pytest.mark.parametrize("rows", [(), (3,), (2, 2, 3)])
@pytest.mark.parametrize("right", ["w", "t"])
def test_a_deep_product_whose_rows_are_no_whole_vectors(agrees, rows, right):
    x, sizes = random(*rows, 1100), [*rows, 5]
    body = f"s = ReduceMean<keepdims=0>(x) t = Add(w, s) p = MatMul(x, {right}) y = Add(p, b)"
    text = f"(float{list(x.shape)} x) => (float{sizes} y) {{ {body} }}"
    agrees(model(text, w=random(1100, 5) / 30, b=random(5)), x, atol=1e-4)


@pytest.mark.parametrize(
    ("width", "groups", "weights"), [("40000", 1, "w"), ("n", 1, "t"), ("n", 2, "w")]
)
def test_a_wide_image_convolved_to_few_channels(agrees, width, groups, weights):
    body = "s = ReduceMean<keepdims=0>(x) t = Add(w, s)"
    body += f" c = Conv<group={groups}>(x, {weights}, b) y = Relu(c)"
    text = f"(float[1, 64, 1, {width}] x) => (float[1, 6, 1, m] y) {{ {body} }}"
    conv = model(text, w=random(6, 64 // groups, 1, 7) / 20, b=random(6))
    agrees(conv, random(1, 64, 1, 40000), atol=1e-4)
