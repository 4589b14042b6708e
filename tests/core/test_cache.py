import errno
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import graphs
import hal
from hal.storage import files
from hal.storage.cache import Cache


def fetch(cache, key, size=1):
    def build(folder):
        (folder / "data").write_bytes(bytes(size))
        return {"key": key}

    return cache.fetch(key, build, model=key, backend="test")


def keys(cache):
    return [listing.key for listing in cache.listings()]


def test_a_model_is_converted_once_wherever_it_is(load_fake, fake, doubler, tmp_path):
    load_fake()
    moved = doubler.rename(tmp_path / "moved.onnx")
    with hal.load(moved, "fake", hal.Context(cache_dir=tmp_path / "cache")) as session:
        assert session.run([2])["y"] == 4
    assert len(fake.preparations) == 1


def test_a_model_in_memory_is_kept_only_with_a_cache_dir(fake, doubler, tmp_path, monkeypatch):
    monkeypatch.setenv("HAL_HOME", str(tmp_path / "home"))
    hal.load(doubler.read_bytes(), "fake").close()
    hal.load(doubler, "fake", hal.Context(cache=False)).close()
    assert not (tmp_path / "home").exists()
    assert not any(folder.exists() for folder in fake.preparations)
    for _ in range(2):
        hal.load(doubler.read_bytes(), "fake", hal.Context(cache_dir=tmp_path / "kept")).close()
    assert len(fake.preparations) == 3


@pytest.mark.parametrize("name", ["factor", "manifest.json"])
def test_an_entry_with_a_changed_byte_is_rebuilt(load_fake, fake, tmp_path, name):
    load_fake().close()
    for file in (tmp_path / "cache").glob(f"*/{name}"):
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)
    assert load_fake(verify=False).run([2])["y"] == 4
    assert len(fake.preparations) == 2


def test_changed_weights_miss_even_with_the_same_size_and_time(tmp_path):
    x, path, weights = graphs.random(1, 32), tmp_path / "m.onnx", tmp_path / "weights"
    for seed in (1, 5):
        weights.unlink(missing_ok=True)
        model = graphs.mlp(32, seed)
        onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
        os.utime(weights, (0, 0))
        with hal.load(path) as session:
            np.testing.assert_allclose(session.run(x)["y"], graphs.mlp_result(x, seed), atol=1e-4)


def test_a_cache_that_cannot_be_written_is_reported_and_the_model_runs(load_fake, doubler):
    with pytest.warns(hal.OptionWarning, match="cache_dir .can't write"):
        session = load_fake(cache_dir=doubler / "under a file")
    assert session.run([2])["y"] == 4


def test_eviction_takes_the_oldest_and_spares_what_is_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("HAL_CACHE_MB", "1")
    cache = Cache(tmp_path)
    in_use = fetch(cache, "in-use", 300_000)
    for age, key in enumerate(["old", "used-again"], 1):
        entry = fetch(cache, key, 300_000)
        entry.release()
        os.utime(entry.folder, (age, age))
    os.utime(in_use.folder, (0, 0))
    fetch(cache, "used-again").release()
    fetch(cache, "new", 300_000).release()
    assert sorted(keys(cache)) == ["in-use", "new", "used-again"]


def test_clearing_spares_other_files_and_removes_abandoned_ones(tmp_path):
    cache = Cache(tmp_path)
    fetch(cache, "idle").release()
    for name in ("photos", "killed.hal-partial"):
        (tmp_path / name).mkdir()
        os.utime(tmp_path / name, (0, 0))
    cache.clear()
    assert os.listdir(tmp_path) == ["photos"]


def test_a_failed_build_leaves_nothing(tmp_path):
    def build(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Cache(tmp_path).fetch("key", build, model="", backend="")
    assert os.listdir(tmp_path) == []


def test_rival_builders_end_with_one_entry(tmp_path):
    both_building = threading.Barrier(2)

    def build(folder):
        return {"builder": both_building.wait(60)}

    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(Cache(tmp_path).fetch, "k", build, model="", backend="") for _ in "ab"]
    assert jobs[0].result().record == jobs[1].result().record
    assert os.listdir(tmp_path) == ["k.hal-entry"]


def test_other_users_cannot_reach_the_cache_whatever_the_umask(tmp_path):
    previous = os.umask(0)
    try:
        entry = fetch(Cache(tmp_path / "a" / "b"), "key")
    finally:
        os.umask(previous)
    for folder in (entry.folder, *entry.folder.parents[:2]):
        assert folder.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("mode", "used"), [(0o777, False), (0o1777, True), (0o755, True)])
def test_a_folder_in_which_others_could_swap_entries_is_not_used(tmp_path, mode, used):
    fetch(Cache(tmp_path), "key").release()
    tmp_path.chmod(mode)
    cache = Cache(tmp_path)
    assert fetch(cache, "key").persistent == used
    assert ("other users can write" in cache.problem) != used


def test_another_users_folder_is_not_used(tmp_path, monkeypatch):
    if os.geteuid() == 0:
        os.chown(tmp_path, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    cache = Cache(tmp_path)
    assert not fetch(cache, "key").persistent
    assert "another user" in cache.problem


def test_an_entry_that_others_can_write_or_that_has_anothers_name_is_rebuilt(tmp_path):
    cache = Cache(tmp_path)
    fetch(cache, "one").folder.rename(tmp_path / "other.hal-entry")
    entry = fetch(cache, "other")
    assert entry.record == {"key": "other"}
    entry.folder.chmod(0o777)
    assert (fetch(cache, "other", size=2).folder / "data").read_bytes() == bytes(2)


def test_with_nowhere_to_write_the_error_says_so(tmp_path):
    def build(folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(hal.ModelError, match=r"nowhere to prepare m\.onnx.*No space left"):
        Cache(tmp_path).fetch("key", build, model="m.onnx", backend="")


def test_where_every_file_needs_a_name_old_leftovers_are_removed(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    kept = [".mine.partial", ".out.0123456789ab.partial"]
    for name, changed in zip(
        [*kept, ".out.ba9876543210.partial"], (0, time.time(), 0), strict=True
    ):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (changed, changed))
    with files.replacing(tmp_path / "out") as file:
        file.write(b"whole")
    assert sorted(os.listdir(tmp_path)) == [*kept, "out"]
    assert (tmp_path / "out").read_bytes() == b"whole"


def test_a_failed_write_names_the_file_and_a_new_one_keeps_the_old_ones_mode(tmp_path):
    with (
        pytest.raises(FileNotFoundError, match="absent/out'"),
        files.replacing(tmp_path / "absent/out"),
    ):
        pass
    (tmp_path / "out").touch()
    (tmp_path / "out").chmod(0o660)
    with files.replacing(tmp_path / "out"):
        pass
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o660
