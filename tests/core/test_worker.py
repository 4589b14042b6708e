import os
import resource
import signal
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import ml_dtypes
import numpy as np
import psutil
import pytest

import hal
from hal.runtime.remote import reuse_workers
from hal.runtime.worker.channel import Channel
from hal.runtime.worker.process import Launch, Worker
from hal.system.interpreter import Interpreter
from production.serving import eventually, gone


def test_a_crash_gives_the_last_words_and_the_next_call_works(load_fake):
    session = load_fake("crash", isolate=True)
    with pytest.raises(hal.WorkerError, match=r"(?s)Segmentation fault.*fake runtime's last words"):
        session.run([13])
    assert session.run([2])["y"] == 4


def test_a_hang_is_a_timeout_and_the_next_call_works(load_fake, workers):
    session = load_fake("hang", timeout=1.5)
    with pytest.raises(hal.RunTimeoutError, match=r"timeout=1\.5 s"):
        session.run([13])
    assert not workers()
    assert session.run([2])["y"] == 4


def test_a_hang_at_load_is_a_timeout(load_fake, workers):
    with pytest.raises(hal.RunTimeoutError, match="load_timeout=2 s"):
        load_fake("hang at load", isolate=True, load_timeout=2)
    assert not workers()


@pytest.mark.parametrize("isolate", [False, True])
def test_a_drivers_exception_is_a_run_error(load_fake, isolate):
    session = load_fake("fail", isolate=isolate)
    with pytest.raises(hal.RunError, match="fake: the fake runtime failed"):
        session.run([13])
    assert session.run([2])["y"] == 4


def test_a_worker_killed_while_idle_is_replaced_unnoticed(load_fake, workers):
    session = load_fake(isolate=True)
    (worker,) = workers()
    worker.kill()
    eventually(lambda: gone(worker))
    assert session.run([2])["y"] == 4


@pytest.mark.parametrize("verbose", [False, True])
@pytest.mark.filterwarnings("ignore::hal.OptionWarning")
def test_what_the_runtime_prints_shows_only_when_verbose(load_fake, capfd, verbose):
    assert load_fake("chatter", isolate=True, verbose=verbose).run([13])["y"] == 26
    printed = capfd.readouterr()
    assert (printed.out, printed.err.count("noise")) == ("", 50_000 * verbose)


def test_an_interrupted_run_leaves_no_reply_for_the_next(load_fake):
    session = load_fake("slow", isolate=True, verify=False)
    threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        session.run([13])
    assert session.run([2])["y"] == 4


def test_closing_ends_a_run_that_hangs(load_fake, workers):
    session = load_fake("hang", isolate=True)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(session.run, [13])
        time.sleep(0.3)
        session.close()
        with pytest.raises(hal.RunError, match="closed"):
            running.result()
    assert not workers()


