"""The time from a new process to its first result, against ONNX Runtime used directly.

"Empty" is the cache of a new container. With a warm one, the model is prepared and verified.
A small model takes about a minute.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import interleaved, machine, print_table, ratio

PROGRAM = "import sys, numpy as np; inputs = dict(np.load(sys.argv[2])); %s; print(flush=True)"
RAW = PROGRAM % "import onnxruntime as o; s = o.InferenceSession(sys.argv[1]); s.run(None, inputs)"
API = PROGRAM % "import hal; s = hal.load(sys.argv[1]); s.run(inputs)"
# In a process of its own, since a child's peak memory is at least its parent's.
INPUTS = """import sys, numpy as np, hal
from hal.tools.random_inputs import random_inputs
specs = hal.load(sys.argv[1], context=hal.Context(cache=False)).inputs
np.savez(sys.argv[2], **random_inputs(specs, int(sys.argv[3]), {}))"""
WAYS = {
    "`hal.load`": ["-c", API],
    "`hal run`": ["-m", "hal", "run", "--json"],
    "`hal exec`": ["-m", "hal", "exec", "-q", "--", sys.executable, "-c", RAW],
}


def started(arguments, environment, cpu_time):
    """The seconds to the first line of output, and the peak memory in MB."""
    began, command = time.perf_counter(), [sys.executable, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout.readline(), f"{command} failed"
        seconds = time.perf_counter() - began
        process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime if cpu_time else seconds, usage.ru_maxrss / 1024


def rows(model, folder, rounds, cpu_time):
    # As after `pip install`, every module has its bytecode.
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    inputs = folder / "inputs.npz"

    def contender(arguments, home):
        def run():
            with tempfile.TemporaryDirectory() as empty:
                own = environment | {"HAL_HOME": str(home or empty)}
                return started([*arguments, model, inputs], own, cpu_time)

        return run

    for seed in range(3):  # As many as are verified.
        subprocess.run([sys.executable, "-c", INPUTS, model, inputs, str(seed)], check=True)
        for arguments in WAYS.values():
            contender(arguments, folder)()
    contenders = {"raw": contender(["-c", RAW], folder)}
    for way, arguments in WAYS.items():
        contenders[way, "warm"] = contender(arguments, folder)
        contenders[way, "empty"] = contender(arguments, None)
    results = interleaved(contenders, rounds)
    raw = [seconds for seconds, _ in results["raw"]]
    for name, runs in results.items():
        times, peaks = zip(*runs, strict=True)
        labels = ("ONNX Runtime", "") if name == "raw" else name
        figures = f"{statistics.median(times) * 1e3:.0f} ms", f"{ratio(times, raw):.2f}"
        yield model.name, *labels, *figures, f"{statistics.median(peaks):.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="ONNX files that take random inputs")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cpu-time", action="store_true", help="of whole processes, on a busy CPU")
    arguments = parser.parse_args()
    print(machine(), end="\n\n")
    found = []
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            found += rows(model, Path(folder), arguments.rounds, arguments.cpu_time)
    print_table(("Model", "Through", "Cache", "Time", "Ratio", "Peak memory"), found)


if __name__ == "__main__":
    main()
