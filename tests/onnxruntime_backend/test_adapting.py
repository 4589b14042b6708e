"""Models that the runtime refuses or miscomputes when used directly."""

import itertools

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import graphs
import hal

NEWEST = onnx.defs.onnx_opset_version()


def newest(text, **weights):
    model = graphs.model(text, NEWEST, **weights)
    model.ir_version = onnx.IR_VERSION
    return model


def assert_as_defined(model, **feeds):
    expected = ReferenceEvaluator(model).run(None, feeds)
    with hal.load(model) as session:
        for actual, wanted in zip(session.run(feeds).values(), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ((2, 4), "y = Gemm <transB = 1> (x, w)"),
        ((3, 2, 4), "y = Gemm <alpha = 2.0> (x, w)"),
        ((2, 4), "q = QuantizeLinear(x, s) \n d = DequantizeLinear(q, s) \n y = Gemm(d, w)"),
        ((2, 4), "y = MeanVarianceNormalization <axes = [1], epsilon = 0.5> (x)"),
        ((2, 4), "y = GeGLU(x, x)"),
    ],
)
def test_the_newest_opset_works(shape, body):
    model = newest(
        f"(float{list(shape)} x) => (float{list(shape)} y) {{ {body} }}",
        w=graphs.random(4, 4, seed=1),
        s=np.float32(0.05),
    )
    assert_as_defined(model, x=graphs.random(*shape))


def test_the_newest_opset_works_in_functions_and_subgraphs():
    model = newest(
        """(float[1, 2, 4] x, bool c) => (float[1, 2, 4] y) { y = If (c) <
            then_branch = yes () => (float[1, 2, 4] a) { a = own.Linear(x, w) },
            else_branch = no () => (float[1, 2, 4] b) { b = Neg(x) } > }""",
        w=graphs.random(4, 4, seed=1),
    )
    model.opset_import.add(domain="own", version=1)
    header = f'<domain: "own", opset_import: ["": {NEWEST}]>'
    model.functions.append(
        onnx.parser.parse_function(header + "Linear (a, b) => (c) { c = Gemm(a, b) }")
    )
    assert_as_defined(model, x=graphs.random(1, 2, 4), c=np.array(True))


def test_a_default_that_changed_is_not_lost_with_the_opset():
    with hal.load(
        newest("(int32 size) => (float[n] y) { y = HammingWindow <periodic = 0> (size) }")
    ) as session:
        np.testing.assert_allclose(session.run(9)["y"], np.hamming(9), atol=1e-4)


def test_a_very_old_opset_works():
    model = graphs.model("(float[2] x) => (float[2] y) { s = Add(x, x) \n y = Mul(s, x) }", 6)
    with hal.load(model) as session:
        assert session.run([1, 3])["y"].tolist() == [2, 18]


@pytest.mark.parametrize("cached", [False, True])
def test_all_unsupported_nodes_are_named_at_once(cached, tmp_path):
    model = newest(
        """(float[2] x, int64[2] i) => (float[2] y, float[2] z, float[2] fine) {
            y = ScatterElements <reduction = "mean"> (x, i, x)
            fine = Relu(x)
            [mine] z = own.Secret(x) }"""
    )
    model.opset_import.add(domain="own", version=1)
    with pytest.raises(hal.UnsupportedError, match="'mine'") as caught:
        hal.load(model, context=hal.Context(cache_dir=tmp_path if cached else None))
    named = [(refusal.node, refusal.op_type) for refusal in caught.value.refusals]
    assert named == [("ScatterElements_0", "ScatterElements"), ("mine", "Secret")]


def test_a_type_without_a_kernel_is_unsupported():
    model = graphs.model("(int16[2] x) => (int16[2] y) { [largest] y = Max(x, x) }")
    with pytest.raises(hal.UnsupportedError, match=r"Max \('largest'\)"):
        hal.load(model)


@pytest.mark.parametrize(("opset", "ir_version"), [(NEWEST + 1, 10), (21, onnx.IR_VERSION + 1)])
def test_versions_that_nothing_here_knows_are_unsupported(opset, ir_version):
    model = graphs.model("(float[2] x) => (float[2] y) { y = Relu(x) }", opset)
    model.ir_version = ir_version
    with pytest.raises(hal.UnsupportedError, match="upgrade"):
        hal.load(model)


@pytest.mark.parametrize("opset", [21, NEWEST])
@pytest.mark.parametrize("body", ["y = Add(x, nowhere)", "y = Not(x)", "y = Add(x, y)"])
def test_an_invalid_model_is_a_model_error(body, opset):
    with pytest.raises(hal.ModelError):
        hal.load(graphs.model(f"(float[2] x) => (float[2] y) {{ {body} }}", opset))


def windows(x, stride, before, count, fill):
    """Of three values, two apart."""
    padded = np.concatenate([np.full(before, fill), x, np.full(9, fill)])
    return np.array([padded[start * stride :][:5:2] for start in range(count)])


