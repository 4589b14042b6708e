"""The options that say where a model runs: threads, cores, devices and processes."""

import functools
import os

import hal
from hal.system import cpu
from hal_conformance import plain
from hal_conformance.case import OptionTest, Wrong, expect, option, raises
from hal_conformance.observe import BusyThread, busy_threads, suspended, workers
from hal_conformance.plain import expect_right

_ABSENT = "npu:9999"


def _busy_threads(session: "hal.Session", at_least: int = 1) -> list[BusyThread]:
    return busy_threads(functools.partial(session.run, plain.busy().feeds), at_least)


def require_the_cpu(session: "hal.Session") -> None:
    if session.report["devices"].value != ["cpu"]:
        raise hal.UnsupportedError("this can be seen only when the CPU computes")


def expect_threads_as_reported(session: "hal.Session", asked: int) -> None:
    """The session's model is from `plain.long_running`."""
    outcome = session.report["threads"]
    explained = outcome.value == asked or outcome.reason
    expect(explained, f"threads={asked} became {outcome.value}, with no reason given")
    require_the_cpu(session)
    seen = len(_busy_threads(session, outcome.value))
    expect(seen == outcome.value, f"threads is {outcome.value} in the report, and {seen} worked")


def _threads_work(test: OptionTest, asked: int) -> None:
    sample = plain.long_running(test.target)
    with test.load(sample.model, threads=asked) as session:
        expect_right(session, sample)
        expect_threads_as_reported(session, asked)


@option("threads", alone=True, quick=True)
def one(test: OptionTest) -> None:
    _threads_work(test, 1)


@option("threads", alone=True, exclusive=True, quick=True)
def two(test: OptionTest) -> None:
    if len(cpu.allowed_cores()) < 2:
        raise hal.UnsupportedError("this process may use only one core")
    _threads_work(test, 2)


def _expect_kept_on(session: "hal.Session", cores: set[int]) -> None:
    require_the_cpu(session)
    for thread in _busy_threads(session):
        if thread.cores and not thread.cores <= cores:
            raise Wrong(f"a thread worked on cores {sorted(thread.cores)}, not {sorted(cores)}")


def _bound(test: OptionTest, **options: object) -> None:
    sample, before = plain.long_running(test.target), cpu.allowed_cores()
    # An unbound session comes first: a pool of threads that it leaves must not serve the next.
    with test.target.load(sample.model, threads=2) as unbound:
        expect_right(unbound, sample)
    with test.load(sample.model, **options) as session:
        expect_right(session, sample)
        _expect_kept_on(session, set(cpu.plan(session.context).cores or ()))
        expect(cpu.allowed_cores() == before, "the caller's own thread was left pinned")


@option("cores", alone=True, quick=True)
def last_core(test: OptionTest) -> None:
    _bound(test, cores=cpu.allowed_cores()[-1:], threads=2)


@option("bind_mode", alone=True)
def higher_cpu(test: OptionTest) -> None:
    _bound(test, bind_mode="higher_cpu", threads=1)


@option("bind_mode", alone=True)
def mid_cpu(test: OptionTest) -> None:
    _bound(test, bind_mode="mid_cpu", threads=1)


@option("bind_mode", alone=True)
def inherited_mask(test: OptionTest) -> None:
    sample, core = plain.busy(), cpu.allowed_cores()[-1]
    with cpu.confined([core]):
        for mode in ("higher_cpu", "no_bind"):
            with test.load(sample.model, bind_mode=mode, threads=2) as session:
                _expect_kept_on(session, {core})


@option("devices", quick=True)
def first_present(test: OptionTest) -> None:
    sample = plain.mlp()
    with raises(hal.BackendUnavailableError, f"asking for {_ABSENT} alone"):
        test.load(sample.model, devices=[_ABSENT])
    wanted = test.target.base.get("devices", ["cpu"])
    with test.load(sample.model, devices=[_ABSENT, *wanted]) as session:
        (device,) = session.report["devices"].value
        expect(device.startswith(tuple(wanted)), f"it ran on {device}, not on {wanted}")
        used = {place.device for place in session.placement}
        expect(device in used, f"the report says {device}, and the placement {sorted(used)}")
        expect_right(session, sample)


def _computes_here(test: OptionTest, isolate: bool) -> bool:
    sample = plain.busy()
    with test.load(sample.model, isolate=isolate, threads=1) as session:
        expect_right(session, sample)
        return {thread.process for thread in _busy_threads(session)} == {os.getpid()}


@option("isolate", alone=True)
def in_a_worker(test: OptionTest) -> None:
    expect(not _computes_here(test, isolate=True), "it computed in the caller's process")


@option("isolate", alone=True)
def in_this_process(test: OptionTest) -> None:
    expect(_computes_here(test, isolate=False), "it computed in another process")


@option("timeout", alone=True)
def stuck_worker(test: OptionTest) -> None:
    sample = plain.mlp()
    with test.load(sample.model, timeout=2) as session:
        expect_right(session, sample)
        with suspended(workers()), raises(hal.RunTimeoutError, "a run on a stuck worker"):
            session.run(sample.feeds)
        expect_right(session, sample, "after a timeout")


@option("timeout", alone=True)
def without_a_worker(test: OptionTest) -> None:
    sample = plain.busy(depth=60)
    with (
        test.load(sample.model, timeout=0.001, isolate=False, threads=1) as session,
        raises(hal.RunTimeoutError, "a long run with timeout=0.001"),
    ):
        for _ in range(6):  # On a crowded machine, a timer can be late for one run.
            session.run(sample.feeds)


@option("load_timeout", alone=True)
def slow_start(test: OptionTest) -> None:
    sample = plain.mlp()
    with test.load(sample.model, isolate=True, load_timeout=300) as session:
        expect_right(session, sample)
    with raises(hal.RunTimeoutError, "starting a worker with load_timeout=0.001"):
        test.load(sample.model, isolate=True, load_timeout=0.001)
