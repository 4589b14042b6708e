"""Many of the CPU's kernels would make an ordinary number of NaN."""

import contextlib
import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphs
import hal
import published
import resnet

X = graphs.random(2, 3, 4, 18)
PLACES = [(0, 0, 0, 0), (0, 1, 2, 7), (1, 2, 3, 17)]
EXTREMES = {
    "MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)": lambda x: x.reshape(
        2, 3, 2, 2, 9, 2
    ).max((3, 5)),
    "GlobalMaxPool(x)": lambda x: x.max((2, 3), keepdims=True),
    "ReduceMax(x, last)": lambda x: x.max(3, keepdims=True),
    "ReduceMin(x, last)": lambda x: x.min(3, keepdims=True),
}


def with_nan(place, dtype=np.float32):
    x = X.astype(dtype)
    x[place] = np.nan
    return x


@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize("node", EXTREMES)
def test_extremes_pass_it_on_as_numpy_does(node, kind):
    text = f"({kind}[n, 3, 4, 18] x) => ({kind}[a, b, c, d] y) {{ y = {node} }}"
    with hal.load(graphs.model(text, last=[3])) as session:
        for place in PLACES:
            x = with_nan(place, session.inputs[0].dtype)
            np.testing.assert_array_equal(session.run(x)["y"], EXTREMES[node](x), strict=True)


@pytest.mark.parametrize(
    ("node", "kind"), [("ArgMax", "int64"), ("ArgMin", "int64"), ("Hardmax", "float")]
)
def test_choosers_refuse_it_and_take_infinities(node, kind):
    text = (
        f"(float[2, 3, 4, 18] x) => ({kind}[a, b, c, d] y) {{ [pick] y = {node} <axis = 3> (x) }}"
    )
    infinite = X.copy()
    infinite[0, 0, 0, 3:5] = np.inf, -np.inf
    with hal.load(graphs.model(text)) as session:
        y = session.run(infinite)["y"][0, 0, 0]
        assert (y.argmax() if node == "Hardmax" else y.item()) == (4 if node == "ArgMin" else 3)
        for place in PLACES:
            with pytest.raises(hal.InputError, match="NaN, which node 'pick'"):
                session.run(with_nan(place))


def test_inside_a_subgraph():
    model = graphs.model(
        """(float[2] x, bool flag) => (float[1] y) { y = If(flag) <
            then_branch = yes () => (float[1] a) { root = Sqrt(x)  a = ReduceMax(root) },
            else_branch = no () => (float[1] b) { b = ReduceSum(x) }> }"""
    )
    with hal.load(model) as session:
        assert session.run({"x": [9, 4], "flag": True})["y"] == [3]
        assert np.isnan(session.run({"x": [9, -4], "flag": True})["y"]).all()


