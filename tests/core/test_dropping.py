"""A session that nothing refers to is freed at once, without the cycle collector."""

import asyncio
import contextlib
import gc
import threading

import numpy as np
import pytest

import graphs
import hal
from core.test_padding import BALANCED, encoder, padded
from core.test_pruning import BAD, GOOD, TWO_HEADS
from core.test_relaxing import with_defaults
from hal.session.input_ranges import measure_ranges
from hal.session.plan import Plan, read_for
from production.serving import SETUPS, eventually

X = graphs.random(1, 8)


def load(model, setup="onnxruntime", **fields):
    backend, own = SETUPS[setup]
    return hal.load(model, backend, hal.Context(**{"threads": 2, **own, **fields}))


def in_every_way(session, *requests, **arguments):
    for request in requests:
        session.run(request, **arguments)
    for future in [session.submit(request, **arguments) for request in requests]:
        future.result()
    assert len(list(session.map(requests, **arguments))) == len(requests)
    asyncio.run(session.run_async(requests[0], **arguments))


def streams(folder):
    in_every_way(load(graphs.mlp(), streams=2), X, X + 1, X + 2)


def batches(folder):
    in_every_way(load(graphs.mlp(), max_batch=4, profiling=True), X, X + 1, X + 2)


def dumps(folder):
    in_every_way(load(graphs.mlp(), dump_dir=folder / "dumps", record_dir=folder / "kept"), X)


def timeouts(folder):
    in_every_way(load(graphs.mlp()), X, options=hal.RunOptions(timeout=60))


def padding(folder):
    in_every_way(load(encoder(), trim_padding=True, max_batch=2), padded(3, 20), padded(5, 9))


def parallel_groups(folder):
    session = load(encoder(), trim_padding=True, parallel_groups=2, threads=2)
    in_every_way(session, BALANCED)
    with pytest.raises(hal.InputError):
        session.run(BALANCED | {"ids": BALANCED["ids"] + 50})


def pruning(folder):
    in_every_way(load(TWO_HEADS, streams=2), BAD, outputs=["near"])


def relaxing(folder):
    in_every_way(load(with_defaults()), {"x": graphs.random(2, 3), "gain": np.ones(3, "f4")})


def range_guard(folder):
    context = hal.Context(streams=2)
    model, derived = (read_for(graphs.mlp(seed=seed), context, None) for seed in (0, 1))
    plan = Plan.untuned(model, "onnxruntime", context).replace(
        runs=derived, input_ranges=measure_ranges([{"x": X}]), tuning={"tuned_file": (True, "")}
    )
    with pytest.warns(hal.BackendWarning, match="original model"):
        in_every_way(hal.Session(plan), X, X * 1000)


def openvino(folder):
    for setup in ("openvino", "in-process"):
        in_every_way(load(graphs.mlp(), setup, cache_dir=folder), X, graphs.random(2, 8))


def each_shape(folder):
    in_every_way(load(graphs.mlp(), "armnn"), X, graphs.random(2, 8))


def fallback(folder):
    in_every_way(load(graphs.mlp(), "split"), X, graphs.random(2, 8))


def fallback_for_new_shapes(folder):
    session = load(graphs.mlp(), "mindspore-lite", fallback="onnxruntime", force_unsupported=[1])
    in_every_way(session, X, graphs.random(2, 8))


def failures(folder):
    for count in (1, 2):
        session = load(TWO_HEADS, streams=count, max_batch=2, dump_dir=folder)
        for bad in (BAD, {}):
            with pytest.raises(hal.InputError):
                session.run(bad)
            assert isinstance(session.submit(bad).exception(), hal.InputError)
            with contextlib.suppress(hal.InputError):
                list(session.map([GOOD, bad, GOOD]))
                pytest.fail("it raised nothing")


def compat(folder):
    import onnxruntime

    session = hal.InferenceSession(TWO_HEADS.SerializeToString())
    session.run(["near"], {"x": X.tolist(), "i": [1]}, onnxruntime.RunOptions())
    with contextlib.suppress(hal.InputError):
        session.run(None, BAD)
    binding = session.io_binding()
    for name, array in GOOD.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("far")
    session.run_with_iobinding(binding)


def live():
    """The objects of the layers that hold networks."""
    layers = ("hal.session", "hal.runtime.local", "hal.runtime.remote", "hal.compat.bridge")
    return [
        item
        for item in gc.get_objects()
        if str(type(item).__module__).startswith(layers) and hasattr(item, "close")
    ]


@pytest.mark.parametrize(
    "use",
    [
        *(streams, batches, dumps, timeouts, padding, pruning, relaxing, range_guard),
        *(openvino, each_shape, fallback, fallback_for_new_shapes, failures, compat),
        parallel_groups,
    ],
)
def test_nothing_waits_for_the_collector(use, tmp_path, workers):
    gc.collect()
    before, threads = live(), set(threading.enumerate())
    gc.disable()
    try:
        use(tmp_path)
        eventually(lambda: set(threading.enumerate()) <= threads)
        known = set(map(id, before))
        assert [type(item).__name__ for item in live() if id(item) not in known] == []
        assert not workers()
    finally:
        gc.enable()


def test_queued_requests_outlast_the_last_reference():
    session = load(graphs.mlp(), streams=2)
    futures, results = [session.submit(X) for _ in range(8)], session.map([X] * 8)
    del session
    for outputs in [*results, *(future.result() for future in futures)]:
        np.testing.assert_allclose(outputs["y"], graphs.mlp_result(X), atol=1e-5)
