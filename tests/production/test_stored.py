"""Every kind of write, met by a kill, a full disk or a second writer."""

import contextlib
import dataclasses
import functools
import io
import itertools
import os
import resource
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphs
import hal
from hal.config import registry
from hal.model import read_model
from hal.runtime.catalogue import install
from hal.runtime.connect import private_copy
from hal.storage import files, npz
from hal.storage.cache import Cache
from hal.tuning import embedding, tuned_file
from hal.tuning.entry import Hardware, TunedEntry
from production.serving import apart, check, load, on_each, saved

WIDTH = 64
OLD, NEW, RIVAL = 1, 2, 3
_FILE_CALLS = {"open", "mkdir", "link", "rename", "replace", "unlink", "rmdir", "chmod", "fsync"}


def store_in_cache(version):
    with load(graphs.mlp(WIDTH, version), "onnxruntime", cache_dir="store", threads=1) as session:
        check(session, width=WIDTH, weights=version)


def read_cache():
    """A cache has no old and new. Its entries must be whole, and give the right answers."""
    assert "(damaged)" not in [listing.model for listing in Cache(Path("store")).listings()]
    store_in_cache(OLD)
    store_in_cache(NEW)


def write_outputs(version):
    npz.write_arrays(Path("store/outputs.npz"), {"y": np.full(10_000, version)})


def read_outputs():
    with np.load("store/outputs.npz") as outputs:
        (version,) = set(outputs["y"])
    return version


def entry(version, **changes):
    return TunedEntry.model_validate(
        {
            "model": read_model(graphs.mlp(WIDTH), Cache(None)).identity,
            "model_name": "model.onnx",
            "hardware": Hardware.here().model_dump(),
            "goal": "latency",
            "backend": "onnxruntime",
            "runtime_version": version_of_onnxruntime(),
            "context": {"threads": version},
            "options": {},
            "derived": None,
            "lossy": False,
            "candidate": "by hand",
            "speedup": 1.5,
            "budget": {},
            "accuracy": "not measured",
        }
        | changes
    )


@functools.cache
def version_of_onnxruntime():
    import onnxruntime

    return onnxruntime.__version__


def write_tuned_file(version):
    path = Path("store/tuned.json")
    model = saved(graphs.mlp(WIDTH, version), Path(), f"derived-{os.getpid()}.onnx")
    derived = tuned_file.name_derived(path, model).model_dump()
    tuned_file.update(path, lambda _: [entry(version, derived=derived, lossy=True)], model)


def read_tuned_file():
    context = hal.Context(tuned_file="store/tuned.json")
    with hal.load(graphs.mlp(WIDTH), context=context) as session:
        version = session.report["threads"].value
        check(session, width=WIDTH, weights=version)  # The entry has its own derived model.
    return version


def embed(version):
    path, source = Path("store/model.onnx"), Path(f"tuned-{os.getpid()}.json")
    if not path.exists():
        onnx.save(graphs.mlp(WIDTH), path)
    tuned_file.update(source, lambda _: [entry(version)])
    embedding.embed(read_model(path, Cache(None)), source, path)


def read_embedded():
    with hal.load(Path("store/model.onnx").read_bytes()) as session:
        check(session, width=WIDTH)
        return session.report["threads"].value


def install_fake(version):
    # Any spelling of this interpreter works, and tells the versions apart.
    folder, name = os.path.split(sys.executable)
    os.environ |= {"HAL_HOME": "store", "FAKE_PYTHON": f"{folder}{'/' * version}{name}"}
    install("fake", force=True)


def read_installed():
    interpreter = registry.plugin("fake").hook.hal_interpreter(folder=private_copy("fake"))
    return len(str(interpreter)) - len(sys.executable) + 1


@dataclasses.dataclass
class Kind:
    write: Callable
    read: Callable
    steps: int
    """CI tries every so many of the moments at which it can be killed."""


KINDS = {
    "cache": Kind(store_in_cache, read_cache, 3),
    "outputs": Kind(write_outputs, read_outputs, 1),
    "tuned file": Kind(write_tuned_file, read_tuned_file, 1),
    "embed": Kind(embed, read_embedded, 1),
    "install": Kind(install_fake, read_installed, 4),
}


def in_a_child(work):
    if child := os.fork():
        return child
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def stored():
    return sum(1 for _ in Path("store").rglob("*"))


def afresh(kind):
    shutil.rmtree("store", ignore_errors=True)
    os.mkdir("store", 0o700)
    kind.write(OLD)


def killed_at(moment, write):
    """Die just before that many calls on files, so that each state of the disk is met."""
    calls = itertools.count()

    def count(frame, event, function):
        if event == "c_call":
            writes = isinstance(getattr(function, "__self__", None), io.BufferedWriter)
            on_files = function.__name__ in _FILE_CALLS and function.__module__ == "posix"
            if (writes or on_files) and next(calls) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(count)
    write(NEW)


def an_hour_later():
    for path in Path("store").rglob(".*"):
        os.utime(path, (0, time.time() - files.ABANDONED_AFTER - 1))
    files.sweep_once.cache_clear()  # As in a new process.


def killing(name, thorough):
    kind, found = KINDS[name], set()
    afresh(kind)
    kind.write(NEW)
    tidy = stored()
    for moment in itertools.count(0, 1 if int(thorough) else kind.steps):
        afresh(kind)
        status = status_of(in_a_child(functools.partial(killed_at, moment, kind.write)))
        found.add(kind.read())
        an_hour_later()
        kind.write(NEW)
        kind.write(OLD)
        assert stored() <= tidy, f"after a kill at call {moment}: {list(Path('store').rglob('*'))}"
        if status == 0:
            break
        assert status == -signal.SIGKILL
    assert moment > 3
    assert found in ({OLD, NEW}, {None})


def with_room_for(size, write):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    try:
        write(NEW)
    except (hal.Error, OSError):
        os._exit(28)


def filling(name):
    kind, statuses = KINDS[name], []
    for size in (0, 10, 1_000, 10_000, 1_000_000):
        afresh(kind)
        before = stored()
        statuses.append(status_of(in_a_child(functools.partial(with_room_for, size, kind.write))))
        assert statuses[-1] == 0 or stored() == before
        assert kind.read() in (None, NEW if statuses[-1] == 0 else OLD)
    assert set(statuses) == ({0} if name == "cache" else {0, 28})


def racing(name, rounds):
    kind = KINDS[name]

    def write(version):
        for _ in range(int(rounds)):
            with contextlib.suppress(hal.ModelError):  # It saw the other change the model.
                kind.write(version)

    afresh(kind)
    children = [in_a_child(functools.partial(write, version)) for version in (NEW, NEW, RIVAL)]
    while os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
        if name in ("outputs", "embed", "cache"):  # The others are more than one file.
            assert kind.read() in (None, OLD, NEW, RIVAL)
    assert list(map(status_of, children)) == [0, 0, 0]
    assert kind.read() in (None, NEW, RIVAL)
    assert not list(Path("store").rglob("*partial"))


def suffering(name, thorough):
    killing(name, thorough)
    filling(name)
    racing(name, (20 if int(thorough) else 2))


@on_each("name", KINDS, always=["cache", "outputs"])
@pytest.mark.usefixtures("fake")
def test_a_kill_a_full_disk_or_a_rival_leaves_the_old_or_the_new(name, tmp_path, sized):
    environment = os.environ | {"PYTHONWARNINGS": "ignore", "TMPDIR": tmp_path}
    apart(suffering, name, sized(0, 1), cwd=tmp_path, env=environment, patience=400)
