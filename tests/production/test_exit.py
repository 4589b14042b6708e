"""Queued work while Python exits, and under gevent."""

import subprocess
import sys
from pathlib import Path

import pytest

import graphs
from production.serving import PATIENCE

PRELUDE = """
import atexit, sys, threading
import graphs, hal

x = graphs.random(1, 8)

def load():
    return hal.load(graphs.mlp(), context=hal.Context(streams=2, max_batch=4))

def count(results):
    print(sum(abs(r["y"] - graphs.mlp_result(x)).max() < 1e-4 for r in results), flush=True)

def both(session):
    count(session.map([x] * 50))
    count(future.result() for future in [session.submit(x) for _ in range(50)])

def after_main(work, daemon=False):
    threading.Thread(target=lambda: (threading.main_thread().join(), work()), daemon=daemon).start()
"""
UNAWAITED = """
session = load()
futures = [session.submit(x) for _ in range(50)]
atexit.register(lambda: count(future.result(0) for future in futures))
"""
GEVENT = "from gevent import monkey; monkey.patch_all()\n"
PROGRAMS = {
    "used before and after": ("both(s := load()); after_main(lambda: both(s))", 4),
    "loaded after": ("after_main(lambda: both(load()))", 2),
    "in an atexit handler": ("atexit.register(both, load())", 2),
    "nobody waits": (UNAWAITED, 1),
    "a daemon never stops": (
        """
def feed(session):
    try:
        while True:
            session.submit(x)
    except hal.RunError:
        pass
both(s := load())
threading.Thread(target=feed, args=[s], daemon=True).start()
""",
        2,
    ),
    "gevent": (
        "import gevent; s = load()\n"
        "gevent.joinall([gevent.spawn(both, s) for _ in range(3)], raise_error=True)" + UNAWAITED,
        7,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_request_is_answered_and_the_process_ends(name):
    program, rounds = PROGRAMS[name]
    ended = subprocess.run(
        [sys.executable, "-c", GEVENT * (name == "gevent") + PRELUDE + program],
        cwd=Path(graphs.__file__).parent,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (ended.returncode, ended.stderr, ended.stdout) == (0, "", "50\n" * rounds)
