"""Quantised models are computed as written, with the optimiser and without."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import graphs
import hal
from hal_onnxruntime import suspects

ONE = np.float32(1)


def run(model, feeds, level="all", **context):
    options = {"onnxruntime": {"graph_optimization_level": level}}
    with hal.load(model, context=hal.Context(verify=False, options=options, **context)) as session:
        return session.run(feeds)["y"]


def assert_gives(model, expected=None, **feeds):
    if expected is None:
        (expected,) = ReferenceEvaluator(model).run(None, feeds)
    for level in ("disable", "all"):
        np.testing.assert_allclose(run(model, feeds, level), expected, rtol=1e-5, err_msg=level)


@pytest.fixture(autouse=True)
def without_vnni(monkeypatch):
    """So that the changed models are tried on every CPU."""
    monkeypatch.setattr(suspects, "int8_sums_saturate", lambda: True)


def large(*shape, dtype=np.int8):
    top = np.iinfo(dtype).max
    return np.random.default_rng(0).integers(top - 20, top, shape, dtype, endpoint=True)


def microsoft(text, **weights):
    model = graphs.model(text, **weights)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


@pytest.mark.parametrize("given", [False, True], ids=["stored", "given"])
@pytest.mark.parametrize(
    ("node", "first", "second", "result"),
    [
        ("MatMulInteger(x, w)", "uint8", "int8", "int32"),
        ("MatMulInteger(x, w, zero, w_zero)", "uint8", "int8", "int32"),
        ("MatMulInteger(x, w)", "int8", "int8", "int32"),
        ("ConvInteger(x, w)", "uint8", "int8", "int32"),
        ("ConvInteger(x, w, zero)", "int8", "uint8", "int32"),
        ("QLinearMatMul(x, one, zero, w, one, w_zero, step, zero)", "uint8", "int8", "uint8"),
        ("QLinearMatMul(x, one, zero, w, one, w_zero, step, zero)", "int8", "int8", "int8"),
        ("QLinearConv(x, one, zero, w, one, w_zero, step, zero)", "uint8", "int8", "uint8"),
    ],
)
def test_integer_operators(node, first, second, result, given):
    shape = [8, 8, 1, 1] if "Conv" in node else [8, 8]
    feeds = {"x": large(*shape, dtype=first)}
    weights = {"zero": np.array(3, first), "w_zero": np.array(-2).astype(second)}
    (feeds if given else weights)["w"] = large(*shape, dtype=second)
    inputs = f"{first}{shape} x" + f", {second}{shape} w" * given
    text = f"({inputs}) => ({result}{shape} y) {{ y = {node} }}"
    for opset in (10, 21):
        assert_gives(graphs.model(text, opset, one=ONE, step=np.float32(2048), **weights), **feeds)


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, steps)",
        "q = Cast <to = 2> (x) \n y = com.microsoft.MatMulIntegerToFloat(q, w, one, steps)",
        "q = Cast <to = 2> (x) \n y = com.microsoft.QGemm(q, one, zero, w, steps, zeros)",
        """q, step, middle = DynamicQuantizeLinear(x) \n sums = MatMulInteger(q, w, middle)
           both = Mul(step, steps) \n floats = Cast <to = 1> (sums) \n y = Mul(floats, both)""",
    ],
)
def test_products_that_give_floats(body):
    x, w, steps = np.full((2, 8), 255, np.float32), large(8, 4), np.float32([1, 2, 3, 4])
    model = microsoft(
        f"(float[2, 8] x) => (float[2, 4] y) {{ {body} }}",
        **{"w": w, "steps": steps, "one": ONE, "zero": np.uint8(0), "zeros": np.zeros(4, np.int8)},
    )
    assert_gives(model, x @ w * steps, x=x)


def test_quantised_attention():
    """With one token, the result is its value."""
    x, w = large(1, 1, 8, dtype=np.uint8), large(8, 24)
    model = microsoft(
        "(uint8[1, 1, 8] x) => (float[1, 1, 8] y)"
        "{ y = com.microsoft.QAttention <num_heads = 1> (x, w, bias, one, one) }",
        **{"w": w, "bias": np.zeros(24, np.float32), "one": ONE},
    )
    assert_gives(model, x.astype(float) @ w[:, 16:], x=x)


def test_quantised_lstm():
    x, w, step = np.ones((1, 1, 8), np.float32), large(1, 8, 8), np.float32([0.001])
    model = microsoft(
        """(float[1, 1, 8] x) => (float[1, 1, 1, 2] y) {
            y = com.microsoft.DynamicQuantizeLSTM <hidden_size = 2> (
                x, w, r, "", "", "", "", "", step, zero, step, zero) }""",
        **{"w": w, "r": np.ones((1, 2, 8), np.int8), "step": step, "zero": np.int8([0])},
    )
    entry, output, _, cell = (x @ w * step).reshape(4, 1, 1, 1, 2)
    expected = np.tanh(np.tanh(cell) / (1 + np.exp(-entry))) / (1 + np.exp(-output))
    assert_gives(model, expected, x=x)


SECOND_OPERANDS = {
    "no zero point": "b = DequantizeLinear(w, one)",
    "per channel": "b = DequantizeLinear(w, ones)",
    "transposed": "d = DequantizeLinear(w, one, w_zero) \n b = Transpose(d)",
    "float weights": "r = QuantizeLinear(f, one, w_zero) \n b = DequantizeLinear(r, one, w_zero)",
    "activations": "r = QuantizeLinear(x, one, w_zero) \n b = DequantizeLinear(r, one, w_zero)",
}


@pytest.mark.parametrize("zero", [np.uint8(0), np.int8(-128)])
@pytest.mark.parametrize("operator", ["MatMul", "Gemm"])
@pytest.mark.parametrize("second", SECOND_OPERANDS)
def test_qdq_products(second, operator, zero):
    model = graphs.model(
        f"""(float[8, 8] x) => (float[8, 8] y) {{
            q = QuantizeLinear(x, one, zero) \n a = DequantizeLinear(q, one, zero)
            {SECOND_OPERANDS[second]} \n y = {operator}(a, b) }}""",
        **{"w": large(8, 8), "f": large(8, 8).astype(np.float32), "w_zero": np.int8(0)},
        **{"one": ONE, "ones": np.ones(8, np.float32), "zero": zero},
    )
    assert_gives(model, x=large(8, 8, dtype=np.uint8).astype(np.float32))


def test_products_in_a_branch_and_a_function_share_weights_with_another_reader():
    model = graphs.model(
        """(uint8[8, 8] x, bool c) => (int32[8, 8] y) {
            sums = If (c) <
                then_branch = yes () => (int32[8, 8] a) { a = MatMulInteger(x, w) },
                else_branch = no () => (int32[8, 8] b) { b = own.Product(x, w) } >
            wide = Cast <to = 6> (w) \n y = Add(sums, wide) }""",
        w=(w := large(8, 8)),
    )
    model.opset_import.add(domain="own", version=1)
    header = '<domain: "own", opset_import: ["": 21]>'
    model.functions.append(
        onnx.parser.parse_function(header + "Product (a, b) => (c) { c = MatMulInteger(a, b) }")
    )
    x = large(8, 8, dtype=np.uint8)
    for choice in (True, False):
        assert_gives(model, x.astype(int) @ w + w, x=x, c=np.array(choice))


def product(w):
    return graphs.model("(uint8[8, 8] x) => (int32[8, 8] y) { y = MatMulInteger(x, w) }", w=w)


def test_weights_in_external_data(tmp_path):
    x, w, path = large(8, 8, dtype=np.uint8), large(8, 8), tmp_path / "model.onnx"
    onnx.save(product(w), path, save_as_external_data=True, size_threshold=0)
    assert_gives(path, x.astype(int) @ w, x=x)


@pytest.mark.parametrize(
    ("largest", "fast_math", "stored"),
    [(64, False, "int8"), (65, False, "uint8"), (65, True, "int8")],
)
def test_the_quicker_kernels_stay_where_they_may(largest, fast_math, stored, tmp_path):
    context = hal.Context(cache_dir=tmp_path, fast_math=fast_math)
    with hal.load(product(np.full((8, 8), largest, np.int8)), context=context) as session:
        assert ("saturate" in session.report["fast_math"].reason) == fast_math
    (copy,) = tmp_path.rglob("optimised.onnx")
    assert onnx.numpy_helper.to_array(onnx.load(copy).graph.initializer[0]).dtype == stored


@pytest.mark.parametrize("operator", ["MatMul", "Gemm"])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize(
    ("layout", "shape"),
    [("axis = 0, block_size = 32", (1, 2)), ("axis = 1", (2,)), ("axis = 0", ())],
)
def test_activations_are_not_rounded_for_quantised_weights(
    layout, shape, dtype, operator, tmp_path
):
    model = graphs.model(
        f"""(float[1, 32] x) => (float[1, 2] y) {{
            b = DequantizeLinear <{layout}> (w, step) \n y = {operator}(x, b) }}""",
        w=np.array([[0, 0]] + [[1, 2]] * 31, dtype),
        step=np.ones(shape, np.float32),
    )
    x = np.float32([[1000] + [1] * 31])
    for cache_dir in (None, tmp_path):
        assert run(model, x, cache_dir=cache_dir).tolist() == [[31, 62]]


BETWEEN_PAIRS = {
    "float weights": "r = Conv(a, floats)",
    "an overhanging average": """r = AveragePool <
        kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, count_include_pad = 1> (a)""",
    "a scale for each input channel": "b = DequantizeLinear(w, steps) \n r = Conv(a, b)",
    "a bias of its own scale": """flat = Reshape(q, rows) \n m = DequantizeLinear(flat, one, zero)
        b = DequantizeLinear(square, one) \n c = DequantizeLinear(bias, ten)
        r = Gemm(m, b, c)""",
}


@pytest.mark.parametrize("kind", BETWEEN_PAIRS)
def test_a_node_that_would_be_fused_wrongly(kind):
    model = graphs.model(
        f"""(float[1, 2, 4, 4] x) => (float[] y) {{
            q = QuantizeLinear(x, one, zero) \n a = DequantizeLinear(q, one, zero)
            {BETWEEN_PAIRS[kind]}
            u = QuantizeLinear(r, one, zero) \n y = DequantizeLinear(u, one, zero) }}""",
        **{"one": ONE, "ten": 10 * ONE, "zero": np.uint8(0), "steps": np.float32([1, 3])},
        floats=np.float32([[-1000, -1000], [1, 2]]).reshape(2, 2, 1, 1),
        **{"w": np.ones((2, 2, 1, 1), np.int8), "square": np.ones((2, 2), np.int8)},
        **{"bias": np.int32([1, 2]), "rows": [16, 2]},
    )
    x = np.arange(32, dtype=np.float32).reshape(1, 2, 4, 4) + 9
    np.testing.assert_array_equal(run(model, x), run(model, x, "disable"))


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("dtype", ["int8", "int32"])
def test_negative_values_without_a_zero_point_survive_a_reshape(dtype, opset):
    text = "{ d = DequantizeLinear(x, one) \n y = Reshape(d, column) }"
    model = graphs.model(f"({dtype}[2] x) => (float[2, 1] y) {text}", opset, one=ONE, column=[2, 1])
    assert_gives(model, [[-30], [5]], x=np.array([-30, 5], dtype))
