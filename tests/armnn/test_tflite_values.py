"""Values that Arm NN mishandles, arising inside a TensorFlow Lite model."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import hal
from graphs import random
from hal.runtime.remote import reuse_workers
from tflite_graphs import Net

SHAPE = (1, 4, 4, 8)
X, OTHER = random(*SHAPE), random(*SHAPE, seed=1)
RELU, RELU6 = 1, 3
ONES = {"strideW": 1, "strideH": 1}
POOL = {"options": "Pool2D", "filterWidth": 2, "filterHeight": 2, **ONES}
LAST = np.int32([3])


@pytest.fixture(scope="module", autouse=True)
def _one_worker():
    with reuse_workers():
        yield


def run(net, **fields):
    with hal.load(net.content(), "armnn", hal.Context(**fields)) as session:
        (result,) = session.run(net.feeds).values()
        return result


def step(kind, *rest, **more):
    return lambda net, x: net.add(kind, x, *rest, **more)


def convolution(activation):
    weights, bias = random(8, 3, 3, 8, seed=2), random(8, seed=3)
    return step("CONV_2D", weights, bias, options="Conv2D", **ONES, **fused(activation))


def fused(activation):
    return {"fusedActivationFunction": activation}


def spread(activation):
    inputs = np.int32(SHAPE), random(8, 3, 3, 8, seed=2)
    fields = {"options": "TransposeConv", "shape": SHAPE, **ONES, **fused(activation)}
    return lambda net, x: net.add("TRANSPOSE_CONV", *inputs, x, **fields)


def reduction(kind):
    return step(kind, LAST, shape=(1, 4, 4, 1), options="Reducer", keepDims=True)


def resize(kind, side, **fields):
    options = kind.title().replace("_", "")
    return step(kind, np.int32([side, side]), shape=(1, side, side, 8), options=options, **fields)


PLAIN = "ABS CEIL ELU EXP HARD_SWISH LOG LOGISTIC NEG RELU RELU6 RSQRT SIN SQRT SQUARE TANH"
STEPS = {
    **{kind: step(kind) for kind in PLAIN.split()},
    **{kind: step(kind, OTHER) for kind in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE")},
    **{
        kind: reduction(kind) for kind in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
    },
    **{
        f"{kind}+{activation}": step(kind, OTHER, options=kind.title(), **fused(activation))
        for kind in ("ADD", "SUB", "MUL", "DIV")
        for activation in (0, RELU)
    },
    **{f"CONV_2D+{activation}": convolution(activation) for activation in (0, RELU, RELU6)},
    "DEPTHWISE_CONV_2D+3": step(
        "DEPTHWISE_CONV_2D",
        *(random(1, 3, 3, 8), random(8)),
        **{"options": "DepthwiseConv2D", "depthMultiplier": 1, **ONES, **fused(RELU6)},
    ),
    "FULLY_CONNECTED+1": step(
        "FULLY_CONNECTED",
        *(random(5, 8), random(5)),
        **{"shape": (16, 5), "options": "FullyConnected", **fused(RELU)},
    ),
    "TRANSPOSE_CONV": spread(0),
    "BATCH_MATMUL": step("BATCH_MATMUL", random(1, 4, 8, 8), options="BatchMatMul"),
    "AVERAGE_POOL_2D": step("AVERAGE_POOL_2D", **POOL),
    "AVERAGE_POOL_2D+1": step("AVERAGE_POOL_2D", **POOL, **fused(RELU)),
    "MAX_POOL_2D": step("MAX_POOL_2D", **POOL),
    "MAX_POOL_2D+3": step("MAX_POOL_2D", **POOL, **fused(RELU6)),
    "LEAKY_RELU": step("LEAKY_RELU", options="LeakyRelu", alpha=0.1),
    "PRELU": step("PRELU", random(1, 1, 8)),
    "SOFTMAX": step("SOFTMAX", options="Softmax", beta=1.0),
    "LOG_SOFTMAX": step("LOG_SOFTMAX"),
    "L2_NORMALIZATION": step("L2_NORMALIZATION", options="L2Norm"),
    "LOCAL_RESPONSE_NORMALIZATION": step(
        "LOCAL_RESPONSE_NORMALIZATION",
        **{
            "options": "LocalResponseNormalization",
            "radius": 2,
            "bias": 1,
            "alpha": 1,
            "beta": 0.5,
        },
    ),
    "ARG_MAX": step(
        "ARG_MAX", LAST, shape=SHAPE[:3], dtype=np.int32, options="ArgMax", outputType=2
    ),
    "CAST": step("CAST", dtype=np.int32),
    "GREATER": step("GREATER", OTHER, dtype=bool),
    "FLOOR_DIV": step("FLOOR_DIV", OTHER),
    "POW 2": step("POW", np.full(SHAPE, 2, np.float32)),
    "POW 3": step("POW", np.full(SHAPE, 3, np.float32)),
    "POW 0.5": step("POW", np.full(SHAPE, 0.5, np.float32)),
    "POW 1.5": step("POW", np.float32([1.5])),
    **{
        f"{kind} {side} {placing}": resize(kind, side, **{placing: True} if placing else {})
        for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
        for side in (7, 8)
        for placing in ("", "alignCorners", "halfPixelCenters")
    },
}
# As quotients, so that they arise inside the network.
ODD = {
    "nan": (0, 0),
    "inf": (1, 0),
    "-inf": (-1, 0),
    "zero": (0, 1),
    "negative": (-1.5, 1),
    "large": (1e10, 1),
    "large negative": (-1e10, 1),
}


def after_a_quotient(operation, x=X):
    net = Net()
    operation(net, net.add("DIV", net.feed(x), net.feed(np.ones_like(x)), options="Div"))
    return net


def spoil(net, odd):
    for (name, array), part in zip(net.feeds.items(), ODD[odd], strict=True):
        net.feeds[name] = array.copy()
        net.feeds[name][0, 1, 2, 3] = part


@pytest.mark.parametrize("name", STEPS)
def test_ordinary_values_agree_with_litert_and_odd_ones_never_become_plausible(name):
    positive = name in ("LOG", "POW 0.5", "POW 1.5", "RSQRT", "SQRT")
    net = after_a_quotient(STEPS[name], np.abs(X) if positive else X)
    with hal.load(net.content(), "armnn") as session:
        (got,) = session.run(net.feeds).values()
        np.testing.assert_allclose(got, net.expected(), rtol=1e-4, atol=1e-4)
        # LiteRT keeps a running sum for that one, which a large value ruins.
        for odd in [odd for odd in ODD if not ("large" in odd and name.startswith("LOCAL"))]:
            spoil(net, odd)
            try:
                (got,) = session.run(net.feeds).values()
            except hal.InputError:
                continue
            # Winograd's method spreads a large value's rounding, or a NaN, over a whole tile.
            slack = 1e5 if "large" in odd and "CONV" in name else 1e-4
            right = np.isclose(got, net.expected(), rtol=1e-4, atol=slack, equal_nan=True)
            assert (right | (~np.isfinite(got) & ("inf" in odd or odd == "nan"))).all(), odd
            assert odd != "nan" or np.isnan(got).any()


@pytest.mark.parametrize("name", ["RELU", "CONV_2D+1", "MAX_POOL_2D", "ARG_MAX"])
def test_a_nan_that_would_be_hidden_is_an_error_that_names_the_node(name):
    net = after_a_quotient(STEPS[name])
    spoil(net, "nan")
    with pytest.raises(hal.InputError, match=rf"NaN.* node 't\d+' \({name.split('+')[0]}\)"):
        run(net)


def test_a_nan_made_inside_an_operator_with_a_fused_relu_is_an_error():
    net = Net()
    net.add("DIV", net.feed(X * 0), X * 0, options="Div", **fused(RELU))
    with pytest.raises(hal.InputError, match="NaN"):
        run(net)


def test_a_nan_in_a_constant_that_would_be_hidden_is_refused():
    with pytest.raises(hal.UnsupportedError, match=r"NaN.*MAXIMUM"):
        run(after_a_quotient(step("MAXIMUM", X * np.nan)))


def test_a_mask_of_minus_infinity_may_go_into_a_softmax():
    net = after_a_quotient(STEPS["SOFTMAX"])
    spoil(net, "-inf")
    np.testing.assert_allclose(run(net), net.expected(), atol=1e-6)


def test_a_fused_activation_that_the_parser_overlooks_takes_effect():
    net = after_a_quotient(spread(RELU))
    np.testing.assert_allclose(run(net), np.maximum(run(after_a_quotient(spread(0))), 0), atol=1e-5)


def test_an_option_that_the_parser_overlooks_is_refused_in_an_integer_model():
    net = Net()
    fields = {"shape": (1, 8, 8, 8), "options": "ResizeBilinear", "halfPixelCenters": True}
    net.add("RESIZE_BILINEAR", net.feed(np.int8(X)), np.int32([8, 8]), dtype=np.int8, **fields)
    for tensor in net.graph.tensors[::2]:
        tensor.quantization = schema.QuantizationParametersT(scale=[1.0], zeroPoint=[0])
    with pytest.raises(hal.UnsupportedError, match="half_pixel_centers"):
        run(net)


def lookup(kind, indices, computed):
    net, table = Net(), random(5, 3)
    places = net.feed(np.int32(indices))
    if computed:
        places = net.add("ADD", places, np.int32(indices) * 0, dtype=np.int32, options="Add")
    if kind == "GATHER":
        net.add(kind, table, places, shape=(len(indices), 3), options="Gather")
    else:
        net.add(kind, table, places, shape=(len(indices),))
    return net


@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ("GATHER", [0, 4], [0, 5]),
        ("GATHER", [0, 4], [-1, 0]),
        ("GATHER_ND", [[4, 2], [0, 0]], [[0, 3], [0, 0]]),
    ],
)
def test_an_index_out_of_range_is_an_error(kind, good, bad, computed):
    net = lookup(kind, good, computed)
    np.testing.assert_array_equal(run(net), net.expected())
    with pytest.raises(hal.InputError, match="index"):
        run(lookup(kind, bad, computed))


@pytest.mark.parametrize(("kind", "a", "b"), [("MUL", 4097, 4097), ("FLOOR_DIV", -7, 2)])
def test_integers_that_would_come_out_wrong_are_an_error(kind, a, b):
    net, fields = Net(), {"dtype": np.int32, "options": kind.title().replace("_", "")}
    result = net.add(kind, net.feed(np.int32([a])), np.int32([b]), **fields)
    net.add("CAST", result)
    with pytest.raises(hal.InputError, match=kind):
        run(net)


@pytest.mark.parametrize("first", ["CAST", "MUL"])
def test_fp16_overflow_is_an_error_even_if_the_result_would_fit(first):
    net = Net()
    if first == "CAST":
        large = net.add("CAST", net.feed(np.int32([70000])))
    else:
        large = net.add("MUL", net.feed(np.float32([700])), np.float32([100]), options="Mul")
    net.add("MUL", large, np.float32([1e-3]), options="Mul")
    assert run(net) == pytest.approx(70)
    with pytest.raises(hal.InputError, match=f"{first}.* overflows fp16"):
        run(net, cpu_fp16=True)


@pytest.mark.parametrize("fp16", [False, True])
def test_weights_stored_in_fp16_may_be_watched_too(fp16):
    net = Net()
    weights, slope = (
        net.add("DEQUANTIZE", random(*s).astype("f2")) for s in [(8, 1, 1, 8), (1, 1, 8)]
    )
    y = net.add(
        "CONV_2D", net.feed(X), weights, random(8), options="Conv2D", **ONES, **fused(RELU6)
    )
    net.add("PRELU", net.add("SUB", y, OTHER, options="Sub"), slope)
    np.testing.assert_allclose(run(net, cpu_fp16=fp16), net.expected(), atol=0.03 if fp16 else 1e-5)


def test_a_damaged_file_gives_an_error_of_hals_own_or_a_result():
    content = after_a_quotient(step("ADD", X[0, 0, 0], options="Add", **fused(RELU))).content()
    choices, refused = np.random.default_rng(0), 0
    for _ in range(60):
        damaged = bytearray(content)
        damaged[choices.integers(8, len(content))] ^= 1 << int(choices.integers(8))
        try:
            hal.load(bytes(damaged), "armnn").close()
        except hal.Error:
            refused += 1
    assert 0 < refused < 60


def test_weights_that_are_stored_after_the_tables():
    net = Net()
    net.add("ADD", net.feed(X), OTHER)
    buffer = net.model.buffers[-1]
    buffer.data, buffer.offset, buffer.size = None, 4096, OTHER.nbytes
    with hal.load(net.content().ljust(4096, b"\0") + OTHER.tobytes(), "armnn") as session:
        (result,) = session.run(net.feeds).values()
    np.testing.assert_array_equal(result, X + OTHER)
