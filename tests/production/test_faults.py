"""Kills, Ctrl-C, timeouts and `close()`, in the middle of real work."""

import asyncio
import contextlib
import itertools
import os
import random
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import graphs
import hal
from production.serving import (
    BACKENDS,
    PATIENCE,
    check,
    command,
    computing,
    ctrl_c,
    eventually,
    gone,
    load,
    on_each,
    saved,
    say,
    says,
    started,
    succeeds,
)

WITH_WORKERS = ["isolated", *BACKENDS[1:]]
IMAGE = "(float[1, 1, h, w] x) => (float[1, 1, a, b] y)"
# Each model gives the largest value of its small input at once, and takes long over the other.
INPUTS = {"one node": (300, 4000), "many nodes": (4, 2000)}


def pooling(nodes):
    """The last node is for a fallback to run."""
    return graphs.model(f"{IMAGE} {{ {nodes} \n y = Add(p, z) }}", z=np.float32([0]))


def one_node():
    return pooling("p = MaxPool<kernel_shape=[300, 300]>(x)")


def many_nodes():
    names = ["x", *(f"t{n}" for n in range(150)), "p"]
    pool = "MaxPool<kernel_shape=[31, 31], pads=[15, 15, 15, 15]>"
    nodes = (f"{after} = {pool}({before})" for before, after in itertools.pairwise(names))
    return pooling("\n".join(nodes))


def endless_model(setup, folder):
    """In this process, only the end of a node can end a run."""
    kind = "one node" if setup in WITH_WORKERS else "many nodes"
    return saved(one_node() if kind == "one node" else many_nodes(), folder), *INPUTS[kind]


def image(side, seed=0):
    return graphs.random(1, 1, int(side), int(side), seed=seed)


def check_small(session, side, seed=0, **arguments):
    x = image(side, seed)
    assert session.run(x, **arguments)["y"].max() == x.max()


def computers(process):
    return [process, *process.children()]


@on_each("setup", [*WITH_WORKERS, "split"], always=["isolated", "armnn"])
def test_a_worker_killed_at_any_moment_costs_at_most_that_call(setup, tmp_path, workers, sized):
    chance, failures = random.Random(0), 0
    kills = sized(3, 20 if setup == "split" else 200)

    def kill():
        for worker in workers():
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
                eventually(lambda: gone(worker))  # noqa: B023

    with load(saved(graphs.mlp(64), tmp_path), setup) as session:
        for turn in range(kills):
            if turn % 10 == 1:  # This kill meets a worker that is starting or loading.
                kill()
            killer = threading.Timer(chance.uniform(0, 0.3 if turn % 10 == 1 else 0.02), kill)
            killer.start()
            try:
                while killer.is_alive():
                    check(session, chance.getrandbits(32), chance.choice([1, 1, 300]), 64)
                check(session, width=64)
            except hal.WorkerError:
                failures += 1
                killer.join()
            check(session, turn, width=64)
    assert not workers()
    assert failures >= kills // 10, "too few kills met a call"


def interrupted_three_ways(model, setup, small, large):
    with load(model, setup, verify=False) as session:
        endless = image(large)
        check_small(session, small)
        check_small(session, small)
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            say("running")
            session.run(endless)
        assert not psutil.Process().children()
        check_small(session, small, seed=1)
        futures = [session.submit(endless) for _ in range(2)]
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            say("running")
            next(session.map([endless] * 3))
        say("running")
        futures[0].result()


@on_each("setup", WITH_WORKERS, always=["isolated", "armnn"])
def test_ctrl_c_ends_a_run_a_map_and_a_wait(setup, tmp_path):
    model, *sides = endless_model(setup, tmp_path)
    with started(command(interrupted_three_ways, model, setup, *sides)) as process:
        for _ in range(3):
            says(process, "running")
            computing(left := psutil.Process(process.pid).children())
            ctrl_c(process)
        complaints = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == -signal.SIGINT, complaints
    assert complaints.endswith("KeyboardInterrupt\n")
    assert all(map(gone, left))


