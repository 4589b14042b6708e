"""The machine's faults are blamed on neither the model nor the request, and aren't remembered."""

import contextlib
import signal
import threading

import numpy as np
import psutil
import pytest

import hal
from graphs import model, random
from hal.plugin.preparation import Preparation

WIDE = model("(float[n, 900] x) => (float[n, 900] y) { y = MatMul(x, w) }", w=random(900, 900))


@contextlib.contextmanager
def signalled(worker, number):
    def send():
        while not (converters := worker.children()):
            pass
        converters[0].send_signal(number)

    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    yield
    sender.join()


@contextlib.contextmanager
def limited(worker, resource, most):
    before = worker.rlimit(resource)
    worker.rlimit(resource, (most, before[1]))
    yield
    worker.rlimit(resource, before)


def out_of_memory(worker):
    return limited(worker, psutil.RLIMIT_AS, worker.memory_info().vms + (4 << 20))


FAULTS = {
    "killed": lambda worker: signalled(worker, signal.SIGKILL),
    "out of memory": out_of_memory,
    "out of disk space": lambda worker: limited(worker, psutil.RLIMIT_FSIZE, 1 << 20),
}


@contextlib.contextmanager
def converting_under(fault, workers):
    call = Preparation.call

    def faulty(job, function, **arguments):
        call(job, "probe")  # Starts the worker.
        with fault(*workers()):
            return call(job, function, **arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Preparation, "call", faulty)
        yield


@pytest.mark.parametrize("fault", FAULTS)
def test_a_converter_that_the_machine_stops(load, workers, tmp_path, fault):
    options = {"fallback": "onnxruntime", "cache_dir": tmp_path}
    with converting_under(FAULTS[fault], workers), pytest.raises(hal.BackendUnavailableError):
        load(WIDE, **options)
    assert [place.backend for place in load(WIDE, **options).placement] == ["mindspore-lite"]


def test_a_crash_that_does_not_recur_is_no_refusal(load, workers):
    with converting_under(lambda worker: signalled(worker, signal.SIGSEGV), workers):
        session = load(WIDE)
    assert not session.run(np.zeros((1, 900), np.float32))["y"].any()


@pytest.mark.parametrize("fallback", [None, "onnxruntime"])
def test_running_out_of_memory_on_a_new_shape(load, workers, fallback):
    table = model("(float[n, 1] a, float[m] b) => (float[n, m] y) { y = Add(a, b) }")
    session, small = load(table, fallback=fallback), {"a": random(2, 1), "b": random(3)}
    session.run(small)
    with out_of_memory(*workers()), pytest.raises(hal.RunError):
        session.run({"a": random(8000, 1), "b": random(8000)})
    np.testing.assert_array_equal(session.run(small)["y"], small["a"] + small["b"])