def test_beside_an_output_of_maps():
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 1]>
        classifier (float[n, 2] x) => (int64[n, 1] label, seq(map(int64, float)) chances) {
            s = Softmax(x)  label = ArgMax <axis = 1> (s)
            chances = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 4]> (s) }"""
    )
    with hal.load(model) as session:
        assert session.run([[0, 0]])["chances"] == [{3: 0.5, 4: 0.5}]
        with pytest.raises(hal.InputError, match="NaN"):
            session.run([[0, np.nan]])


WEIGHTS = {
    "w": graphs.random(3, 3, 1, 1),
    "half": np.float32(0.5),
    "two": np.int64([2]),
    "steps": np.int64([-1, 3, 18]),
    "image": graphs.random(2, 1, 5, 5),
    "grid": np.int64([2, 3, 36, 2]),
    "whole": np.float32([[0, 0, 18, 4]] * 2),
    "both": np.int64([0, 1]),
    "bytes": np.ones((18, 4), np.int8),
    "nibbles": np.full((4, 1, 16), 0x9A, np.uint8),
    "scales": np.ones(4, np.float32),
    "zero": np.uint8(0),
    "places": np.zeros(X.shape, np.int64),
    "blank": np.zeros_like(X),
    "boxes": np.tile(np.float32([0, 0, 1, 1]), (8, 18, 1)),
    "into": graphs.random(1, 16, 18),
    "again": graphs.random(1, 16, 4),
    "yes": np.True_,
}
CONV = "c = Conv(x, w)"
TO_FLOATS = "y = Cast <to = 1> (i)"
POOL = "MaxPool <kernel_shape = [2, 2], strides = [2, 2]>"
INTEGERS = "n = Cast <to = 6> (a) b = Cast <to = 1> (n)"
BODY = f"s (float[] a) => (float[] b) {{ {INTEGERS} }}"
# The first ones pass it on by themselves, fused or not, which nothing but this test watches over.
KERNELS = [
    *(f"{CONV} y = {name}(c)" for name in ("Relu", "HardSigmoid", "Sigmoid", "Tanh", "Softmax")),
    f"{CONV} y = Clip(c, half)",
    "y = Max(half, x)",
    "y = Min(x, half)",
    "y = Sign(x)",
    "s = Reshape(x, steps) y = LSTM <hidden_size = 4> (s, into, again)",
    "y = Shrink(x)",
    f"{CONV} y = ThresholdedRelu(c)",
    f"{CONV} r = Relu(c) y = {POOL} (r)",
    f"{CONV} y = GlobalMaxPool(c)",
    f"p, i = {POOL} (x) {TO_FLOATS}",
    f"h = Cast <to = 10> (x) i = Sign(h) {TO_FLOATS}",
    f"h = Cast <to = 11> (x) i = Cast <to = 7> (h) {TO_FLOATS}",
    f"i = CastLike(x, two) {TO_FLOATS}",
    f"v, i = TopK(x, two) {TO_FLOATS}",
    f"s = Reshape(x, steps) i = NonMaxSuppression(boxes, s, two) {TO_FLOATS}",
    "g = Reshape(x, grid) y = GridSample(image, g)",
    'y = RoiAlign <mode = "max"> (x, whole, both)',
    'y = ScatterElements <reduction = "max"> (blank, places, x)',
    f"i = com.microsoft.QuantizeLinear(x, half, zero) {TO_FLOATS}",
    "y = com.microsoft.DynamicQuantizeMatMul(x, bytes, half)",
    "y = com.microsoft.MatMulNBits <K = 18, N = 4, bits = 4, block_size = 32, accuracy_level = 4> "
    "(x, nibbles, scales)",
    f"g = com.microsoft.Gelu(x) r = Neg(g) y = {POOL} (r)",
    f"g = com.microsoft.Gelu(x) r = Neg(g) i = Cast <to = 6> (r) {TO_FLOATS}",
    f"y = If(yes) <then_branch = t () => (float[] b) {{ a = Neg(x) {INTEGERS} }}, "
    "else_branch = e () => (float[] same) { same = Neg(x) }>",
    f"y = Scan <num_scan_inputs = 1, scan_output_axes = [1], body = {BODY}> (x)",
    f"l = SplitToSequence(x) m = SequenceMap <body = {BODY}> (l) "
    "y = ConcatFromSequence <axis = 0> (m)",
]


def with_own_operators(nodes, shape=X.shape):
    weights = {name: array for name, array in WEIGHTS.items() if name in nodes}
    sizes = ", ".join(map(str, shape))
    model = graphs.model(f"(float[{sizes}] x) => (float[] y) {{ {nodes} }}", **weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


@pytest.mark.parametrize("nodes", KERNELS)
def test_no_kernel_hides_it(nodes):
    with hal.load(with_own_operators(nodes)) as session:
        assert np.isfinite(session.run(X)["y"]).all()
        for place in PLACES:
            with contextlib.suppress(hal.InputError):
                assert np.isnan(session.run(with_nan(place))["y"]).any()


def test_infinity_saturates_at_a_fixed_scale_and_is_refused_for_a_computed_one():
    x = np.float32([1, np.inf])
    fixed = "q = QuantizeLinear(x, half, zero) y = DequantizeLinear(q, half, zero)"
    with hal.load(with_own_operators(fixed, [2])) as session:
        assert session.run(x)["y"].tolist() == [1, 127.5]
    computed = "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)"
    with hal.load(with_own_operators(computed, [2])) as session, pytest.raises(hal.InputError):
        session.run(x)


def test_checks_take_an_empty_batch_and_a_loop_that_never_runs():
    nodes = f"""count = Size(x) y = Loop(count, yes, x) <body = each (int64 i, bool go, float[] a)
        => (bool on, float[] b) {{ on = Identity(go) {INTEGERS} }}>"""
    for body in (nodes, f"a = Neg(x) {INTEGERS} y = Neg(b)"):
        with hal.load(with_own_operators(body, ["n", 2])) as session:
            assert session.run(np.zeros((0, 2), np.float32))["y"].shape == (0, 2)
            assert session.run([[1.5, 2]])["y"].tolist() == [[1, 2]]


@pytest.mark.parametrize("opset", [7, 8, 11])
def test_a_padded_row_in_an_old_opset(opset):
    model = graphs.model(
        """(float[2, 2] x, int64[2] real) => (int64[2] y) {
            l = Sqrt(x) i = ArgMax <axis = 1, keepdims = 0> (l) y = Mul(i, real) }""",
        opset,
    )
    with hal.load(model) as session:
        assert session.run({"x": [[1, 4], [1, -1]], "real": [1, 0]})["y"].tolist() == [1, 0]
        with pytest.raises(hal.InputError, match="NaN"):
            session.run({"x": [[1, 4], [1, -1]], "real": [0, 1]})


def test_a_cnn_has_only_its_image_checked():
    with hal.load(resnet.resnet18(width=8, side=32)) as session:
        image = graphs.random(1, 3, 32, 32)
        image[0, 1, 9, 9] = np.nan
        with pytest.raises(hal.InputError, match="'pixels' holds NaN"):
            session.run(image)


def test_a_model_with_no_such_kernel_is_not_analysed():
    code = "import sys, hal; hal.load(sys.argv[1]).close(); "
    code += "sys.exit('hal_onnxruntime.edits.pipeline' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, published.path("minilm")], check=True)


@pytest.mark.parametrize("operand", ["x", "logarithm"])
def test_nan_is_no_error_for_a_branch_that_is_not_taken(operand):
    model = graphs.model(f"""(float[n] x, float[n] other, bool c) => (int64[1] y) {{
        logarithm = Log(x)
        y = If(c) <then_branch = t () => (int64[1] a) {{ a = ArgMax({operand}) }},
                   else_branch = e () => (int64[1] b) {{ b = ArgMax(other) }}> }}""")
    feeds = {"x": np.float32([1, np.nan]), "other": np.float32([1, np.inf])}
    with hal.load(model) as session:
        assert session.run(feeds | {"c": np.array(False)})["y"] == 1
        with pytest.raises(hal.InputError, match="NaN"):
            session.run(feeds | {"c": np.array(True)})
        assert session.run(feeds | {"x": np.float32([2, 0]), "c": np.array(True)})["y"] == 0


@pytest.mark.parametrize(
    "nodes",
    [
        f"{CONV} a = {POOL} (c)",
        f"{CONV} q = QuantizeLinear(c, half) a = DequantizeLinear(q, half)",
        "n = Neg(x) q, s, z = DynamicQuantizeLinear(n) a = DequantizeLinear(q, s, z)",
    ],
)
def test_a_branch_has_no_input_checked_for_it(nodes):
    model = graphs.model(
        f"""(float[2, 3, 4, 18] x, bool go) => (float[] y) {{ y = If(go) <
            then_branch = t () => (float[] a) {{ {nodes} }},
            else_branch = e () => (float[] b) {{ b = Identity(blank) }}> }}""",
        **{name: WEIGHTS[name] for name in ("w", "half", "blank")},
    )
    with hal.load(model) as session:
        assert np.isfinite(session.run({"x": X, "go": True})["y"]).all()
        assert not session.run({"x": with_nan(PLACES[1]), "go": False})["y"].any()
        with contextlib.suppress(hal.InputError):
            assert np.isnan(session.run({"x": with_nan(PLACES[1]), "go": True})["y"]).any()


@pytest.mark.parametrize(
    ("node", "gates"), [("LSTM <", 4), ("GRU <", 3), ('RNN <activations = ["Relu"],', 1)]
)
@pytest.mark.parametrize("lengths", ["", ", lengths"])
def test_recurrent_layers_refuse_it_in_the_steps_that_they_read(node, gates, lengths):
    model = graphs.model(
        f"""(float[3, 2, 8] x, int32[2] lengths) => (float[] y) {{
            y = {node} hidden_size = 8> (x, w, w, b{lengths}) }}""",
        w=graphs.random(1, 8 * gates, 8),
        b=graphs.random(1, 16 * gates),
    )
    x = graphs.random(3, 2, 8)
    with hal.load(model) as session:
        clean = session.run({"x": x, "lengths": [3, 2]})["y"]
        x[2, 1, 5] = np.nan
        if lengths:
            np.testing.assert_array_equal(session.run({"x": x, "lengths": [3, 2]})["y"], clean)
        with pytest.raises(hal.InputError, match="NaN"):
            session.run({"x": x, "lengths": [3, 3]})


@pytest.mark.parametrize(
    ("node", "places"),
    [
        ("GridSample(x, at)", np.zeros((2, 1, 1, 2))),
        ("RoiAlign(x, at, both)", WEIGHTS["whole"]),
        ("DeformConv(x, w, at)", np.zeros((2, 2, 4, 18))),
    ],
)
def test_samplers_pass_on_that_of_the_image_and_refuse_that_of_a_place(node, places):
    model = graphs.model(
        f"(float[2, 3, 4, 18] x, float{list(places.shape)} at) => (float[] y) {{ y = {node} }}",
        **{name: WEIGHTS[name] for name in ("w", "both")},
    )
    with hal.load(model) as session:
        y = session.run({"x": with_nan((0, 1, 2, 9)), "at": np.float32(places)})["y"]
        assert np.isnan(y[0]).any()
        assert np.isfinite(y[1]).all()
        with pytest.raises(hal.InputError, match="NaN"):
            session.run({"x": X, "at": np.float32(places) * np.nan})


def test_a_box_under_the_threshold_may_be_nan():
    model = graphs.model(
        """(float[1, n, 4] boxes, float[1, 1, n] scores) => (int64[k, 3] y) {
            y = NonMaxSuppression(boxes, scores, two, half, half) }""",
        **{name: WEIGHTS[name] for name in ("two", "half")},
    )
    boxes = np.float32([[[np.nan] * 4, [0, 0, 1, 1]]])
    with hal.load(model) as session:
        assert session.run({"boxes": boxes, "scores": [[[0.5, 0.9]]]})["y"].tolist() == [[0, 0, 1]]
        assert not session.run({"boxes": boxes[:, :0], "scores": [[[]]]})["y"].size
        with pytest.raises(hal.InputError, match="NaN"):
            session.run({"boxes": boxes, "scores": [[[0.6, 0.9]]]})


def test_a_subgraph_is_guarded_in_a_model_of_ir_version_3():
    text = """(float[n, k] x, bool c) => (int64[n, 1] y) {
        y = If <then_branch = t () => (int64[n, 1] a) { a = ArgMax <axis = 1> (x) },
                else_branch = e () => (int64[n, 1] b) { b = ArgMin <axis = 1> (x) }> (c)
    }"""
    model = graphs.model(text, opset=9)
    model.ir_version = 3
    with hal.load(model) as session:
        assert session.run({"x": [[1.0, 3.0, 2.0]], "c": True})["y"] == 1
        with pytest.raises(hal.InputError, match="NaN"):
            session.run({"x": [[1.0, np.nan, 2.0]], "c": True})
