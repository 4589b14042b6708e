"""A service that meets many input shapes stays within bounds, on disk and in memory."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import hal
from graphs import model, random
from hal.config import registry
from hal.storage.cache import Cache
from hal.storage.weights import store_weights
from hal.system.interpreter import Interpreter

W, V = random(512, 512) / 16, random(512, 512, seed=1) / 16
WEIGHT_BYTES = W.nbytes + V.nbytes
# Trilu's mask is a constant of each length, and MindSpore Lite takes it only at a fixed one.
CAUSAL = model(
    """(float[n, 512] x) => (float[n, 512] y) {
        [first] q = MatMul(x, w)
        t = Transpose(x)
        s = MatMul(q, t)
        m = Trilu<upper=0>(s)
        h = MatMul(m, x)
        [last] y = MatMul(h, v)
    }""",
    w=W,
    v=V,
)
# The driver has joined the weights into a file by the time that it removes that file's folder.
KILLED_WHILE_LOADING = """
import os, shutil
def rmtree(path, remove=shutil.rmtree):
    os.kill(os.getpid(), 9) if os.listdir(path) == ["model.ms"] else remove(path)
shutil.rmtree = rmtree
"""
OPTIONS = {"armnn": {"compute": "CpuRef"}, "openvino": {"static_shapes": True}}


def run_lengths(backend, lengths, **fields):
    options = {backend: OPTIONS.get(backend, {})}
    with hal.load(CAUSAL, backend, hal.Context(verify=False, options=options, **fields)) as session:
        for length in lengths:
            x = random(length, 512) / 8
            expected = np.tril(x @ W @ x.T) @ x @ V
            np.testing.assert_allclose(session.run(x)["y"], expected, atol=1e-3)


def disk_usage(folder):
    return sum(
        {
            path.stat().st_ino: path.stat().st_size
            for path in folder.rglob("*.*")
            if path.is_file()
        }.values()
    )


@pytest.mark.parametrize("backend", ["armnn", "mindspore-lite", "openvino"])
def test_the_weights_are_stored_once_for_all_shapes(backend, tmp_path, sized):
    lengths = range(2, sized(6, 22))
    run_lengths(backend, lengths, cache_dir=tmp_path)
    listings = list(Cache(tmp_path).listings())
    assert len(listings) > len(lengths)
    assert WEIGHT_BYTES < disk_usage(tmp_path) < 1.5 * WEIGHT_BYTES
    assert sum(listing.bytes for listing in listings) == pytest.approx(disk_usage(tmp_path), 0.01)
    for listing in listings[:-1]:  # The entry that first stored them is among these.
        shutil.rmtree(tmp_path / f"{listing.key}.hal-entry")
    run_lengths(backend, lengths[-1:], cache_dir=tmp_path)


def test_a_worker_that_is_killed_while_it_loads_leaves_no_copy_of_the_model(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(KILLED_WHILE_LOADING)
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", None)
    environment = Interpreter.full_environment
    monkeypatch.setattr(
        Interpreter, "full_environment", lambda x: environment(x) | {"PYTHONPATH": str(tmp_path)}
    )
    with pytest.raises(hal.WorkerError, match="signal 9"):
        run_lengths("mindspore-lite", [2])
    assert not list(temporary.iterdir())


def test_so_are_those_of_a_split_model(tmp_path):
    fields = {"cache_dir": tmp_path, "fallback": "onnxruntime", "force_unsupported": ["last"]}
    run_lengths("armnn", [2], **fields)
    for_one = disk_usage(tmp_path)
    run_lengths("armnn", [3, 4, 5], **fields)
    assert len(list(tmp_path.rglob("1.onnx"))) == 4
    assert disk_usage(tmp_path) - for_one < WEIGHT_BYTES / 10


def test_a_fallback_that_uses_onnx_load_gets_no_hard_links(tmp_path, monkeypatch):
    (info := tmp_path / "example-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: example\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[hal.backends]\nreference = hal_reference\n")
    for folder in (tmp_path, Path(__file__).parents[2] / "examples" / "reference-plugin"):
        monkeypatch.syspath_prepend(folder)
    fields = {"cache_dir": tmp_path / "cache", "force_unsupported": ["last"]}
    try:
        for fallback in ("onnxruntime", "reference"):
            run_lengths("armnn", [2, 3], fallback=fallback, **fields)
    finally:
        monkeypatch.undo()
        registry.names()  # It forgets the entry point.


def stored(cache, key, *contents):
    def build(folder):
        return {"places": store_weights(folder, contents)}

    entry = cache.fetch(key, build, model="m", backend="b")
    for content, (file, offset) in zip(contents, entry.record["places"], strict=True):
        assert (entry.folder / file).read_bytes()[offset:][: len(content)] == content
    entry.release()
    return entry.folder / file


def test_damaged_weights_are_not_passed_on(tmp_path):
    stored(Cache(tmp_path), "a", W.tobytes()).write_bytes(V.tobytes())
    assert stored(Cache(tmp_path), "b", W.tobytes()).stat().st_nlink == 1


def test_weights_are_stored_while_another_process_evicts_an_entry(tmp_path, monkeypatch):
    evicted, scandir = stored(Cache(tmp_path), "a", W.tobytes()).parent, os.scandir

    def evicting(path):
        if str(path) == str(evicted):
            shutil.rmtree(evicted)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", evicting)
    assert stored(Cache(tmp_path), "b", V.tobytes()).exists()
    assert not evicted.exists()


def test_one_small_tensor_in_common_keeps_no_other_models_weights(tmp_path):
    stored(Cache(tmp_path), "a", W.tobytes(), bytes(4096))
    assert stored(Cache(tmp_path), "b", bytes(4096)).stat().st_size == 4096


def test_shared_weights_count_in_full_towards_the_limit(tmp_path, monkeypatch):
    for key in "abcd":
        stored(Cache(tmp_path), key, W.tobytes(), V.tobytes())
    monkeypatch.setenv("HAL_CACHE_MB", "1")
    stored(Cache(tmp_path), "e", bytes(4096))
    assert disk_usage(tmp_path) < 1 << 20


def test_rising_lengths_leave_no_memory_behind_on_mindspore_lite(workers, sized):
    attention = model(
        """(float[1, n, 8] x) => (float[1, n, 8] y) {
            t = Transpose<perm=[0, 2, 1]>(x)
            s = MatMul(x, t)
            y = MatMul(s, x)
        }"""
    )
    with hal.load(attention, "mindspore-lite", hal.Context(verify=False, threads=1)) as session:
        (worker,) = workers()
        at_rest = worker.memory_info().rss
        for length in range(sized(2360, 1), 2401):  # The last needs 23 MB for its scores.
            x = random(1, length, 8)
            np.testing.assert_allclose(session.run(x)["y"], x @ (x.mT @ x), rtol=1e-3, atol=0.1)
            assert worker.memory_info().rss - at_rest < 250e6
