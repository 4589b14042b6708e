"""Where models live, the cached copy, and what the environment may not change."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphs
import hal
from hal_onnxruntime import preparing, source

WIDTH = 64
X = graphs.random(2, WIDTH)


def save(folder, opset=21, seed=0, name="model.onnx"):
    folder.mkdir(parents=True, exist_ok=True)
    model = graphs.mlp(WIDTH, seed)
    model.opset_import[0].version = opset
    weights = model.graph.initializer[0]
    (folder / "weights.data").write_bytes(weights.raw_data)
    onnx.external_data_helper.set_external_data(weights, "weights.data")
    weights.ClearField("raw_data")
    (folder / name).write_bytes(model.SerializeToString())
    return folder / name


def assert_right(session):
    np.testing.assert_allclose(session.run(X)["y"], graphs.mlp_result(X), atol=1e-4)


def as_in_a_hub_cache(root, opset):
    snapshot = save(root / "snapshot", opset).parent
    (root / "blobs").mkdir()
    for index, file in enumerate(list(snapshot.iterdir())):
        file.rename(root / "blobs" / str(index))
        file.symlink_to(f"../blobs/{index}")
    return snapshot / "model.onnx"


def linked_from_elsewhere(root, opset):
    (root / "link.onnx").symlink_to(save(root / "real", opset))
    return root / "link.onnx"


LAYOUTS = {
    "hub cache": as_in_a_hub_cache,
    "link": linked_from_elsewhere,
    "not UTF-8": lambda root, opset: save(root / os.fsdecode(b"\xff \xe7\x8c\xab"), opset),
    "extension of another format": lambda root, opset: save(root, opset, name="model.ort"),
}


@pytest.fixture
def every_model_is_large(monkeypatch):
    for module in (preparing, source):
        monkeypatch.setattr(module, "LARGEST_COPIED", 0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("opset", [21, onnx.defs.onnx_opset_version()])
@pytest.mark.parametrize("way", ["cached", "uncached", "large"])
def test_external_data(layout, opset, way, tmp_path, request):
    if way == "large":
        request.getfixturevalue("every_model_is_large")
    path = LAYOUTS[layout](tmp_path, opset)
    cache = tmp_path / os.fsdecode(b"cache\xfe")
    context = hal.Context(cache=False) if way == "uncached" else hal.Context(cache_dir=cache)
    for _ in range(2):
        with hal.load(path, context=context) as session:
            assert_right(session)
    assert bool(list(cache.glob("*/optimised.onnx"))) == (way == "cached")


@pytest.mark.usefixtures("every_model_is_large")
def test_a_large_changed_model_maps_its_weights_wherever_links_lead(tmp_path):
    newest, context = onnx.defs.onnx_opset_version(), hal.Context(cache_dir=tmp_path / "cache")
    paths = [layout(tmp_path / name, newest) for name, layout in LAYOUTS.items()]
    for path in paths:  # They have the same digest.
        with hal.load(path, context=context) as session:
            assert_right(session)
            weights = (path.resolve().parent, path.parent)
            weights = next(f / "weights.data" for f in weights if (f / "weights.data").exists())
            overwrite_in_place(weights)
            with pytest.raises(hal.RunError, match="was written to"):
                session.run(X)


def overwrite_in_place(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    os.utime(path, (1, 1))


@pytest.mark.parametrize("cache", [True, False])
def test_overwriting_the_files_does_not_disturb_a_session(cache, tmp_path):
    # Unlike a matrix, which the runtime repacks, a table is used where it lies.
    table = graphs.random(4096, 4)
    model = graphs.model("(int64[1] i) => (float[1, 4] y) { y = Gather(w, i) }", w=table)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    with hal.load(tmp_path / "model.onnx", context=hal.Context(cache=cache)) as session:
        for file in tmp_path.iterdir():
            overwrite_in_place(file)
        np.testing.assert_array_equal(session.run([4000])["y"][0], table[4000])


@pytest.mark.usefixtures("every_model_is_large")
def test_mapped_weights_may_be_replaced_but_not_written_to(tmp_path):
    path, weights = save(tmp_path), tmp_path / "weights.data"
    with hal.load(path) as session:
        weights.unlink()
        save(tmp_path, seed=1)
        assert_right(session)
    with hal.load(path) as session:
        overwrite_in_place(weights)
        with pytest.raises(hal.RunError, match="load the model again"):
            session.run(X)


def test_a_copy_that_cannot_be_saved_is_done_without(tmp_path):
    script = """if True:
        import resource, signal, sys, hal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))
        session = hal.load(sys.argv[1], context=hal.Context(cache_dir=sys.argv[2]))
        print(session.run([[1.0] * 64])["y"].sum())"""
    command = [sys.executable, "-B", "-c", script, save(tmp_path), tmp_path / "cache"]
    total = float(subprocess.check_output(command))
    assert total == pytest.approx(graphs.mlp_result(np.ones((1, WIDTH))).sum(), rel=1e-4)
    assert not list(tmp_path.glob("cache/*/weights.bin"))


@pytest.mark.parametrize("opset", [21, onnx.defs.onnx_opset_version()])
def test_a_warm_load_imports_no_graph_library(opset, tmp_path):
    path = save(tmp_path, opset)
    with hal.load(path) as session:
        session.run([[2.0] * 64])
    script = (
        "import sys, hal; hal.load(sys.argv[1]).run([[1.0] * 64]);"
        "print([name for name in ('onnx', 'onnx_ir') if name in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_an_ordinary_model_is_parsed_only_to_describe_it(monkeypatch):
    monkeypatch.delattr(hal.model.Model, "proto")
    with hal.load(graphs.mlp(WIDTH)) as session:
        assert_right(session)


@pytest.mark.filterwarnings("ignore:.*enable_profiling")
@pytest.mark.parametrize("value", ["1", "true"])
def test_the_environment_cannot_hand_the_settings_to_the_model(value, tmp_path, monkeypatch, capfd):
    model = graphs.mlp(WIDTH)
    settings = {"session_options": {"enable_profiling": 1, "intra_op_num_threads": 9}}
    model.metadata_props.add(key="ort_config", value=json.dumps(settings))
    hal.load(model).close()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", value)
    before = set(os.listdir("/proc/self/task"))
    with hal.load(model, context=hal.Context(threads=3)) as session:
        assert len(set(os.listdir("/proc/self/task")) - before) == 2
        assert_right(session)
    assert not list(tmp_path.iterdir())
    assert os.environ["ORT_LOAD_CONFIG_FROM_MODEL"] == value
    assert capfd.readouterr() == ("", "")


def test_equal_constants_of_ir_version_3_do_not_become_inputs(tmp_path):
    text = "(float[4] x, float[1] a, float[1] b) => (float[4] y) { s = Add(x, a) y = Mul(s, b) }"
    model = graphs.model(text, opset=9, a=np.float32([2]), b=np.float32([2]))
    model.ir_version = 3
    with hal.load(model, context=hal.Context(cache_dir=tmp_path)) as session:
        assert (session.run(np.ones(4, np.float32))["y"] == 6).all()
