"""Disks that are full, read-only or shared with other users."""

import os
import stat
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest

import graphs
import hal
from hal.runtime.catalogue import install
from hal.storage import files
from production.serving import BACKENDS, apart, check, eventually, gone, load, on_each, saved

WIDTH = 256  # Its weights take 256 KiB.


@pytest.fixture(scope="module")
def own_mounts():
    """Starts a command with mounts of its own, which nothing else sees."""
    prefix = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    try:
        trial = [*prefix, "mount", "-t", "tmpfs", "none", "/dev/shm"]
        subprocess.run(trial, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this machine allows no private mounts, so no disk can be small or read-only")
    return prefix


def mount_disk(folder, size):
    os.makedirs(folder, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size},mode=700", "x", folder], check=True)


def make_read_only(folder):
    subprocess.run(["mount", "--bind", folder, folder], check=True)
    subprocess.run(["mount", "-o", "remount,bind,ro", folder], check=True)


def on_full_disks(model, setup, *sizes):
    for size in sizes:
        # The temporary folder is on the same disk, as it usually is.
        mount_disk(size, size)
        os.environ["TMPDIR"] = tempfile.tempdir = os.path.abspath(size)
        with warnings.catch_warnings(action="ignore"):
            session = load(model, setup, cache_dir=f"{size}/cache")
        with session:
            check(session, width=WIDTH)
            outcome = session.report["cache_dir"]
            assert outcome.status == "emulated" or "can't write" in outcome.reason
        assert not list(Path(size).rglob("*partial"))
        # Whatever was stored meanwhile is sound.
        subprocess.run(["mount", "-o", "remount,size=1g", size], check=True)
        with load(model, setup, cache_dir=f"{size}/cache") as session:
            check(session, width=WIDTH)


@on_each("setup", BACKENDS, always=["onnxruntime", "mindspore-lite"])
def test_a_full_disk_stops_no_model(setup, own_mounts, tmp_path, sized):
    sizes = sized(["100k"], ["4k", "16k", "100k", "280k", "400k", "540k", "800k"])
    model = saved(graphs.mlp(WIDTH), tmp_path)
    apart(on_full_disks, model, setup, *sizes, prefix=own_mounts, cwd=tmp_path)


def in_a_container(model, *setups):
    make_read_only(os.environ["HAL_HOME"])
    make_read_only(os.path.realpath(files.data_folder() / "runtimes"))
    make_read_only(Path.home())
    mount_disk("/dev/shm", "64m")
    for setup in setups:
        with load(model, setup, verify=False) as session:
            assert "Read-only" in session.report["cache"].reason
            x = np.arange(20_000_000 if setup != "onnxruntime" else 5, dtype=np.float32)
            assert np.array_equal(session.run(x)["y"], x + x)


def test_a_read_only_home_and_a_small_dev_shm_stop_no_model(own_mounts, tmp_path, sized):
    model = graphs.model("(float[n] x) => (float[n] y) { y = Add(x, x) }")
    model.doc_string = str(tmp_path)  # So that it isn't in the cache yet.
    setups = sized(["isolated"], ["isolated", *BACKENDS])
    apart(in_a_container, saved(model, tmp_path), *setups, prefix=own_mounts)


@pytest.fixture
def loose_umask():
    previous = os.umask(0)
    yield
    os.umask(previous)


def open_to_others(folder):
    modes = {path: path.lstat().st_mode for path in (folder, *folder.rglob("*"))}
    assert len(modes) > 3
    return [path for path, mode in modes.items() if mode & 0o022 and not stat.S_ISLNK(mode)]


@pytest.mark.usefixtures("loose_umask")
@on_each("setup", BACKENDS, always=["onnxruntime", "armnn"])
def test_a_changed_byte_in_any_file_is_noticed_and_only_we_can_change_one(setup, tmp_path):
    model, cache = saved(graphs.mlp(), tmp_path), tmp_path / "cache"
    with load(model, setup, cache_dir=cache) as session:
        check(session)
    assert not open_to_others(cache)
    changed = {}
    for entry in cache.iterdir():
        file = max(entry.iterdir(), key=lambda path: (path.suffix != ".json", path.stat().st_size))
        changed[file] = content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 0x40
        file.write_bytes(content)
    with load(model, setup, cache_dir=cache) as session:
        check(session)
    assert all(file.read_bytes() != content for file, content in changed.items())


def test_an_entry_that_changes_under_a_session_is_not_opened_again(tmp_path, workers):
    with load(saved(graphs.mlp(WIDTH), tmp_path), "isolated", cache_dir=tmp_path / "c") as session:
        (worker,) = workers()
        worker.kill()
        eventually(lambda: gone(worker))
        weights = max(tmp_path.glob("c/*/*"), key=lambda path: path.stat().st_size)
        weights.write_bytes(weights.read_bytes()[:-4000] + bytes(4000))
        with pytest.raises(hal.ModelError, match="changed"):
            check(session, width=WIDTH)


@pytest.mark.usefixtures("loose_umask", "fake")
def test_a_private_runtime_is_ours_alone_or_is_not_used(tmp_path, monkeypatch, doubler):
    monkeypatch.setenv("HAL_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    install("fake")
    assert not open_to_others(tmp_path / "home")
    hal.load(doubler, "fake").close()
    (tmp_path / "home/runtimes/fake").chmod(0o777)
    for action in (lambda: hal.load(doubler, "fake"), lambda: install("fake")):
        with pytest.raises(hal.BackendUnavailableError, match="other users can write"):
            action()
