"""Real Dask clusters, each member in a process of its own on 127.0.0.1."""

import functools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import dask.config
import distributed
import numpy as np
import onnx
import onnxruntime
import pytest

import graphs
import hal
from hal.model import read_model
from hal.storage.cache import Cache
from hal.tools.folders import cluster as cluster_module
from hal.tools.folders import dask_worker, job, run_folder, upload
from hal.tuning import tuned_file
from hal.tuning.entry import Hardware, TunedEntry
from production.serving import eventually, names_below

MEMBER = Path(__file__).with_name("cluster_member.py")


class Member:
    def __init__(self, folder, role, *arguments, **environment):
        folder.mkdir()
        self.folder, self._log = folder, folder / "log"
        self._log.touch()
        self.process = subprocess.Popen(
            [sys.executable, MEMBER, self._log, role, *arguments],
            cwd=None if role == "hal" else folder,
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def noted(self, event):
        lines = self._log.read_text().split("\n")[:-1]
        return [value for name, value in map(json.loads, lines) if name == event]

    @property
    def address(self):
        return eventually(lambda: self.noted("address"))[0]

    def kill(self):
        self.process.kill()
        self.process.communicate()


class Cluster:
    def __init__(self, folder, **settings):
        self.folder, self.members = folder, []
        self.scheduler = self.start("scheduler", **settings)
        self.address = self.scheduler.address

    def start(self, *arguments, **environment):
        self.members.append(Member(self.folder / str(len(self.members)), *arguments, **environment))
        return self.members[-1]

    def add_worker(self, *quirks):
        return self.start("worker", self.address, ".", *quirks)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for member in self.members:
            if member.process.returncode is None:
                member.kill()
        assert {host for member in self.members for host in member.noted("host")} == {"127.0.0.1"}


@pytest.fixture
def empty(tmp_path_factory):
    """A cluster with no workers yet, for a test that harms it."""
    impatient = {
        "DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "1",
        "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "5s",  # How long it calls a dead worker.
    }
    with Cluster(tmp_path_factory.mktemp("cluster"), **impatient) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two workers, whose CPUs seem to differ."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.workers = [cluster.add_worker(), cluster.add_worker("avx_of_its_own")]
        assert all(worker.address for worker in cluster.workers)
        yield cluster


def save_with_external_data(model):
    Path("sub").mkdir(exist_ok=True)
    onnx.save(model, "m.onnx", save_as_external_data=True, location="sub/weights", size_threshold=0)


def test_a_worker_is_killed_midway_and_another_joins(empty, fill, check, sized, monkeypatch):
    monkeypatch.setattr(cluster_module, "MAX_CHUNK_FILES", 8)
    monkeypatch.setattr(upload, "PIECE_BYTES", 100)
    save_with_external_data(graphs.mlp())
    inputs = fill(sized(600, 20_000))
    Path("in/bad.npz").write_text("bad")
    victim, survivor = empty.add_worker(), empty.add_worker()
    assert victim.address != survivor.address
    late, write = [], job.OutputFolder.write

    def write_then_meddle(*arguments):
        write(*arguments)
        if not late and len(os.listdir("out")) > 150:
            # Stopped first, so that it surely dies with work in hand.
            victim.process.send_signal(signal.SIGSTOP)
            late.append(empty.add_worker())
            assert late[0].address
            killer.start()

    def kill_when_busy():
        eventually(lambda: client.processing()[victim.address] or client.has_what()[victim.address])
        victim.kill()

    def held_by_scheduler(dask_scheduler):
        return len(dask_scheduler.tasks)

    monkeypatch.setattr(job.OutputFolder, "write", write_then_meddle)
    tasks, killer = [], threading.Thread(target=kill_when_busy)
    with distributed.Client(empty.address, set_as_default=False) as client:
        done = run_folder(
            *("m.onnx", "in", "out"),
            scheduler=client,
            progress=lambda *_: tasks.append(client.run_on_scheduler(held_by_scheduler)),
        )
    killer.join()
    check(inputs)
    assert (done.written, [failure.input for failure in done.failures]) == (
        len(inputs),
        ["bad.npz"],
    )
    workers = [victim, survivor, *late]
    assert set(done.setups) == {worker.address for worker in workers}
    assert 0 < max(tasks) <= 4 * len(workers)
    for worker in workers:
        assert len(worker.noted("loaded")) == 1
        assert not any(path.startswith(os.getcwd()) for path in worker.noted("opened"))
    eventually(lambda: not any(name.endswith(".onnx") for name in names_below(survivor.folder)))


def test_the_command_runs_there_and_shares_its_outputs_with_a_local_run(pair, fill, check):
    inputs = fill(20)
    run_folder("m.onnx", "in", "out")
    inputs |= fill([f"more/{number}.npz" for number in range(30)])
    line = f"run m.onnx in -o out --max-batch 4 --tag night --json --scheduler {pair.address}"
    client = pair.start("hal", *line.split())
    said = json.loads(client.process.communicate()[0])
    assert (client.process.returncode, said["kept"], said["written"]) == (0, 20, 30)
    assert set(client.noted("host")) == {"127.0.0.1"}
    assert any("run.tag" in setup["report"] for setup in said["setups"].values())
    assert run_folder("m.onnx", "in", "out").kept == 50
    check(inputs)


def test_each_worker_picks_its_own_entry_of_the_tuned_file(pair, fill, place, monkeypatch):
    # The derived model computes something else, so an output shows which entry made it.
    monkeypatch.setattr(cluster_module, "MAX_CHUNK_FILES", 4)
    inputs, path, here = fill(200), place / "tuned.json", Hardware.here()
    entry = TunedEntry(
        model=read_model("m.onnx", Cache(None)).identity,
        hardware=here,
        goal="latency",
        backend="onnxruntime",
        runtime_version=onnxruntime.__version__,
        candidate="plain",
    )
    instructions = sorted([*here.instructions, "avx_of_its_own"])
    special = {
        "hardware": here.model_copy(update={"instructions": instructions}),
        "derived": tuned_file.name_derived(path, place / "other.onnx"),
        "candidate": "special",
    }
    entries = [entry, entry.model_copy(update=special)]
    tuned_file.update(path, lambda _: entries, place / "other.onnx")
    context = hal.Context(tuned_file=path)
    done = run_folder("m.onnx", "in", "out", None, context, scheduler=pair.address)
    for worker, candidate in zip(pair.workers, ("plain", "special"), strict=True):
        assert done.setups[worker.address].report["tuned_file"].reason.startswith(candidate)
        assert not any(path.startswith(str(place)) for path in worker.noted("opened"))
    plain, derived = (
        sum(
            np.allclose(np.load(f"out/{name}")["y"], graphs.mlp_result(x, seed), atol=1e-5)
            for name, x in inputs.items()
        )
        for seed in (0, 5)
    )
    assert (plain + derived, plain > 0, derived > 0) == (200, True, True)
    assert run_folder("m.onnx", "in", "out", None, context, scheduler=pair.address).kept == 200
    # This machine picks the plain entry, so it keeps nothing that the other one made.
    done = run_folder("m.onnx", "in", "out", None, context)
    assert (done.kept, done.written) == (plain, derived)


def test_a_workers_errors_and_warnings_reach_the_caller(pair, fill):
    fill(100)
    there = functools.partial(run_folder, inputs="in", outputs="out", scheduler=pair.address)
    with pytest.raises(hal.BackendUnavailableError, match=r"on the worker tcp:.* no gpu"):
        there("m.onnx", context=hal.Context(devices="gpu"))
    with pytest.raises(hal.InputError, match="files in a row"):
        there(graphs.mlp(width=4))
    with pytest.warns(hal.OptionWarning, match="npu_frequency") as warned:
        there("m.onnx", context=hal.Context(npu_frequency=2, options={"armnn": {"python": "x"}}))
    assert len(warned) == 1


def test_a_worker_forgets_a_silent_client_and_takes_the_model_again(pair, fill, check):
    inputs = fill(60)
    before = [len(worker.noted("loaded")) for worker in pair.workers]
    stalled = []

    def set_patience(seconds):
        from hal.tools.folders import dask_worker

        dask_worker.IDLE_SECONDS = seconds

    def stall(step, *_):
        if step == "Running" and not stalled:
            assert "m.onnx" in names_below(pair.folder)
            stalled.append(client.run(set_patience, 0))
            eventually(lambda: "m.onnx" not in names_below(pair.folder))
            client.run(set_patience, dask_worker.IDLE_SECONDS)

    with distributed.Client(pair.address, set_as_default=False) as client:
        run_folder("m.onnx", "in", "out", scheduler=client, progress=stall)
    check(inputs)
    assert sum(len(worker.noted("loaded")) for worker in pair.workers) > sum(before) + 2


def test_it_waits_for_a_worker_and_refuses_to_send_a_changed_model(empty, fill):
    fill(1)

    def meddle(step, *_):
        if step == "Waiting for a worker" and len(empty.members) == 1:
            onnx.save(graphs.mlp(seed=5), "m.onnx")
            empty.add_worker()

    with pytest.raises(hal.ModelError, match="has changed since the job began"):
        run_folder("m.onnx", "in", "out", scheduler=empty.address, progress=meddle)


def test_a_worker_that_dies_while_loading_is_replaced(empty, fill, check):
    inputs = fill(3)
    first = empty.add_worker("dies loading")
    assert first.address

    def replace_it(step, *_):
        if step == "Waiting for a worker" and empty.members[-1] is first:
            empty.add_worker()

    run_folder("m.onnx", "in", "out", scheduler=empty.address, progress=replace_it)
    assert first.noted("loaded")
    check(inputs)


@pytest.mark.full
def test_a_file_that_kills_workers_fails_alone(fake, empty, doubler, place):
    os.mkdir("in")
    for number in range(20):
        np.save(f"in/{number}.npy", np.float32([number]))

    def replace_the_dead(*_):
        if all(member.process.poll() is not None for member in empty.members[1:]):
            empty.add_worker()

    context = hal.Context(options={"fake": {"fault": "crash"}})
    done = run_folder(
        doubler, "in", "out", "fake", context, scheduler=empty.address, progress=replace_the_dead
    )
    assert [(f.input, f.error) for f in done.failures] == [("13.npy", "WorkerError")]
    assert all(np.load(f"out/{n}.npz")["y"] == 2 * n for n in range(20) if n != 13)


def test_losing_the_scheduler_is_one_error_and_the_job_resumes(empty, fill, check):
    inputs = fill(300)
    empty.add_worker()

    def kill_it(step, *_):
        if step == "Running" and empty.scheduler.process.returncode is None:
            empty.scheduler.kill()

    with (
        dask.config.set({"distributed.comm.timeouts.connect": "5s"}),
        pytest.raises(hal.WorkerError, match="scheduler was lost"),
    ):
        run_folder("m.onnx", "in", "out", scheduler=empty.address, progress=kill_it)
    assert run_folder("m.onnx", "in", "out").kept > 0
    check(inputs)


def test_a_scheduler_that_is_not_there_is_named(fill):
    fill(1)
    with socket.socket() as silent, dask.config.set({"distributed.comm.timeouts.connect": "0.3s"}):
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(hal.BackendUnavailableError, match=f"answers at {address}"):
            run_folder("m.onnx", "in", "out", scheduler=address)


@pytest.mark.parametrize(
    ("scheduler", "fields", "message"),
    [
        ("", {}, "must be an address"),
        ("inproc://a", {}, "must be an address"),
        (8786, {}, "must be an address"),
        ("127.0.0.1:1", {"tuning_mode": "update", "tuned_file": "t.json"}, "can't update it"),
    ],
)
def test_what_cannot_work_is_refused_before_dask_is_asked(
    fill, monkeypatch, scheduler, fields, message
):
    monkeypatch.setattr(distributed.Client, "__init__", lambda *_, **__: pytest.fail("connected"))
    fill(1)
    with pytest.raises(hal.ContextError, match=message):
        run_folder("m.onnx", "in", "out", None, hal.Context(**fields), scheduler=scheduler)


def test_without_dask_the_error_gives_the_command(fill, monkeypatch):
    fill(1)
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "hal.tools.folders.cluster")
    with pytest.raises(hal.BackendUnavailableError, match=r"inference-hal\[dask\]"):
        run_folder("m.onnx", "in", "out", scheduler="127.0.0.1:1")