def test_a_hung_worker_ends_with_its_parent(fake, doubler):
    code = (
        "import sys, hal; context = hal.Context(isolate=True, options={'fake': {'fault': 'hang'}});"
        "session = hal.load(sys.argv[1], 'fake', context); print(flush=True); session.run([13])"
    )
    with subprocess.Popen([sys.executable, "-c", code, doubler], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (worker,) = psutil.Process(parent.pid).children()
        time.sleep(0.3)
        parent.kill()
    eventually(lambda: gone(worker))


def test_closing_frees_every_process_and_descriptor(load_fake, workers):
    load_fake(isolate=True).close()
    descriptors = psutil.Process().num_fds()
    for _ in range(3):
        with load_fake(isolate=True) as session:
            session.run([1])
    assert not workers()
    assert psutil.Process().num_fds() <= descriptors


def test_tensors_of_changing_size_arrive_whole_and_stay_the_callers(load_fake):
    session = load_fake(isolate=True, verify=False)
    inputs = [np.arange(size, dtype=np.float32) for size in (5, 0, 20_000_000, 7, 100_000)]
    results = [session.run(x)["y"] for x in inputs]
    for x, y in zip(inputs, results, strict=True):
        assert y.flags.writeable
        assert np.array_equal(y, 2 * x)


def test_workers_are_reused_on_request(load_fake, workers):
    with reuse_workers():
        load_fake(isolate=True).close()
        first = workers()
        with load_fake(isolate=True, verify=False) as session:
            assert session.run([2])["y"] == 4
            assert workers() == first != []
    assert not workers()


def test_the_user_can_name_the_interpreter(load_fake, workers, tmp_path):
    python = tmp_path / "my python"
    python.write_text(f'#!/bin/sh\nMARK=mine exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    assert load_fake(options={"fake": {"python": str(python)}}).run([2])["y"] == 4
    assert workers()[0].environ()["MARK"] == "mine"
    with pytest.raises(hal.BackendUnavailableError, match="/no/python"):
        load_fake(options={"fake": {"python": "/no/python"}})


def test_the_channel_carries_every_kind_of_value(tmp_path):
    read, write = os.pipe()
    memory = os.open(tmp_path / "memory", os.O_CREAT | os.O_RDWR)
    channel = Channel(read, write, memory, memory)
    arrays = [
        np.array(1.5, np.float32),
        np.zeros((2, 0), bool),
        np.array([[1.5, -2]], ml_dtypes.bfloat16),
        np.array([["a", "中\0"]], object),
        np.arange(6).reshape(2, 3).T,
    ]
    plain = [{1: 0.5, "array": [None, True]}, b"\0\xff", "\udcff"]
    channel.send([plain, arrays])
    received_plain, received_arrays = channel.receive(copy=True)
    assert received_plain == plain
    for received, sent in zip(received_arrays, arrays, strict=True):
        np.testing.assert_array_equal(received, sent, strict=True)
    channel.send([tmp_path, range(2), MappingProxyType({"a": bytearray(b"b")})])
    assert channel.receive(copy=True) == [tmp_path, [0, 1], {"a": b"b"}]
    for numbers in ([1, 2], [3, 4], [5], [6]):
        channel.send(["run", {"x": np.array(numbers)}])
        assert channel.receive(copy=False)[1].pop("x").tolist() == numbers
    for descriptor in (read, write, memory):
        os.close(descriptor)


@pytest.mark.parametrize(
    "sent",
    [
        bytes(16),
        struct.pack("<QQ", 2**60, 0),
        struct.pack("<QQ", 2, 2**40) + b"[]",
        struct.pack("<QQ", 7, 0) + b"[[], 1]",
        b"what a runtime printed to the wrong descriptor",
    ],
)
def test_a_reply_that_is_no_message_is_a_worker_error(tmp_path, sent):
    driver = tmp_path / "driver.py"
    driver.write_text(
        f"import os, sys, time\ndef babble(): os.write(int(sys.argv[4]), {sent}); time.sleep(600)"
    )
    worker = Worker(Launch("test", Interpreter.current(), driver))
    with pytest.raises(hal.WorkerError, match="stopped answering properly"):
        worker.request(["call", "babble", {}], None, "")
    assert not worker.alive


def test_running_out_of_descriptors_is_an_error_that_leaks_none(tmp_path):
    limits, before = resource.getrlimit(resource.RLIMIT_NOFILE), psutil.Process().num_fds()
    free = [os.dup(0) for _ in range(9)]
    for descriptor in free:
        os.close(descriptor)
    for limit in free:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
        try:
            with pytest.raises(hal.BackendUnavailableError, match="Too many open files"):
                Worker(Launch("test", Interpreter.current(), tmp_path))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert psutil.Process().num_fds() <= before


@pytest.mark.filterwarnings("ignore::hal.OptionWarning")
def test_the_system_allocator_gives_the_shared_memory_back(load_fake, workers):
    session = load_fake(isolate=True, verify=False, allocator="system")
    for number in (1, 2):  # The second is sent as a repeat.
        assert (session.run(np.full(10_000_000, number, np.float32))["y"] == 2 * number).all()
        assert sum(part.rss for part in workers()[0].memory_maps() if "memfd" in part.path) == 0


@pytest.mark.parametrize("fault", ["killed", "no memory"])
def test_a_machine_that_fails_a_load_is_blamed_and_the_next_device_tried(load_fake, fault):
    with pytest.raises(hal.BackendUnavailableError):
        load_fake(f"{fault} on cpu", isolate=True)
    session = load_fake(f"{fault} on npu:0", isolate=True, devices=["npu", "cpu"])
    assert session.report["devices"].value == ["cpu"]
    assert session.run([2])["y"] == 4