def noise():
    """Draws `n` seeded numbers, and gives the last."""
    return graphs.model(
        """(int64 n, float x) => (float y) {
            y = Loop<body = step (int64 i, bool go, float v) => (bool on, float w) {
                on = Identity(go)
                w = RandomUniformLike<seed = 1.0>(v)
            }>(n, "", x)
        }"""
    )


def with_signals_of_its_own(model):
    def draw(session, count):
        return session.run({"n": np.int64(count), "x": np.float32(0)})["y"]

    def soon(number):
        threading.Timer(0.05, os.kill, (os.getpid(), number)).start()

    session, twin = (load(model, "onnxruntime", verify=False) for _ in range(2))
    began = time.process_time()
    assert draw(session, 20_000) == draw(twin, 20_000)
    long = int(25_000 / (time.process_time() - began))
    for _ in range(50):
        assert draw(session, 1) == draw(twin, 1)
    assert threading.active_count() == 1

    heard = []
    signal.signal(signal.SIGINT, lambda *_: heard.append("noted"))
    soon(signal.SIGINT)
    drawn = draw(session, long)
    eventually(lambda: heard == ["noted"])
    with ThreadPoolExecutor(1) as pool:
        assert drawn == pool.submit(draw, twin, long).result(), "it drew some numbers twice"
    assert signal.set_wakeup_fd(-1) == -1

    async def serve():
        arrived = asyncio.Queue()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, arrived.put_nowait, "term")
        soon(signal.SIGTERM)
        draw(session, long // 4)
        assert await arrived.get() == "term"

    asyncio.run(serve())


def test_a_request_runs_once_and_signals_stay_the_applications(tmp_path):
    with started(command(with_signals_of_its_own, saved(noise(), tmp_path))) as process:
        succeeds(process)


def closing_from_a_handler(model, setup, small, large):
    session = load(model, setup, verify=False)
    check_small(session, small)
    signal.signal(signal.SIGINT, lambda *_: session.close())
    say("running")
    with pytest.raises(hal.RunError, match="closed"):
        session.run(image(large))
    assert not psutil.Process().children()


@on_each("setup", ["isolated", "armnn"], always=["armnn"])
def test_a_signal_handler_can_close_the_session_that_it_interrupts(setup, tmp_path):
    model, *sides = endless_model(setup, tmp_path)
    with started(command(closing_from_a_handler, model, setup, *sides)) as process:
        says(process, "running")
        computing(computers(psutil.Process(process.pid)))
        ctrl_c(process)
        succeeds(process)


@on_each(
    "setup", [*BACKENDS, "in-process", "split", "streams"], always=["in-process", "mindspore-lite"]
)
def test_closing_ends_the_runs_of_other_threads(setup, tmp_path, workers):
    model, small, large = endless_model(setup, tmp_path)
    session, endless = load(model, setup, verify=False), image(large)
    check_small(session, small)
    pool = ThreadPoolExecutor(2)
    futures = [pool.submit(session.run, endless) for _ in range(2)]
    futures += [session.submit(endless) for _ in range(3)]
    computing(computers(psutil.Process()))
    session.close()
    for future in futures:
        with pytest.raises(hal.RunError, match="closed"):
            future.result(PATIENCE)
    pool.shutdown()
    assert not workers()


@on_each(
    "setup", ["onnxruntime", "in-process", "armnn", "split", "streams"], always=["onnxruntime"]
)
def test_closing_at_any_moment_gives_right_answers_and_then_errors(setup, tmp_path, workers, sized):
    model, chance = saved(graphs.mlp(), tmp_path), random.Random(0)

    def call_until_closed(session, thread):
        with pytest.raises(hal.RunError, match="closed"):  # noqa: PT012
            for seed in range(thread, sys.maxsize, 4):
                check(session, seed, 1 + seed % 3)

    for _ in range(sized(1, 20)):
        with ThreadPoolExecutor(4) as pool, load(model, setup) as session:
            callers = [pool.submit(call_until_closed, session, thread) for thread in range(4)]
            time.sleep(chance.uniform(0, 0.1))
        for caller in callers:
            caller.result()
    assert not workers()


@on_each("setup", [*BACKENDS, "split"], always=["onnxruntime", "openvino"])
def test_a_timeout_holds_inside_one_long_node(setup, tmp_path, workers):
    small, large = INPUTS["one node"]
    with load(saved(one_node(), tmp_path), setup, verify=False) as session:
        with pytest.raises(hal.RunTimeoutError, match="timeout="):
            session.run(image(large), options=hal.RunOptions(timeout=0.3))
        assert len(workers()) <= (setup == "split")  # The other piece's may stay.
        check_small(session, small, options=hal.RunOptions(timeout=PATIENCE))


def serving_until_killed(model):
    small, large = INPUTS["one node"]
    sessions = [load(model, setup, verify=False) for setup in WITH_WORKERS]
    for session in sessions:
        check_small(session, small)
    if os.fork() == 0:  # A child that lives on must not keep its parent's workers alive.
        sys.stdin.read()
        os._exit(0)
    for session in sessions:
        session.submit(image(large))
    say("running")
    sys.stdin.read()


def test_no_worker_or_shared_memory_outlives_a_killed_parent(tmp_path):
    with started(command(serving_until_killed, saved(one_node(), tmp_path))) as process:
        says(process, "running")
        parent = psutil.Process(process.pid)
        workers = [child for child in parent.children() if child.cmdline() != parent.cmdline()]
        (fork,) = set(parent.children()) - set(workers)
        assert len(workers) == len(WITH_WORKERS)
        for worker in workers:
            computing([worker], 0.1)
            maps = [part.path for part in worker.memory_maps() if part.path.startswith("/dev/shm")]
            assert not maps  # Memory with no name goes with the last process that holds it.
        process.kill()
        eventually(lambda: all(map(gone, workers)))
        assert not [part for part in fork.memory_maps() if "memfd:" in part.path]


def test_ctrl_c_ends_a_tune_with_its_processes_and_files(tmp_path):
    (tmp_path / "tmp").mkdir()
    model, _, large = endless_model("isolated", tmp_path)
    np.savez(tmp_path / "inputs.npz", x=image(large))
    tune = [sys.executable, "-m", "hal", "tune", model, "--samples", tmp_path / "inputs.npz"]
    environment = os.environ | {"TMPDIR": tmp_path / "tmp"}
    with started([*tune, "-o", tmp_path / "tuned.json"], env=environment) as process:
        host = psutil.Process(process.pid)

        def long_at_work():
            assert process.poll() is None, process.stderr.read()
            with contextlib.suppress(psutil.NoSuchProcess):
                return any(sum(p.cpu_times()[:2]) > 2 for p in host.children(recursive=True))

        eventually(long_at_work)
        family = host.children(recursive=True)
        ctrl_c(process)
        complaints = process.communicate(timeout=PATIENCE)[1]
    assert (process.returncode, "Traceback" in complaints) == (1, False)
    eventually(lambda: all(map(gone, family)))
    assert not os.listdir(tmp_path / "tmp")
    assert not (tmp_path / "tuned.json").exists()


@pytest.mark.parametrize("backend", ["armnn", "mindspore-lite"])
def test_ctrl_c_ends_an_install_with_its_processes_and_files(backend, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_mirror:
        silent_mirror.settimeout(PATIENCE)
        address = f"http://127.0.0.1:{silent_mirror.getsockname()[1]}"
        (tmp_path / "condarc").write_text(f"mirrored_channels: {{conda-forge: ['{address}']}}")
        environment = os.environ | {
            "HAL_HOME": tmp_path / "home",
            "HAL_DEBIAN_MIRROR": address,
            "CONDARC": tmp_path / "condarc",
            "no_proxy": "127.0.0.1",
        }
        install = [sys.executable, "-m", "hal", "install", backend]
        with started(install, env=environment) as process, silent_mirror.accept()[0]:
            family = psutil.Process(process.pid).children(recursive=True)
            ctrl_c(process)
            complaints = process.communicate(timeout=PATIENCE)[1]
            eventually(lambda: all(map(gone, family)))
    assert (process.returncode, "Traceback" in complaints) == (1, False), complaints
    assert not list(tmp_path.glob("home/runtimes/*/c*"))
