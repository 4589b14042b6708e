import os

import numpy as np
import psutil
import pytest

import hal
from graphs import mlp, mlp_result, model, random
from hal.runtime.remote import reuse_workers


@pytest.mark.parametrize("extension", ["ms", "mindir"])
def test_its_own_formats(load, converted, tmp_path, extension):
    path = converted(mlp(), extension).rename(tmp_path / f"模型 1.{extension.upper()}")
    for source in [path, path.read_bytes()] if extension == "ms" else [path]:
        session = load(source)
        assert [(spec.name, spec.shape) for spec in session.inputs] == [("x", (None, 8))]
        for x in (random(1, 8), random(5, 8)):
            np.testing.assert_allclose(session.run(x)["y"], mlp_result(x), atol=1e-5)
        with pytest.raises(hal.InputError, match="NaN"):
            session.run(x * np.nan)
    path.chmod(0o600)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(hal.ModelError):
        load(path)


def test_a_cache_folder_whose_name_is_not_utf8(load, tmp_path):
    x, folder = random(2, 8), tmp_path / os.fsdecode(b"caf\xe9 1")
    y = load(mlp(), cache_dir=folder).run(x)["y"]
    np.testing.assert_allclose(y, mlp_result(x), atol=1e-5)
    assert list(folder.rglob("*.ms"))


def test_odd_arrays_and_owned_outputs(load):
    session, x = load(mlp()), random(6, 8)
    first = session.run(np.asfortranarray(x))["y"]
    second = session.run((-x).astype(">f4"))["y"]
    np.testing.assert_allclose(first, mlp_result(x), atol=1e-5)
    np.testing.assert_allclose(second, mlp_result(-x), atol=1e-5)


def test_a_reshaped_input_with_two_users_survives_resizing(agrees):
    twice = model("(float[n, 4, 8, 8] x) => (float[n, 4, 8, 8] y) { a = Abs(x) y = Add(x, a) }")
    agrees(twice, *(random(batch, 4, 8, 8, seed=batch) for batch in (1, 30, 2, 90)))


def test_split_at_any_batch_size(agrees):
    halves = model(
        "(float[n, 32, 8] x) => (float[n, 16, 8] y, float[n, 16, 8] z)"
        "{ y, z = Split<axis=1, num_outputs=2>(x) }"
    )
    agrees(halves, *(random(batch, 32, 8, seed=batch) for batch in (1, 30, 2, 90)))


def test_a_failed_resize_harms_no_later_run(load):
    session = load(model("(float[n] a, float[m] b) => (float[k] y) { y = Add(a, b) }"))
    good = {"a": random(3), "b": random(3, seed=1)}
    for _ in range(2):
        np.testing.assert_array_equal(session.run(good)["y"], good["a"] + good["b"])
        with pytest.raises(hal.InputError, match="shapes"):
            session.run({"a": random(3), "b": random(4)})


@pytest.mark.parametrize(
    ("op", "count", "words"),
    [("Sinh", 1, "refused.*\n.*Sinh"), ("Where", 3, "crashed .SIG")],
)
def test_a_converter_failure_is_a_refusal(load, monkeypatch, tmp_path, op, count, words):
    from hal_mindspore_lite.dialect.table import ANY, OPERATORS, Operator

    def misspelt(w, node):
        return w.op(op, *[node.inputs[0]] * count)

    monkeypatch.setitem(OPERATORS, "Not", Operator(misspelt, ANY, ()))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(hal.UnsupportedError, match=words):
        load(model("(bool[3, 4] x) => (bool[3, 4] y) { y = Not(x) }"), cache_dir=tmp_path / "cache")
    assert os.listdir(tmp_path) == ["cache"]
    assert not [path for path in tmp_path.rglob("*") if path.suffix in (".onnx", ".ms")]


@pytest.mark.parametrize("threads", [1, 2])
def test_converting_after_a_model_was_closed(load, threads):
    """The converter's process inherits idle thread pools that have no threads."""
    wide = model(
        "(bool[300, 300] c) => (float[300, 300] y) { y = Where(c, a, b) }",
        a=random(300, 1),
        b=random(300),
    )
    with reuse_workers():
        for _ in range(2):
            with load(wide, threads=threads, load_timeout=60) as session:
                y = session.run(np.zeros((300, 300), bool))["y"]
            np.testing.assert_array_equal(y[7], random(300))


def test_the_converter_stays_out_of_the_worker(load):
    before = set(psutil.Process().children(recursive=True))
    load(mlp()).run(random(2, 8))
    assert len(set(psutil.Process().children(recursive=True)) - before) == 1


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ("n, 40, h, v", "y = Conv(x, w)"),
        ("?, 40, ?, ?", "r = Relu(x)  y = Conv(r, w)"),
        ("?, 40, ?, ?", "s = Shape(x)  r = Reshape(x, s)  y = Conv(r, w)"),
        ("?, 40, ?, ?", "t = Concat<axis=0>(x, x, x)  y = Conv(t, w)"),
    ],
)
def test_a_whole_batch_is_convolved_after_a_small_image(load, shape, body):
    text = f"(float[{shape}] x) => (float[?, ?, ?, ?] y) {{ {body} }}"
    conv = model(text, w=random(8, 40, 3, 3))
    session = load(conv, threads=2)
    with hal.load(conv, "onnxruntime") as reference:
        for batch, side in [(1, 3), (2, 3), (2, 20), (3, 4), (4, 4), (1, 20), (2, 5)]:
            x = random(batch, 40, side, side)
            np.testing.assert_allclose(session.run(x)["y"], reference.run(x)["y"], 1e-5, 1e-4)
