import os
import time
import types

import numpy as np
import psutil
import pytest

import hal
from graphs import mlp, mlp_result, model, random
from hal.config import registry
from hal.plugin.request import Request
from hal.runtime.connect import connect
from hal.system import cpu
from hal_mindspore_lite.options import MindSporeLiteOptions, configure, device_for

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
    with pytest.raises(hal.BackendUnavailableError, match="As for the gpu, "):
        load(mlp(), devices=["gpu"])
    assert load(mlp(), devices=["npu", "cpu"]).report["devices"].value == ["cpu"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"npu_frequency": 3}, "Kirin"),
        ({"options": {"mindspore-lite": {"provider": "ge"}}}, "for an Ascend NPU"),
    ],
)
def test_settings_for_other_devices_are_reported(load, fields, words):
    with pytest.raises(hal.UnsupportedError, match=words):
        load(mlp(), strict=True, **fields)


def test_the_trial_of_a_device_goes_by_what_it_computes():
    _, runtime = connect(registry.plugin("mindspore-lite"), hal.Context(), None)
    try:
        facts = runtime.call("probe")
        assert runtime.call("why_not", kind="cpu", settings={}) is None
        half = runtime.call("why_not", kind="cpu", settings={"precision_mode": "preferred_fp16"})
        assert facts["cpu_fp16"] or "came out as [1.1]" in half
        for kind in ("gpu", "npu"):
            failure = runtime.call("why_not", kind=kind, settings={"device_id": 0})
            assert (failure is None) == (f"{kind}:0" in facts["devices"])
    finally:
        runtime.close()


@pytest.mark.parametrize(
    ("fields", "own", "expected"),
    [
        ({"cpu_fp16": True}, {}, {"precision_mode": "preferred_fp16"}),
        ({"devices": "npu"}, {}, {"precision_mode": "enforce_origin", "device_id": 0}),
        (
            {"devices": "npu"},
            {"ascend_precision_mode": "enforce_fp32", "rank_id": 0},
            {"precision_mode": "enforce_fp32", "device_id": 0},
        ),
        ({"devices": "gpu:1"}, {}, {"precision_mode": "enforce_fp32", "device_id": 1}),
        (
            {"devices": "gpu", "gpu_fp16": True},
            {},
            {"precision_mode": "preferred_fp16", "device_id": 0},
        ),
        (
            {"devices": "gpu,npu", "vendor": "huawei", "fast_math": True},
            {"provider": "ge", "rank_id": 2},
            {"precision_mode": "preferred_optimal", "provider": "ge", "device_id": 0},
        ),
    ],
)
def test_the_settings_for_a_build_that_has_devices(fields, own, expected):
    """This one has `provider` and lacks `rank_id`."""
    facts = {"version": "9", "cores": 1, "cpu_fp16": True, "ascend": ["provider"], "absent": {}}
    facts["devices"] = ["cpu", "gpu:0", "gpu:1", "npu:0"]
    context, source = hal.Context(**fields), types.SimpleNamespace(format="onnx")
    device, options = device_for(context, facts), MindSporeLiteOptions(**own)
    request = Request("mindspore-lite", source, context, options, facts, device, 1, None, True, {})
    settings = configure(request)
    assert settings.open["device"]["settings"] == expected
    exact = "enforce_origin" if device == "npu:0" else "enforce_fp32"
    assert settings.prepare["fp16"] == (expected["precision_mode"] != exact)
    assert not own or request.outcomes["mindspore-lite.rank_id"].status == "unsupported"


def test_an_overflow_of_fp16_is_an_error(load, monkeypatch):
    """The guards go by the size of a number, so they work alike where fp32 does the computing."""
    from hal_mindspore_lite import dialect

    translate = dialect.translate
    monkeypatch.setattr(dialect, "translate", lambda graph, fp16: translate(graph, True))
    text = "(float[1, 2] x) => (float[1, 2] y) { p = MatMul(x, w) y = LayerNormalization(p, one) }"
    session = load(model(text, w=100 * np.eye(2, dtype="f"), one=np.ones(2, "f")))
    np.testing.assert_allclose(session.run([[1, -1]])["y"], [[1, -1]], atol=1e-5)
    for too_large in (5, 1000):  # For the variance, and for the product.
        with pytest.raises(hal.InputError, match="overflows fp16"):
            session.run([[too_large, -too_large]])


def test_the_system_allocator_gives_memory_back(load, workers):
    session, x = load(mlp(32), allocator="system"), np.ones((1_600_000, 32), np.float32)
    (worker,) = workers()
    before = worker.memory_info().rss
    for _ in range(2):
        np.testing.assert_allclose(session.run(x)["y"][-1], mlp_result(x[-1]), atol=1e-4)
        assert worker.memory_info().rss - before < 50e6


def test_whole_networks_are_timed(load):
    session = load(mlp(), profiling=True)
    session.run(random(1, 8))
    assert [event.kind for event in session.profile().runs[0].events] == ["piece"]
    assert "no callbacks" in session.report["profiling"].reason


def test_idle_threads_do_not_spin(load, workers):
    load(mlp(512), threads=2).run(random(512, 512))
    before = sum(workers()[0].cpu_times()[:2])
    time.sleep(0.3)
    assert sum(workers()[0].cpu_times()[:2]) - before < 0.05
