"""The contract on sessions: opening and closing, threads, forks, pickles and workers."""

import contextlib
import gc
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import psutil

import hal
from hal_conformance import plain
from hal_conformance.builder import Sample
from hal_conformance.case import Target, Wrong, contract, expect, raises
from hal_conformance.observe import workers
from hal_conformance.plain import expect_right

_THREADS, _RUNS = 8, 25
_LOADS = 6


@contract(quick=True)
def closing(target: Target) -> None:
    sample = plain.mlp()
    for _ in range(2):
        with target.load(sample.model) as session:
            expect_right(session, sample)
        session.close()
        with raises(hal.RunError, "a run on a closed session"):
            session.run(sample.feeds)


@contract()
def model_sources(target: Target) -> None:
    sample = plain.mlp()
    content = target.content(sample.model)
    path = target.folder / f"a model 模型.{target.format}"
    path.write_bytes(content)
    for kind, source in {"bytes": content, "a path": path, "a proto": sample.model}.items():
        with target.load(source, cache=False, cache_dir=None) as session:
            expect_right(session, sample, f"loaded from {kind}")
    expect(target.content(sample.model) == content, "loading changed the caller's model")


@contract()
def placement(target: Target) -> None:
    sample = plain.mlp()
    with target.load(sample.model) as session:
        found = [(place.op_type, place.backend) for place in session.placement]
    kinds = [node.op_type for node in sample.model.graph.node]
    kinds = ["FULLY_CONNECTED", "ADD", "RELU"] if target.format == "tflite" else kinds
    wanted = [(kind, target.backend.name) for kind in kinds]
    expect(found == wanted, f"the placement is {found}, expected {wanted}")


def _all_at_once(work: list[tuple["hal.Session", Sample]], when: str) -> None:
    start = threading.Barrier(len(work))

    def repeat(session: hal.Session, sample: Sample) -> None:
        start.wait()
        for _ in range(_RUNS):
            expect_right(session, sample, when)

    with ThreadPoolExecutor(len(work)) as threads:
        list(threads.map(repeat, *zip(*work, strict=True)))


@contract(quick=True)
def many_threads_on_one_session(target: Target) -> None:
    samples = [plain.cnn(8, 16, 16, batch=1, draw=draw) for draw in range(_THREADS)]
    with target.load(samples[0].model) as session:
        expect_right(session, samples[0])
        _all_at_once([(session, sample) for sample in samples], "with several threads at once")


@contract()
def many_threads_with_other_shapes(target: Target) -> None:
    samples = [plain.mlp(batch=1 + n % 3, draw=n, dynamic=True) for n in range(_THREADS)]
    with target.load(samples[0].model) as session:
        _all_at_once([(session, sample) for sample in samples], "with several shapes at once")


@contract()
def closing_during_runs(target: Target) -> None:
    samples = [plain.cnn(8, 16, 16, batch=1, draw=draw) for draw in range(_THREADS)]
    running = threading.Barrier(_THREADS + 1)

    def repeat(sample: Sample) -> None:
        running.wait()
        with raises(hal.RunError, "a run on a session that was being closed"):
            while True:
                expect_right(session, sample, "while another thread closed the session")

    with ThreadPoolExecutor(_THREADS) as threads, target.load(samples[0].model) as session:
        expect_right(session, samples[0])
        outcomes = threads.map(repeat, samples)
        running.wait()
        expect_right(session, samples[0], "with several threads at once")
    list(outcomes)


@contract(quick=True)
def two_sessions(target: Target) -> None:
    one, other = plain.mlp(seed=1), plain.mlp(seed=2)  # They differ only in their weights.
    with target.load(one.model) as first, target.load(other.model) as second:
        _all_at_once([(first, one), (second, other)], "with two sessions open")
        first.close()
        gc.collect()
        expect_right(second, other, "after the other session had closed")


def _run_there(session: "hal.Session", sample: Sample, verdict: Connection) -> None:
    try:
        expect_right(session, sample, "in the child process")
        session.close()
        gc.collect()
        with pickle.loads(pickle.dumps(session)) as another:
            expect_right(another, sample, "on a session that the child process opened")
    except (Wrong, hal.Error) as error:
        verdict.send(error)


def _in_a_child_process(target: Target, method: str) -> None:
    if method not in multiprocessing.get_all_start_methods():
        raise hal.UnsupportedError(f"this system has no {method}")
    sample = plain.cnn(8, 32, 32)
    with target.load(sample.model, threads=2) as session:
        expect_right(session, sample)
        receiving, sending = multiprocessing.Pipe(duplex=False)
        starter = multiprocessing.get_context(method)
        child = starter.Process(target=_run_there, args=(session, sample, sending))  # type: ignore[attr-defined]
        child.start()
        child.join()
        if receiving.poll():
            raise receiving.recv()
        if child.exitcode:
            raise hal.WorkerError(f"the child process ended with status {child.exitcode}")
        expect_right(session, sample, "in the parent, after the child had ended")


@contract(alone=True, quick=True, refusable="fork" not in multiprocessing.get_all_start_methods())
def fork(target: Target) -> None:
    _in_a_child_process(target, "fork")


@contract(alone=True)
def pickled_to_another_process(target: Target) -> None:
    _in_a_child_process(target, "spawn")


@contract(quick=True)
def pickling(target: Target) -> None:
    sample = plain.mlp()
    with target.load(sample.model) as session:
        pickled = pickle.dumps(session)
    with pickle.loads(pickled) as copy:
        same = (copy.backend, copy.context) == (session.backend, session.context)
        expect(same, "the copy has another backend or context")
        expect_right(copy, sample)


@contract(alone=True)
def killed_worker(target: Target) -> None:
    sample = plain.mlp()
    with target.load(sample.model, isolate=True) as session:
        kept = expect_right(session, sample, "in a worker")
        for worker in workers():
            worker.kill()
        with contextlib.suppress(hal.WorkerError):
            expect_right(session, sample, "just after its worker was killed")
        expect_right(session, sample, "on the call after its worker was killed")
        plain.expect_outputs(kept, sample, "after the worker that computed it was killed")
    expect(not workers(), "a worker outlived its session")


@contract(alone=True)
def loads_leak_nothing(target: Target) -> None:
    sample, process = plain.mlp(), psutil.Process()
    handles = process.num_fds if psutil.POSIX else process.num_handles  # type: ignore[attr-defined, unused-ignore]
    held = []
    for _ in range(_LOADS):
        with target.load(sample.model, threads=2) as session:
            expect_right(session, sample)
        gc.collect()
        held.append(
            {"threads": process.num_threads(), "files": handles(), "workers": len(workers())}
        )
    # A pool that is made once and kept is no leak, so the first loads aren't counted.
    for what, early in held[1].items():
        grown = held[-1][what] - early
        expect(grown < _LOADS - 2, f"{_LOADS - 2} loads left {grown} more {what} behind")
