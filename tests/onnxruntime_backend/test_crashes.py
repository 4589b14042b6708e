"""What would crash the runtime, or leave a result unset, is right or a clear error."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphs
import hal

HERE = Path(__file__).parent


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("kind", ["empty", "attributes"])
def test_every_operator(kind, sized):
    settings = {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": str(HERE.parent)}
    command = [sys.executable, HERE / "sweep.py", kind, sized("quick", "full")]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    *faults, count = done.stdout.splitlines()
    assert not faults, done.stderr[-3000:]
    assert int(count) > 500


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_einsum_of_what_the_graph_itself_emptied(dtype):
    name = dtype.removesuffix("32")
    model = graphs.model(
        f"""({name}[3, 2, 4, 5] x, bool[3] keep) => ({name}[n, 2, 4, 4] y) {{
            kept = Compress <axis = 0> (x, keep)
            y = Einsum <equation = "bhqd,bhkd->bhqk"> (kept, kept) }}"""
    )
    x = (graphs.random(3, 2, 4, 5) * 4).round().astype(dtype)
    with hal.load(model) as session:
        for keep in ([False] * 3, [True, False, True]):
            expected = np.einsum("bhqd,bhkd->bhqk", x[keep], x[keep])
            y = session.run({"x": x, "keep": keep})["y"]
            np.testing.assert_array_equal(y, expected, strict=True)


@pytest.mark.parametrize("node", ["InstanceNormalization(x, b, b)", "ConvTranspose(x, w)"])
def test_an_empty_batch_runs_and_an_empty_image_is_named(node):
    model = graphs.model(
        f"(float[n, 2, m] x) => (float[n, 2, m] y) {{ y = {node} }}",
        13,
        b=graphs.random(2),
        w=graphs.random(2, 2, 1),
    )
    with hal.load(model) as session:
        assert session.run(graphs.random(0, 2, 3))["y"].shape == (0, 2, 3)
        with pytest.raises(hal.InputError, match="takes no empty image"):
            session.run(graphs.random(1, 2, 0))


def test_instance_normalisation_of_what_the_graph_itself_emptied():
    model = graphs.model(
        """(float[3, 2, 4] x, bool[4] keep) => (float[3, 2, m] y) {
            kept = Compress <axis = 2> (x, keep)
            y = InstanceNormalization <epsilon = 0.5> (kept, b, b) }""",
        b=np.ones(2, np.float32),
    )
    x = graphs.random(3, 2, 4)
    expected = (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 0.5) + 1
    with hal.load(model) as session:
        assert session.run({"x": x, "keep": [False] * 4})["y"].shape == (3, 2, 0)
        np.testing.assert_allclose(session.run({"x": x, "keep": [True] * 4})["y"], expected, 1e-4)


@pytest.mark.parametrize("start", ["", ', "", "", state'])
def test_an_lstm_of_no_steps_runs_unless_it_would_lose_its_state(start):
    model = graphs.model(
        f"""(float[t, 1, 2] x) => (float[t, 2, 1, 2] y, float[2, 1, 2] h, float[2, 1, 2] c) {{
            y, h, c = LSTM <hidden_size = 2, direction = "bidirectional"> (x, w, w{start}) }}""",
        w=graphs.random(2, 8, 2),
        state=graphs.random(2, 1, 2),
    )
    with hal.load(model) as session:
        assert session.run(graphs.random(3, 1, 2))["h"].all()
        if start:
            with pytest.raises(hal.InputError, match="LSTM takes no empty input"):
                session.run(graphs.random(0, 1, 2))
        else:
            y, h, c = session.run(graphs.random(0, 1, 2)).values()
            assert (y.shape, h.any(), c.any()) == ((0, 2, 1, 2), False, False)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("stored", ["", "a", "b", "ab"])
def test_the_lowest_integer_divided_by_minus_one(dtype, stored):
    values = {"a": np.array([np.iinfo(dtype).min], dtype), "b": np.array([-1], dtype)}
    weights = {name: values.pop(name) for name in stored}
    inputs = ", ".join(f"{dtype}[1] {name}" for name in values)
    model = graphs.model(f"({inputs}) => ({dtype}[1] y) {{ y = Div(a, b) }}", **weights)
    with pytest.raises(hal.InputError, match="overflows"):
        hal.load(model).run(values)


def test_a_frame_of_no_length():
    model = graphs.model(
        '(float[1, 16, 1] x, int64 length) => (float[] y) { y = STFT(x, step, "", length) }', step=8
    )
    with hal.load(model) as session:
        assert session.run({"x": graphs.random(1, 16, 1), "length": 8})["y"].shape == (1, 2, 5, 2)
        with pytest.raises(hal.InputError, match="length 0"):
            session.run({"x": graphs.random(1, 16, 1), "length": 0})


@pytest.mark.parametrize(
    "node",
    [
        "GatherND <batch_dims = -100> (x, i)",
        "MaxPool <kernel_shape = [1, 1], strides = [0, 0]> (x)",
        "Conv <group = 0> (x, x)",
        "DepthToSpace <blocksize = 0> (x)",
        'Einsum <equation = "...i...->"> (x)',
        "RoiAlign <sampling_ratio = 4294967296> (x, x, i)",
        "TfIdfVectorizer <ngram_counts = [0], ngram_indexes = [0], pool_int64s = [1, 2]> (i)",
    ],
)
def test_an_invalid_attribute_is_a_model_error(node):
    model = graphs.model(f"(float[1, 1, 2, 2] x, int64[1] i) => (float[] y) {{ y = {node} }}")
    with pytest.raises(hal.ModelError, match=r"invalid '\w+' node"):
        hal.load(model)


def test_a_node_that_shapes_and_constants_make_safe_has_no_check(tmp_path):
    model = graphs.model(
        """(uint8[n, 2] x, float[n, 2, 3] f, int64[n] i) => (int32[] y, float[] z, int64[] j) {
            y = MatMulInteger(x, w) \n z = InstanceNormalization(f, b, b) \n j = Div(i, two) }""",
        **{"w": np.ones((2, 2), np.int8), "b": graphs.random(2), "two": 2},
    )
    hal.load(model, context=hal.Context(cache_dir=tmp_path)).close()
    (copy,) = tmp_path.rglob("optimised.onnx")
    assert len(onnx.load(copy).graph.node) == 3


@pytest.mark.parametrize("opset", [12, 21])
def test_an_einsum_whose_type_only_the_runtime_knows(opset):
    text = """(float16[n, k] x) => (float16[n, n] y) {
        a = com.microsoft.Gelu(x)  e = Einsum <equation = "ab,cb->ac"> (a, a)  y = Abs(e) }"""
    model = graphs.model(text, opset)
    model.opset_import.add(domain="com.microsoft", version=1)
    with hal.load(model) as session:
        for rows, columns in [(2, 3), (2, 0), (0, 3)]:
            y = session.run(np.full((rows, columns), 8, np.float16))["y"]
            expected = np.full((rows, rows), 64 * columns, np.float16)
            np.testing.assert_array_equal(y, expected, strict=True)
