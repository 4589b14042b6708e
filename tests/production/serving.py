"""Sessions as a service would have them, and watching the processes that it runs in."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

import graphs
import hal

BACKENDS = ["onnxruntime", "openvino", "mindspore-lite", "armnn"]
_CPU_REF = {"threads": 1, "options": {"armnn": {"compute": "CpuRef"}}}
SETUPS = {
    **{name: (name, {}) for name in BACKENDS},
    "armnn": ("armnn", _CPU_REF),
    "isolated": ("onnxruntime", {"isolate": True}),
    "in-process": ("openvino", {"isolate": False}),
    "split": ("armnn", {**_CPU_REF, "fallback": "onnxruntime", "force_unsupported": ["Add"]}),
    "streams": ("onnxruntime", {"streams": 2}),
}
PATIENCE = 180
"""Far more than anything needs on a busy machine, and far less than an endless run takes."""


def on_each(argument, values, always):
    """Parametrise a test. Values that aren't among `always` are tried only under --full."""
    marked = [pytest.param(v, marks=() if v in always else pytest.mark.full) for v in values]
    return pytest.mark.parametrize(argument, marked)


def load(model, setup, **fields):
    backend, own = SETUPS[setup]
    return hal.load(model, backend, hal.Context(**{"threads": 2, **own, **fields}))


def saved(model, folder, name="model.onnx"):
    onnx.save(model, folder / name)
    return folder / name


def check(session, seed=0, rows=1, width=8, weights=0, **arguments):
    """Run `graphs.mlp` on inputs that no other seed has."""
    x = graphs.random(rows, width, seed=seed)
    expect(session.run(x, **arguments), x, weights)


def expect(outputs, x, weights=0):
    wanted = graphs.mlp_result(x, weights)
    assert outputs["y"].shape == wanted.shape
    assert np.abs(outputs["y"] - wanted).max() < 1e-3


def log_loads(path):
    """From now on, each session that this process opens adds the process's id to the file."""
    initialise = hal.Session.__init__

    def logged(*arguments, **options):
        with open(path, "a") as log:
            print(os.getpid(), file=log)
        initialise(*arguments, **options)

    hal.Session.__init__ = logged


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def names_below(folder):
    """`Path.glob` raises if another process removes a folder meanwhile, and `os.walk` doesn't."""
    return {name for _, folders, files in os.walk(folder) for name in folders + files}


def gone(process):
    try:
        # The main thread is a zombie before the others have ended and the pipes have closed.
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def computing(processes, seconds=0.3):
    """Wait until these have worked for a while."""

    def spent():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = spent()
    eventually(lambda: spent() > before + seconds)


def command(function, *arguments):
    """What calls a function of a test file in a new interpreter. Its arguments arrive as text."""
    code = (
        "import runpy, signal, sys; signal.alarm(900); "  # Even if the tests are killed, it ends.
        f"sys.path.insert(0, {str(Path(graphs.__file__).parent)!r}); "
        f"runpy.run_path({function.__code__.co_filename!r})[{function.__name__!r}](*sys.argv[1:])"
    )
    return [sys.executable, "-c", code, *map(str, arguments)]


@contextlib.contextmanager
def started(arguments, **options):
    """A program in the foreground of a terminal of its own, as far as signals can tell."""
    with subprocess.Popen(
        list(map(str, arguments)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell ignores Ctrl-C for what it runs in the background, and that is inherited.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def ctrl_c(process):
    os.killpg(process.pid, signal.SIGINT)


def says(process, line):
    heard = process.stdout.readline()
    assert heard == f"{line}\n", heard or process.stderr.read()


def say(line):
    print(line, flush=True)


def succeeds(process, patience=PATIENCE):
    """It ends with no error and no complaint."""
    printed, complaints = process.communicate(timeout=patience)
    assert (process.returncode, complaints) == (0, ""), (
        f"{process.returncode}\n{printed}{complaints}"
    )
    return printed


def apart(function, *arguments, prefix=(), patience=PATIENCE, **options):
    with started([*prefix, *command(function, *arguments)], **options) as process:
        return succeeds(process, patience)
