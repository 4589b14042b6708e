"""What servers do to their own process: native threads beside greenlets, signals, descriptors."""

import multiprocessing
import operator
import os
import pickle
import signal
import sys
from pathlib import Path

import pytest

import graphs
import hal
from hal.storage import snapshot
from production.serving import (
    BACKENDS,
    PATIENCE,
    apart,
    check,
    expect,
    load,
    on_each,
    saved,
    started,
    succeeds,
)

THREAD_POOL = """
from gevent import monkey
monkey.patch_all()
import sys, gevent, graphs
from production.serving import check, expect, load
session = load(sys.argv[1], sys.argv[2], cache=False)

def client(number):
    check(session, number, rows=1 + number // 8)
    x = graphs.random(1, 8, seed=number)
    expect(session.submit(x).result(), x)
    for outputs in session.map([x] * 3):
        expect(outputs, x)

greenlets = [gevent.spawn(client, number) for number in range(4)]
gevent.get_hub().threadpool.map(client, range(32))
gevent.joinall(greenlets, raise_error=True)
session.close()
assert "of later shapes" in session.report["verify"].reason or sys.argv[2] == "split"
"""


@on_each("setup", [*BACKENDS, "isolated", "split", "streams"], always=["isolated"])
def test_gevents_thread_pool_shares_a_session_with_greenlets(setup, tmp_path):
    program = [sys.executable, "-c", THREAD_POOL, saved(graphs.mlp(), tmp_path), setup]
    with started(program, cwd=Path(graphs.__file__).parent) as process:
        succeeds(process)


def ignoring_children(model, setup):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with load(model, setup, cache=False) as session:
        check(session)
    assert signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN


@on_each("setup", BACKENDS, always=["mindspore-lite"])
def test_the_host_may_ignore_sigchld(setup, tmp_path):
    apart(ignoring_children, saved(graphs.mlp(), tmp_path), setup)


def daemonising(model, setup):
    snapshot.MAX_IN_MEMORY = 0  # So that the model's file is held open.
    session = load(model, setup)
    check(session)
    if child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.closerange(3, 256)
    own = [os.open(os.devnull, os.O_WRONLY) for _ in range(64)]
    check(session)
    session.close()
    for descriptor in own:
        os.write(descriptor, b"still open")


@on_each("setup", [*BACKENDS, "isolated"], always=["isolated"])
def test_a_daemon_may_close_every_descriptor_and_reuse_the_numbers(setup, tmp_path):
    apart(daemonising, saved(graphs.mlp(), tmp_path), setup)


def pool_that_cannot_load(model):
    session = hal.load(model)
    pickled = pickle.dumps(session)
    os.unlink(model)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        stale = Unpickled(pickled)
        for use in (operator.methodcaller("run", [[0.0] * 8]), operator.attrgetter("inputs")):
            with pytest.raises(hal.ModelError, match="has changed since it was loaded"):
                pool.apply_async(use, [stale]).get(PATIENCE / 2)
        expect(pool.apply(session.run, [x := graphs.random(1, 8)]), x)


class Unpickled:
    """Arrives as what these bytes hold."""

    def __init__(self, pickled):
        self.pickled = pickled

    def __reduce__(self):
        return pickle.loads, (self.pickled,)


def test_a_load_that_fails_in_a_pool_is_the_tasks_error(tmp_path):
    apart(pool_that_cannot_load, saved(graphs.mlp(), tmp_path))