@pytest.mark.parametrize(
    ("node", "fill", "reduce"),
    [
        ("MaxPool <{}> (x)", -np.inf, np.max),
        ("AveragePool <{}> (x)", np.nan, np.nanmean),
        ("AveragePool <{}, count_include_pad = 1> (x)", 0, np.mean),
        ("LpPool <{}> (x)", 0, np.linalg.norm),
        ("Conv <{}> (x, w)", 0, np.sum),
    ],
)
def test_dilated_windows_with_automatic_padding(node, fill, reduce):
    for mode, stride in itertools.product(("UPPER", "LOWER"), (1, 2, 3)):
        window = (
            f'auto_pad = "SAME_{mode}", kernel_shape = [3], dilations = [2], strides = [{stride}]'
        )
        text = f"(float[1, 1, n] x) => (float[1, 1, m] y) {{ y = {node.format(window)} }}"
        with hal.load(graphs.model(text, w=np.ones((1, 1, 3), np.float32))) as session:
            for size in (6, 7, 8):
                x, count = graphs.random(size), -(-size // stride)
                total = (count - 1) * stride + 5 - size
                before = (total + (mode == "LOWER")) // 2
                expected = reduce(windows(x, stride, before, count, fill), axis=1)
                np.testing.assert_allclose(
                    session.run(x[None, None])["y"][0, 0], expected, atol=1e-5
                )


@pytest.mark.parametrize(("size", "stride", "count"), [(8, 2, 3), (7, 2, 2), (9, 3, 3), (6, 6, 1)])
def test_a_dilated_average_counts_what_overhangs(size, stride, count):
    window = f"kernel_shape = [3], dilations = [2], strides = [{stride}]"
    model = graphs.model(
        f"(float[1, 1, {size}] x) => (float[1, 1, m] y)"
        f"{{ y = AveragePool <{window}, ceil_mode = 1, count_include_pad = 1> (x) }}",
        opset=22,
    )
    x = graphs.random(size)
    with hal.load(model) as session:
        y = session.run(x[None, None])["y"][0, 0]
    np.testing.assert_allclose(y, windows(x, stride, 0, count, 0).mean(axis=1), atol=1e-6)


def test_masked_attention_scores_are_minus_infinity():
    model = graphs.model(
        "(float[1, 2, 3, 4] q) => (float[1, 2, 3, 4] y, float[1, 2, 3, 3] scores) {"
        'y, "", "", scores = Attention <is_causal = 1, qk_matmul_output_mode = 2> (q, q, q) }',
        opset=23,
    )
    with hal.load(model) as session:
        scores = session.run(graphs.random(1, 2, 3, 4))["scores"]
    assert (np.isneginf(scores) == ~np.tri(3, dtype=bool)).all()


def test_a_small_loss_is_not_rounded_to_zero():
    model = graphs.model(
        "(float[n, 2] x, int64[n] labels) => (float[n] y)"
        '{ y = SoftmaxCrossEntropyLoss <reduction = "none"> (x, labels) }'
    )
    gaps = np.array([-30, -1, 0, 0.1, 5, 12, 18, 40], np.float32)
    with hal.load(model) as session:
        y = session.run({"x": np.stack([gaps, 0 * gaps], 1), "labels": [0] * len(gaps)})["y"]
    np.testing.assert_allclose(y, np.log1p(np.exp(-gaps.astype(float))), rtol=1e-5)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("inverse = Div(one, start) \n y = Mul(inverse, x)", [0, 0, 0]),
        ("indices = Range(start, one, one) \n y = Gather(x, indices)", [6, 8, 4]),
    ],
)
def test_passes_that_change_values_are_left_out(body, expected):
    model = graphs.model(f"(int64[3] x, int64 start) => (int64[3] y) {{ {body} }}", one=1)
    with hal.load(model, context=hal.Context(verify=False)) as session:
        assert session.run({"x": [4, 6, 8], "start": -2})["y"].tolist() == expected


@pytest.mark.parametrize("opset", [1, 4, 5])
def test_a_model_of_an_opset_too_old_for_the_checks_still_gets_them(opset):
    text = """(float[n, 2] a, float[m, 1] b) => (float[n, 1] y) {
        joined = Concat <axis = 1> (a, b)  y = ReduceMax <axes = [1]> (joined) }"""
    feeds = {"a": np.float32([[1, 2], [3, np.nan]]), "b": np.float32([[4], [5]])}
    with hal.load(graphs.model(text, opset)) as session:
        np.testing.assert_array_equal(session.run(feeds)["y"], [[4], [np.nan]])


@pytest.mark.parametrize("opset", [1, 5])
def test_nan_is_passed_on_in_an_opset_too_old_for_the_checks(opset):
    model = graphs.model("(float[2] x) => (float[1] y) { y = ReduceMax(x) }", opset)
    with hal.load(model) as session:
        assert session.run(np.float32([1, 2]))["y"] == 2
        assert np.isnan(session.run(np.float32([1, np.nan]))["y"])
