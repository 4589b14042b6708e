"""Sessions under load: right answers, flat memory and no leaks."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil

import graphs
from production.serving import BACKENDS, apart, check, eventually, expect, load, on_each, saved

THREADS = 16
MEGABYTE = 1 << 20


@on_each("setup", [*BACKENDS, "in-process", "split"], always=["onnxruntime", "openvino"])
def test_no_result_is_wrong_or_crossed_while_other_sessions_come_and_go(setup, tmp_path, sized):
    calls = sized(1_600, 100_000) // THREADS
    model, other = saved(graphs.mlp(), tmp_path), saved(graphs.mlp(seed=5), tmp_path, "other.onnx")
    finished = threading.Event()

    def call(thread):
        inputs = graphs.random(calls, 1 + thread % 2, 8, seed=thread)
        # Checked only afterwards, so a result that a later run overwrote would show too.
        results = [session.run(x) for x in inputs]
        for x, outputs in zip(inputs, results, strict=True):
            expect(outputs, x)
        return len(results)

    def open_and_close():
        while True:
            with load(other, setup) as passing:
                check(passing, weights=5)
            if finished.is_set():
                return

    with load(model, setup) as session, ThreadPoolExecutor(THREADS + 2) as pool:
        openers = [pool.submit(open_and_close) for _ in range(sized(1, 2))]
        try:
            assert sum(pool.map(call, range(THREADS))) == calls * THREADS
        finally:
            finished.set()
        for opener in openers:
            opener.result()


def memory():
    """Of this process, and of its workers together."""
    gc.collect()
    host = psutil.Process()
    return [host.memory_info().rss, sum(worker.memory_info().rss for worker in host.children())]


def growth(step, warm_up, count):
    for turn in range(warm_up):
        step(turn)
    before = memory()
    for turn in range(warm_up, warm_up + count):
        step(turn)
    return [(now - then) / MEGABYTE for then, now in zip(before, memory(), strict=True)]


def changing_shapes(model, setup, calls, shapes):
    with load(model, setup) as session:
        check(session, rows=4000)  # Buffers may grow to suit the largest request.
        steady = growth(lambda turn: check(session, turn), 500, int(calls))
        # OpenVINO keeps the kernels of about a thousand shapes, hence the long warm-up.
        changing = growth(lambda turn: check(session, turn, 2 + turn), 3 * int(shapes), int(shapes))
    print(f"Megabytes gained by the host and the workers: {steady}, then {changing}")
    assert max(steady) < 2
    assert max(changing) < 8


@on_each("setup", BACKENDS, always=["onnxruntime"])
def test_memory_is_flat_also_when_no_shape_comes_twice(setup, tmp_path, sized):
    model = saved(graphs.mlp(), tmp_path)
    print(apart(changing_shapes, model, setup, sized(1_000, 20_000), sized(100, 450), patience=500))


def holdings():
    gc.collect()
    process = psutil.Process()
    return {
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "processes": len(process.children(recursive=True)),
        "shared maps": sum("memfd:" in part.path for part in process.memory_maps(grouped=False)),
        "temporary files": len(os.listdir(os.environ["TMPDIR"])),
    }


def loading_again_and_again(model, setup, count):
    def use(turn):
        session = load(model, setup, cache=turn != 2)
        x = graphs.random(1, 8, seed=turn)
        expect(session.submit(x).result() if turn % 3 else session.run(x), x)
        if turn % 2:  # The others are only dropped.
            session.close()

    use(1)
    eventually(lambda: threading.active_count() == 1)
    before = holdings()
    assert before["processes"] == before["shared maps"] == before["temporary files"] == 0
    grown = growth(use, 3, int(count) - 3)[0]
    print(f"Megabytes gained: {grown}")
    eventually(lambda: all(count <= before[what] for what, count in holdings().items()))
    assert grown < 8


@on_each("setup", [*BACKENDS, "split", "streams"], always=["streams", "armnn"])
def test_sessions_that_are_closed_or_dropped_leave_nothing(setup, tmp_path, sized):
    (tmp_path / "tmp").mkdir()
    count = sized(4, 20 if setup == "split" else 200)
    model, environment = saved(graphs.mlp(), tmp_path), os.environ | {"TMPDIR": tmp_path / "tmp"}
    print(apart(loading_again_and_again, model, setup, count, env=environment, patience=550))
