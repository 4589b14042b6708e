import os

import psutil
import pytest

import hal
from graphs import mlp, random
from hal import cpu

ALLOWED = sorted(os.sched_getaffinity(0))


@pytest.fixture
def masks(load):
    """Runs a model, and gives its session and the masks of the runtime's threads."""

    def of_threads(**options):
        before = set(psutil.Process().children())
        session = load(mlp(256), **options)
        session.run(random(64, 256))
        (worker,) = set(psutil.Process().children()) - before
        found = {thread.id: sorted(os.sched_getaffinity(thread.id)) for thread in worker.threads()}
        return session, found.pop(worker.pid), sorted(found.values())

    return of_threads


@pytest.mark.parametrize("threads", [1, 2, os.cpu_count() + 3])
def test_threads(masks, threads):
    session, _, pool = masks(threads=threads)
    assert session.report["threads"].value == len(pool) == min(threads, os.cpu_count())
    assert all(mask == ALLOWED for mask in pool)


def test_each_thread_gets_a_core_of_its_own(masks):
    cores = ALLOWED[-2:]
    _, caller, pool = masks(cores=cores)
    assert (caller, pool) == (cores, [[core] for core in cores])


@pytest.mark.parametrize("threads", [None, 2])
@pytest.mark.parametrize("bind_mode", ["no_bind", "higher_cpu", "mid_cpu"])
def test_no_thread_leaves_the_inherited_mask(masks, bind_mode, threads):
    with cpu.confined(ALLOWED[:1]):
        _, caller, pool = masks(bind_mode=bind_mode, **{"threads": threads} if threads else {})
    assert pool
    assert all(mask == ALLOWED[:1] for mask in [caller, *pool])


@pytest.mark.parametrize("option", ["cpu_fp16", "fast_math"])
def test_lower_precision_is_unsupported(load, option):
    with pytest.raises(hal.UnsupportedError, match=option):
        load(mlp(), strict=True, **{option: True})


@pytest.mark.parametrize("verbose", [False, True])
def test_verbose(load, capfd, verbose):
    load(mlp(), verbose=verbose).run(random(1, 8))
    printed = "".join(capfd.readouterr())
    assert "[INFO]" in printed if verbose else not printed


def test_a_missing_device_is_an_error(load):
    with pytest.raises(hal.BackendUnavailableError, match="gpu"):
        load(mlp(), devices=["gpu"])
    assert load(mlp(), devices=["npu", "cpu"]).report["devices"].value == ["cpu"]
