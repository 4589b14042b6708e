"""hal in other people's processes: gevent, gunicorn, service managers and closed descriptors."""

import ast
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import graphs
from production.serving import (
    BACKENDS,
    PATIENCE,
    check,
    command,
    eventually,
    expect,
    gone,
    load,
    on_each,
    saved,
    say,
    says,
    started,
    succeeds,
)

ROOT = Path(__file__).parents[2]
WITH_WORKERS = ["isolated", *BACKENDS[1:]]


def private_names(source):
    """Of the standard library, with the C API and the means to read other threads' stacks."""
    tree, modules = ast.parse(source), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for alias in node.names:
                parts = [*filter(None, [getattr(node, "module", "")]), alias.name]
                parts = ".".join(parts).split(".")
                if parts[0] in sys.stdlib_module_names:
                    modules.add(alias.asname or parts[-1 if hasattr(node, "module") else 0])
                    yield from (part for part in parts if re.match("_[^_]", part))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            name = ast.unparse(node)
            private = name.partition(".")[0] in modules and re.match("_[^_]", node.attr)
            if private and name != "os._exit":  # Which is documented.
                yield name
    yield from re.findall(
        r"\b(?:pythonapi|_?Py_\w+|_at_fork_reinit|_is_owned|set_wakeup_fd)\b", source
    )


def test_no_private_name_of_cpython_is_used():
    planted = "import _imp, sys\nfrom threading import _register_atexit\nsys._current_frames()"
    assert len([*private_names(planted + "\nlock._at_fork_reinit(); c.pythonapi.Py_IncRef")]) == 6
    sources = [f for top in ("hal", "plugins", "conformance") for f in (ROOT / top).rglob("*.py")]
    assert len(sources) > 100
    assert not [(file, name) for file in sources for name in private_names(file.read_text())]


HOOKS = """
import os, sys, threading
hooks = []
os.register_at_fork = lambda **named: hooks.extend(h.__module__ for h in named.values())
import hal
assert hooks == []
from hal import *
assert not any(str(hook).startswith("hal") for hook in hooks), hooks
load(sys.argv[1]), load(sys.argv[1])
assert hooks.count("hal.system.forking") == 4
"""


def test_fork_hooks_come_with_the_first_load(tmp_path):
    subprocess.run([sys.executable, "-c", HOOKS, saved(graphs.mlp(), tmp_path)], check=True)


GREENLETS = """
import sys
from gevent import monkey
if sys.argv[3] == "first":
    monkey.patch_all()
import gevent, graphs
from production.serving import check, eventually, expect, gone, load
session = load(sys.argv[1], sys.argv[2])
if sys.argv[3] == "late":
    check(session)
    monkey.patch_all(ssl=False)
    import psutil
    (worker := psutil.Process().children()[0]).kill()
    eventually(lambda: gone(worker))

def client(number):
    for turn in range(10):
        check(session, 100 * number + turn, rows=1 + turn % 2)
    expect(session.submit(x := graphs.random(1, 8, seed=number)).result(), x)

gevent.joinall([gevent.spawn(client, number) for number in range(8)], raise_error=True)
with load(sys.argv[1], sys.argv[2]) as another:
    check(another)
    turns = []
    gevent.spawn(turns.append, 1)
    check(another)
    assert turns or sys.argv[2] in ("onnxruntime", "streams"), "the other greenlets were held up"
session.close()
with gevent.get_hub().threadpool.apply(load, sys.argv[1:3]) as threaded:
    gevent.get_hub().threadpool.apply(check, [threaded])
    check(threaded)
"""


@on_each(
    "case",
    [*(f"{setup} first" for setup in (*BACKENDS, "isolated", "split", "streams")), "isolated late"],
    always=["armnn first", "isolated late"],
)
def test_greenlets_each_get_their_own_answer(case, tmp_path):
    program = [sys.executable, "-c", GREENLETS, saved(graphs.mlp(), tmp_path), *case.split()]
    with started(program, cwd=ROOT / "tests") as process:
        succeeds(process)


APPLICATION = """
import json, hal
session = hal.load("model.onnx", context=hal.Context(threads=2, isolate=ISOLATE))
session.submit([[1.0] * 8]).result()

def application(environ, start_response):
    x = json.load(environ["wsgi.input"])
    y = (session.run(x) if x[0][0] > 0 else session.submit(x).result())["y"]
    start_response("200 OK", [])
    return [json.dumps(y.tolist()).encode()]
"""


@on_each("isolate", [True, False], always=[True])
@on_each("flags", ["--preload", "--workers=1"], always=["--preload"])
def test_gunicorn_with_gevent_workers(flags, isolate, tmp_path):
    saved(graphs.mlp(), tmp_path)
    (tmp_path / "served.py").write_text(f"ISOLATE = {isolate}{APPLICATION}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def ask(seed):
            x = graphs.random(1, 8, seed=seed)
            with opener.open(address, json.dumps(x.tolist()).encode(), PATIENCE) as reply:
                expect({"y": np.array(json.load(reply))}, x)

        gunicorn = [sys.executable, "-m", "gunicorn", "-k", "gevent", "--no-control-socket", flags]
        gunicorn += ["-b", f"fd://{listener.fileno()}", "served"]
        with started(gunicorn, cwd=tmp_path, pass_fds=[listener.fileno()]) as server:
            with ThreadPoolExecutor(8) as clients:
                list(clients.map(ask, range(80)))
            family = psutil.Process(server.pid).children(recursive=True)
            server.terminate()
            log = server.communicate(timeout=PATIENCE)[1]
    assert (server.returncode, "Traceback" in log) == (0, False), log
    eventually(lambda: all(map(gone, family)))


def without_standard_descriptors(model, setup, closed):
    def close():
        for descriptor in map(int, closed):
            os.close(descriptor)

    close()
    with load(model, setup, verbose=True, cache=False) as session:
        check(session)
        close()
        for seed in range(2):  # The shared memory grows, which takes descriptors.
            check(session, seed, rows=1000)
    os._exit(0)


@on_each(
    "case",
    [*(f"{setup} 012" for setup in (*BACKENDS, "isolated")), "isolated 0", "isolated 1"],
    always=["isolated 012"],
)
def test_standard_descriptors_may_be_closed(case, tmp_path):
    program = command(without_standard_descriptors, saved(graphs.mlp(), tmp_path), *case.split())
    with started(program) as process:
        complaints = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 0, complaints


def draining(model, setup):
    stops = []
    signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
    say("loading")
    session = load(model, setup)
    workers = psutil.Process().children()
    say("serving")
    stops.clear()
    while len(stops) < 20:
        check(session, len(stops))
    assert psutil.Process().children() == workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    while True:
        check(session)


@on_each("setup", WITH_WORKERS, always=["isolated"])
def test_workers_outlast_a_sigterm_to_the_whole_service_but_not_their_host(setup, tmp_path):
    with started(command(draining, saved(graphs.mlp(), tmp_path), setup)) as process:
        says(process, "loading")
        host, workers = psutil.Process(process.pid), set()

        def signalled_to_the_end():
            """As systemd does, since a worker has a process group of its own."""
            for worker in host.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    workers.add(worker)
                    worker.terminate()
            os.killpg(process.pid, signal.SIGTERM)
            return process.poll() is not None

        eventually(signalled_to_the_end)
        printed, complaints = process.communicate(timeout=PATIENCE)
    assert (process.returncode, printed, complaints) == (-signal.SIGTERM, "serving\n", "")
    assert workers
    eventually(lambda: all(map(gone, workers)))
