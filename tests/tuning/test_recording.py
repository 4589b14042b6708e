"""`record_dir`. What the tuner makes of a recording is in test_search.py."""

import random
import shutil
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphs
import hal
from hal.session import recording
from hal.session.recording import Recording, model_folders


@pytest.fixture(autouse=True)
def _folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(graphs.mlp(), "m.onnx")


def load(model="m.onnx", backend=None, **fields):
    return hal.load(model, backend, hal.Context(record_dir="r", verify=False, **fields))


def run(session, numbers, rows=1):
    for number in numbers:
        session.run(np.full((rows, 8), number, np.float32))


def recorded(tmp_path):
    return sorted(int(np.load(path)["x"][0, 0]) for path in tmp_path.glob("r/*/*.npz"))


def test_each_different_input_is_kept_once_and_for_the_owner_alone(tmp_path):
    random.seed(0)
    state = random.getstate()
    with load(max_batch=4, streams=2) as session:
        run(session, [0, 1, 1, 0])
        list(session.map(np.full((1, 8), n, np.float32) for n in range(2, 9)))
    assert recorded(tmp_path) == list(range(9))
    assert random.getstate() == state
    assert all(list(np.load(path)) == ["x"] for path in tmp_path.glob("r/*/*.npz"))
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "r").glob("**/*"))


def test_a_request_that_fails_is_not_kept(tmp_path):
    text = "(int64[1, 1] x) => (float[1, 1] y) { y = Gather(table, x) }"
    with load(graphs.model(text, table=graphs.random(4))) as session:
        session.run([[3]])
        with pytest.raises(hal.InputError):
            session.run([[4]])
    assert recorded(tmp_path) == [3]


@pytest.mark.parametrize("seconds", [1, 5e-6], ids=["quick disk", "slow disk"])
def test_the_sample_is_bounded_and_covers_all_of_several_runs(tmp_path, monkeypatch, seconds):
    monkeypatch.setattr(recording, "_SECONDS_PER_REQUEST", seconds)
    for start in (0, 4000):
        with load() as session:
            run(session, range(start, start + 4000))
    numbers = recorded(tmp_path)
    assert 64 < len(numbers) <= recording.MAX_SAMPLES
    if seconds == 1:
        assert min(np.histogram(numbers, 4, (0, 8000))[0]) > 70  # Of about 125.
    assert max(numbers) > 6000


def test_bytes_are_bounded_but_a_few_large_inputs_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "MAX_BYTES", 1 << 20)
    with load() as session:
        run(session, range(30), rows=1 << 15)
    assert len(recorded(tmp_path)) == recording.FEWEST_SAMPLES


def test_forked_children_that_never_clean_up_add_to_the_same_sample(tmp_path):
    program = """if True:
        import os, signal, numpy as np, hal
        session = hal.load("m.onnx", context=hal.Context(record_dir="r", threads=1, verify=False))
        parent = os.fork()
        for number in range(10):
            session.run(np.full((1, 8), number + 10 * bool(parent), np.float32))
        if not parent:
            os._exit(0)
        os.waitpid(parent, 0)
        os.kill(os.getpid(), signal.SIGKILL)"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert recorded(tmp_path) == list(range(20))


def test_a_model_has_one_folder_with_a_copy_and_the_applications_plain_options(tmp_path):
    content = (tmp_path / "m.onnx").read_bytes()
    options = {"graph_optimization_level": "basic", "spinning": False}
    private = {"raw": {"session.disable_prepacking": 1}}
    load().close()
    load(content, "onnxruntime", threads=1, options={"onnxruntime": options | private}).close()
    (tmp_path / "m.onnx").unlink()
    (found,) = map(Recording.read, model_folders(tmp_path / "r"))
    assert (found.model.read_bytes(), found.backend) == (content, "onnxruntime")
    assert found.context == hal.Context(threads=1, options={"onnxruntime": options})


def test_external_data_is_copied_too(tmp_path):
    (tmp_path / "own").mkdir()
    onnx.save(graphs.mlp(), "own/m.onnx", save_as_external_data=True, size_threshold=0)
    load("own/m.onnx").close()
    shutil.rmtree("own")
    x = graphs.random(1, 8)
    with hal.load(Recording.read(*model_folders(tmp_path / "r")).model) as session:
        np.testing.assert_allclose(session.run(x)["y"], graphs.mlp_result(x), atol=1e-5)


def test_a_recording_that_fails_stops_and_the_application_goes_on(tmp_path):
    with load() as session:
        shutil.rmtree("r")
        with pytest.warns(hal.BackendWarning, match="has stopped") as caught:
            run(session, range(3))
        assert (len(caught), session.report["record_dir"].status) == (1, "unsupported")
    (tmp_path / "r").touch()
    with pytest.raises(hal.ContextError, match="record_dir"):
        load()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent", "absent doesn't exist"),
        ("empty", "empty has no recording"),
        ("dumps", "has dumps, but no model"),
        ("model.onnx", "name the model's samples"),
    ],
)
def test_what_is_not_a_recording_is_told_apart(tmp_path, name, cause):
    (tmp_path / "empty").mkdir()
    (tmp_path / "model.onnx").write_bytes(graphs.mlp().SerializeToString())
    with hal.load(graphs.mlp(), context=hal.Context(dump_dir=tmp_path / "dumps")) as session:
        session.run(graphs.random(1, 8))
    with pytest.raises(hal.ContextError, match=cause):
        hal.tune(tmp_path / name, output=tmp_path / "tuned.json")
