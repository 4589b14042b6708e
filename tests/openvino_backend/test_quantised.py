"""Without VNNI, OpenVINO's int8 kernels saturate in 16 bits. Its integer products round."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import graphs
import hal

QDQ = "q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) b = DequantizeLinear(w, t)"
SCALES = {"s": np.float32(1 / 255), "t": np.float32(1 / 127)}


@pytest.fixture(scope="module", autouse=True)
def without_vnni():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
        yield


def assert_right(run, text, x, **weights):
    (expected,) = ReferenceEvaluator(graphs.model(text, **weights)).run(None, {"x": x})
    exact = expected.dtype.kind != "f"
    np.testing.assert_allclose(run(text, x, **weights), expected, 0 if exact else 1e-5, 1e-6)


@pytest.mark.parametrize("zero", [np.uint8(0), np.int8(0)])
@pytest.mark.parametrize(
    ("shape", "product"),
    [
        ((16, 16), "y = MatMul(a, b)"),
        ((16, 16), "y = Gemm<transB=1>(a, b)"),
        ((16, 16), "c = Transpose(b) y = MatMul(a, c)"),
        ((16, 16), 'y = Einsum<equation="ij,ki->kj">(b, a)'),
        ((16, 16, 1, 1), "y = Conv(a, b)"),
        ((16, 16), "r = QuantizeLinear(x, t, signed) c = DequantizeLinear(r, t) y = MatMul(a, c)"),
    ],
)
def test_full_range_products_do_not_saturate(run, zero, shape, product):
    sizes = ", ".join(["n", *map(str, shape[1:])])
    text = f"(float[{sizes}] x) => (float[{sizes}] y) {{ {QDQ} {product} }}"
    weights = {"w": np.full(shape, 127, np.int8), "z": zero, "signed": np.int8(0), **SCALES}
    assert_right(run, text, np.ones(shape, np.float32), **weights)


@pytest.mark.parametrize(
    ("dtype", "shape", "node"),
    [
        ("int32", (2, 2), "MatMulInteger(x, w)"),
        ("int32", (4097, 3), "MatMulInteger(x, w, two, less)"),
        ("int32", (2, 257, 3, 3), "ConvInteger(x, w)"),
        ("uint8", (16, 16), "QLinearMatMul(x, s, two, w, t, less, out, two)"),
        ("uint8", (2, 16, 1, 1), "QLinearConv(x, s, two, w, t, less, out, two, bias)"),
    ],
)
def test_integer_products_are_exact(run, dtype, shape, node):
    x = np.full(shape if len(shape) > 2 else shape[::-1], 255, np.uint8)
    sizes = ", ".join(["n", *map(str, x.shape[1:])])
    text = f"(uint8[{sizes}] x) => ({dtype}[] y) {{ y = {node} }}"
    weights = {"two": np.uint8(2), "less": np.int8(0), "out": np.float32(0.1), **SCALES}
    bias = np.int32([90_000, -90_000])
    assert_right(run, text, x, w=np.full(shape, 127, np.int8), bias=bias, **weights)


@pytest.mark.parametrize(
    "body",
    [
        "y = Clip(a, low, high)",
        "c = AveragePool<kernel_shape=[2, 2], pads=[0, 0, 1, 1]>(a) d = Tanh(c) e = Add(d, c) "
        "r = QuantizeLinear(e, t, z) y = DequantizeLinear(r, t, z)",
        "c = Sub(a, high) y = Conv(c, b)",
        "c = Conv(a, b) y = Mul(c, c)",
        "c = Conv(a, b) r = QuantizeLinear(c, t, z) d = DequantizeLinear(r, t, z) y = Mul(d, c)",
    ],
)
def test_scales_are_not_moved_through_nodes_that_get_them_wrong(run, body):
    text = f"(float[n, 8, 2, 2] x) => (float[n, 8, 2, 2] y) {{ {QDQ} {body} }}"
    weights = {"w": np.full((8, 8, 1, 1), 3, np.int8), "s": np.float32(0.6), "t": np.float32(0.01)}
    bounds = {"low": np.float32(-0.4), "high": np.float32(1.4)}
    x = np.abs(graphs.random(1, 8, 2, 2))
    assert_right(run, text, x, z=np.uint8(37), **weights, **bounds)


def test_only_the_products_that_can_saturate_leave_int8(run, capfd):
    text = f"""(float[n, 16, 4, 4] x) => (float[n, 16, 4, 4] y) {{ {QDQ}
        [wide] c = Conv(a, b) r = QuantizeLinear(c, t, z) d = DequantizeLinear(r, t, z)
        e = DequantizeLinear(v, t) [narrow] f = Conv(d, e) y = Sigmoid(f) }}"""
    w, v = (np.full((16, 16, 1, 1), size, np.int8) for size in (127, 64))
    x = np.ones((1, 16, 4, 4), np.float32)
    run(text, x, {"verbose": True}, w=w, v=v, z=np.uint8(0), **SCALES)
    kernels = [line for line in capfd.readouterr().err.splitlines() if " Convolution " in line]
    assert [kernel.lower().endswith("8") for kernel in kernels] == [False, True]


def test_fast_math_allows_saturation_and_says_so():
    text = f"(float[n, 16] x) => (float[n, 16] y) {{ {QDQ} y = MatMul(a, b) }}"
    model = graphs.model(text, w=np.full((16, 16), 127, np.int8), z=np.uint8(0), **SCALES)
    with hal.load(model, "openvino", hal.Context(verify=False, fast_math=True)) as session:
        assert session.report["fast_math"].status == "applied"
        saturated = session.run(np.ones((1, 16), np.float32))["y"].max() < 15
        assert saturated <= ("saturate" in session.report["fast_math"].reason)


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4])
def test_quantised_weights_leave_the_activations_alone(run, dtype):
    text = "(float[n, 32] x) => (float[n, 16] y) { b = DequantizeLinear(w, t) y = MatMul(x, b) }"
    x, w = np.ones((1, 32), np.float32), np.ones((32, 16), dtype)
    x[0, 0], w[0] = 1000, 0
    assert (run(text, x, w=w, t=np.float32(1)) == 31).all()


def test_quantising_twice_rounds_twice(run):
    text = """(float[2] x) => (float[2] y) { q = QuantizeLinear(x, s) a = DequantizeLinear(q, s)
        r = QuantizeLinear(a, t) y = DequantizeLinear(r, t) }"""
    assert_right(run, text, np.float32([0.3, 0.7]), s=np.float32(1), t=np.float32(0.01))
