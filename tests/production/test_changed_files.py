"""A session goes on with the model that it loaded, whatever happens to its files."""

import multiprocessing
import os
import pickle
import shutil

import numpy as np
import onnx
import pytest

import graphs
import hal
from hal.storage import snapshot
from hal.storage.cache import Cache
from production.serving import BACKENDS, check, expect, load, on_each

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")


def save(folder, seed=0, external=False):
    folder.mkdir()
    options = {"save_as_external_data": external, "location": "weights", "size_threshold": 0}
    onnx.save(graphs.mlp(seed=seed), folder / "model.onnx", **options)
    return folder / "model.onnx"


def change(path, how):
    other = save(path.parent.with_name("other"), 9, path.with_name("weights").exists()).parent
    for file in list(path.parent.iterdir()):
        before = file.stat()
        if how == "deleted":
            file.unlink()
        elif how == "replaced":
            os.replace(other / file.name, file)
        else:
            shutil.copyfile(other / file.name, file)
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def of_size(size, monkeypatch):
    for limit in {
        "small": [],
        "medium": ["MAX_IN_MEMORY"],
        "large": ["MAX_IN_MEMORY", "MAX_COPIED"],
    }[size]:
        monkeypatch.setattr(snapshot, limit, 0)


CASES = [
    f"{setup} {how} {size} {data}"
    for setup in (*BACKENDS, "isolated", "split")
    for how, size in [("deleted", "large"), ("replaced", "small"), ("overwritten", "medium")]
    for data in ("inside", "external")
]
ALWAYS = [
    "onnxruntime deleted large external",
    "isolated replaced small inside",
    "armnn overwritten medium external",
]


@on_each("case", CASES, always=ALWAYS)
def test_every_later_use_has_the_model_that_was_loaded(case, tmp_path, workers, monkeypatch):
    setup, how, size, data = case.split()
    of_size(size, monkeypatch)
    path = save(tmp_path / "model", external=data == "external")
    with load(path, setup, streams=2, cache_dir=tmp_path / "cache", verify=True) as session:
        change(path, how)
        for rows in (1, 2, 3):
            check(session, rows, rows)
        assert session.report["verify"].reason.startswith("3 of the first 3")
        for worker in workers():
            worker.kill()
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        check(session)
        expect(session.submit(x := graphs.random(1, 8)).result(), x)
        child = multiprocessing.get_context("fork").Process(target=check, args=(session, 4, 4))
        child.start()
        child.join()
        assert child.exitcode == 0
        with pickle.loads(pickle.dumps(session)) as copy:
            check(copy)


@pytest.mark.parametrize(("size", "copies"), [("small", 0), ("medium", 1), ("large", 0)])
def test_what_is_copied_before_anything_changes(size, copies, tmp_path, monkeypatch):
    of_size(size, monkeypatch)
    path = save(tmp_path / "model")
    for _ in range(2):
        load(path, "onnxruntime", cache_dir=tmp_path / "cache").close()
    assert len([*tmp_path.glob("cache/**/model.onnx")]) == copies
    assert path.stat().st_nlink == 1
    Cache(tmp_path / "cache").clear()
    assert not os.listdir(tmp_path / "cache"), "a closed session still holds its copy"


def test_an_edited_copy_shares_no_file_with_the_original(tmp_path):
    model = graphs.model(
        "(float[4] x, float[4] b, float[4] w) => (float[4] y) { y = Sum(x, b, w) }"
    )
    x = np.ones(4, np.float32)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name in "bw")
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    with load(path, "onnxruntime") as session:
        assert (session.run({"x": x, "b": 2 * x})["y"] == 4).all()
        onnx.load(path)  # It refuses external data that has a second hard link.
        (tmp_path / "weights").write_bytes(bytes(32))
        assert (session.run({"x": x, "b": 5 * x})["y"] == 7).all()


def test_a_large_model_that_is_overwritten_in_place_is_an_error(tmp_path, monkeypatch):
    of_size("large", monkeypatch)
    path = save(tmp_path / "model")
    with load(path, "onnxruntime", cache=False, verify=False) as session:
        change(path, "overwritten")
        check(session)
        with pytest.raises(hal.ModelError, match=r"model\.onnx has changed"):
            session.run(graphs.random(1, 8), options=hal.RunOptions(timeout=100))


def test_a_build_starts_again_if_a_file_changes_under_it(tmp_path):
    (path := tmp_path / "file").write_text("old")
    files = snapshot.Snapshot("file")
    files.add("", path)
    files.keep(Cache(None))

    def build(folder):
        source = files.paths()[""]
        path.write_text("new")
        (folder / source.read_text()).touch()
        return {}

    entry = Cache(None).fetch("key", files.guarded(build), model="", backend="")
    assert os.listdir(entry.folder) == ["old"]
