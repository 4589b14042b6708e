"""What hal.InferenceSession and `hal exec` cost. It takes about 20 s."""

import functools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import hal
from measuring import interleaved, machine, print_table, timer
from overhead import row, small_model

FEEDS = {"x": np.ones((1, 8), np.float32)}
HAL_EXEC = [sys.executable, "-m", "hal", "exec", "--"]


def calls(path, *arguments):
    """The raw session is timed outside the patch, and hal's inside it."""
    import onnxruntime

    def contender(session):
        return timer(lambda _: session.run(*arguments), [None] * 5000)

    raw = contender(onnxruntime.InferenceSession(path))
    ours = contender(hal.InferenceSession(path))

    def patched():
        with hal.patch(quiet=True):
            return contender(onnxruntime.InferenceSession(path))()

    return interleaved({"raw": raw, "hal": ours, "patched": patched}, 21)


def seconds_to_run(command, environment=None):
    began = time.perf_counter()
    subprocess.run(command, env=environment, check=True)
    return time.perf_counter() - began


def rows(folder):
    tiny = small_model(folder, "tiny", "(float[n, 8] x) => (float[n, 8] y) { y = Relu(x) }")
    times = calls(tiny, ["y"], FEEDS)
    yield row("`hal.InferenceSession.run`, tiny model", times, "µs")
    yield row("The same under `hal.patch`", times | {"hal": times["patched"]}, "µs")

    import onnxruntime

    times = calls(tiny, ["y"], FEEDS, onnxruntime.RunOptions())
    yield row("With a `RunOptions`", times, "µs")

    both = "(float[n, 8] x) => (float[n, 8] y, float[n, 8] z) { y = Relu(x) \n z = Neg(x) }"
    times = calls(small_model(folder, "both", both), ["y"], FEEDS)
    yield row("Naming one of two outputs", times, "µs")

    idle = [sys.executable, "-c", "pass"]
    show = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
    inherited = json.loads(subprocess.check_output([*HAL_EXEC, *show]))
    commands = {"raw": (idle,), "hal": (idle, inherited), "exec": ([*HAL_EXEC, *idle],)}
    runs = {name: functools.partial(seconds_to_run, *given) for name, given in commands.items()}
    times = interleaved(runs, 21)
    yield row("Each Python under `hal exec` that never imports the runtime", times, "ms")
    yield row("The first one, with `hal exec` itself", times | {"hal": times["exec"]}, "ms")


if __name__ == "__main__":
    print(machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        print_table(("Case", "Raw", "hal", "Added", "Ratio"), list(rows(Path(scratch))))
