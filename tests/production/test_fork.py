"""Sessions in forked and spawned processes. Each story runs in an interpreter of its own."""

import contextlib
import copy
import faulthandler
import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import pytest

import graphs
import hal
from production import serving
from production.serving import BACKENDS, PATIENCE, apart, check, expect, load, on_each, saved


def forked(work):
    """The child leaves as a program does, with its finalisers and destructors."""
    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
    if child := os.fork():
        return child
    faulthandler.dump_traceback_later(PATIENCE / 2, exit=True)
    work()
    sys.exit(0)


def reap(*children):
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * len(children)


def check_every_way(session, seed):
    check(session, seed)
    requests = [graphs.random(1, 8, seed=seed + n) for n in range(4)]
    expect(session.submit(requests[0]).result(), requests[0])
    for x, outputs in zip(requests, session.map(requests), strict=True):
        expect(outputs, x)


@contextlib.contextmanager
def meanwhile(*jobs):
    """Each job is repeated on a thread of its own. A failure shows on standard error."""
    stop = threading.Event()

    def repeat(job):
        for turn in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            job(turn)

    threads = [threading.Thread(target=repeat, args=(job,), daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    yield
    stop.set()
    for thread in threads:
        thread.join()


def preloading(model, setup, forks):
    session = load(model, setup)
    reap(forked(lambda: check_every_way(session, 100)))  # Before its first run.
    check_every_way(session, 0)
    workers = psutil.Process().children()

    def serve_and_close():
        check_every_way(session, os.getpid())
        session.close()

    with meanwhile(lambda turn: check(session, turn), lambda turn: check_every_way(session, turn)):
        for _ in range(int(forks)):
            reap(forked(serve_and_close), forked(lambda: None))
    assert psutil.Process().children() == workers


@on_each("setup", [*BACKENDS, "split", "streams"], always=["onnxruntime", "mindspore-lite"])
def test_children_of_a_busy_parent_are_right_and_leave_it_unharmed(setup, tmp_path, sized):
    apart(preloading, saved(graphs.mlp(), tmp_path), setup, sized(1, 5))


def forking_amid_loads(model, forks):
    def load_and_run(turn):
        with load(graphs.mlp(seed=turn), "onnxruntime") as session:
            check(session, weights=turn)

    def load_another(turn):
        with load(model, "armnn", cache=False) as session:
            check(session)

    graphs.mlp()  # What the test itself imports is no concern of hal's.
    # Nothing has been loaded yet, so the first forks meet half-imported modules too.
    with meanwhile(load_and_run, load_and_run, load_another):
        children = [forked(lambda: load_and_run(7)) for _ in range(int(forks))]
        reap(*children, forked(lambda: load_another(0)))


def test_a_child_can_load_whatever_other_threads_were_loading(tmp_path, sized):
    apart(forking_amid_loads, saved(graphs.mlp(), tmp_path), sized(3, 30))


FIRST_USE = """
import faulthandler, os, sys, threading, time
import hal
assert "pydantic" not in sys.modules

def use():
    hal.load(sys.argv[1], context=hal.Context(threads=1)).run([[1.0] * 8])

class Slow:
    def find_spec(self, name, *_):
        if name == sys.argv[2] and not importing.is_set():
            importing.set()
            time.sleep(0.2)

importing = threading.Event()
sys.meta_path.insert(0, Slow())
threading.Thread(target=use).start()
assert importing.wait(100)
if not (child := os.fork()):
    faulthandler.dump_traceback_later(60, exit=True)
    use()
    os._exit(0)
sys.exit(os.waitpid(child, 0)[1] != 0)
"""


@on_each("module", ["concurrent.futures", "pydantic.main", "numpy"], always=["pydantic.main"])
def test_a_fork_waits_for_another_threads_first_use_of_hal(module, tmp_path):
    program = [sys.executable, "-c", FIRST_USE, saved(graphs.mlp(), tmp_path), module]
    subprocess.run(program, check=True)


def forking_amid_a_hung_load(model):
    load(model, "onnxruntime").close()
    import onnxruntime

    make = onnxruntime.InferenceSession.__init__
    entered, turn = threading.Event(), threading.Lock()

    def stuck(*arguments, **options):
        entered.set()
        with turn:  # Like a lock inside the runtime, which a child would never get.
            return make(*arguments, **options)

    session = load(model, "onnxruntime")
    onnxruntime.InferenceSession.__init__ = stuck
    with turn:
        (loader := threading.Thread(target=load, args=(model, "onnxruntime"))).start()
        entered.wait()
        if not (child := os.fork()):
            check(session)
            check(load(model, "onnxruntime", cache=False))
            os._exit(0)
        reap(child)
    loader.join()


def test_a_fork_does_not_wait_out_a_load_and_the_child_avoids_its_locks(tmp_path):
    environment = os.environ | {"PYTHONWARNINGS": "ignore::DeprecationWarning"}
    apart(forking_amid_a_hung_load, saved(graphs.mlp(), tmp_path), patience=90, env=environment)


def pooling(model, method, log):
    requests = [graphs.random(1, 8, seed=seed) for seed in range(40)]
    session = load(model, "onnxruntime")
    with multiprocessing.get_context(method).Pool(2, serving.log_loads, [log]) as pool:
        for x, outputs in zip(requests, pool.imap(session.run, requests), strict=True):
            expect(outputs, x)
        loads = Path(log).read_text().split()
        assert len(loads) == len(set(loads)) > 0
        pool.map(hal.Session.close, [session] * 8, chunksize=1)
        expect(pool.apply(session.run, requests[:1]), requests[0])
    check(session)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_each_process_of_a_pool_loads_a_session_once(method, tmp_path):
    environment = os.environ | {"PYTHONWARNINGS": "ignore::DeprecationWarning"}
    apart(pooling, saved(graphs.mlp(), tmp_path), method, tmp_path / "loads", env=environment)


def copying(model):
    session = load(model, "onnxruntime")
    first, second = copy.deepcopy(session), copy.deepcopy(session)
    first.close()
    check(second)


def copying_in_a_child(model):
    (child := multiprocessing.get_context("fork").Process(target=copying, args=[model])).start()
    child.join()
    assert child.exitcode == 0


def test_copies_made_within_a_process_of_multiprocessing_are_independent(tmp_path):
    environment = os.environ | {"PYTHONWARNINGS": "ignore::DeprecationWarning"}
    apart(copying_in_a_child, saved(graphs.mlp(), tmp_path), env=environment)


def daemonising(model, dumps):
    options = hal.RunOptions(timeout=PATIENCE)
    session = load(model, "onnxruntime", cache=False, dump_dir=dumps)
    check(session, options=options)
    closed, closing = os.pipe()

    def outlive():
        os.close(closing)
        os.read(closed, 1)
        check(session, 1)
        check(session, 2, options=options)

    child = forked(outlive)
    check(session, 3)
    session.close()
    os.close(closing)
    reap(child)
    assert os.listdir(tempfile.gettempdir()) == []


def test_a_child_outlives_the_parents_session_and_tidies_up(tmp_path):
    (tmp_path / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
    apart(daemonising, saved(graphs.mlp(), tmp_path), tmp_path / "dumps", env=environment)
    assert len(list(Path(tmp_path, "dumps").glob("*.outputs.npz"))) == 4


def forking_openvino(model):
    session = load(model, "in-process")
    check(session)
    reap(forked(lambda: check(session)))
    check(session, 1)


@pytest.mark.full
def test_a_runtime_that_cannot_be_forked_in_process_moves_to_a_worker(tmp_path):
    apart(forking_openvino, saved(graphs.mlp(), tmp_path))


@pytest.mark.full
def test_every_kind_of_session_is_right_in_a_spawned_process(tmp_path, workers):
    model = saved(graphs.mlp(), tmp_path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for setup in ("split", "streams"):
            with load(model, setup, dump_dir=tmp_path / setup) as session:
                pool.submit(serving.check, session).result(PATIENCE)
            assert len(os.listdir(tmp_path / setup)) == 2
