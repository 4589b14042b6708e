"""Files per second through `hal.run_folder` against a plain loop, and memory as folders grow.

The model does almost nothing, so that the figures are those of the files.
"""

import argparse
import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import hal
from measuring import interleaved, machine, print_table, ratio

SIZES = {"32 B": ((1, 8), 3000), "600 kB": ((1, 3, 224, 224), 300), "25 MB": ((6, 1024, 1024), 10)}
PEAK = """
import re, sys, hal
hal.run_folder(*sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def make_job(folder, shape, count):
    text = f"(float{list(shape)} x) => (float{list(shape)} y) {{ y = Relu(x) }}"
    header = '<ir_version: 10, opset_import: ["": 21]>'
    (folder / "in").mkdir(parents=True)
    onnx.save(onnx.parser.parse_model(f"{header} graph {text}"), folder / "model.onnx")
    generator = np.random.default_rng(0)
    for number in range(count):
        np.savez(folder / "in" / f"{number}.npz", x=generator.standard_normal(shape, np.float32))
    return folder / "model.onnx", folder / "in", folder / "out"


def plain_loop(model, inputs, outputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    outputs.mkdir()
    for path in inputs.iterdir():
        with np.load(path) as arrays:
            np.savez(outputs / path.name, y=session.run(None, dict(arrays))[0])


def through_hal(*job, scheduler=None):
    assert not hal.run_folder(*job, scheduler=scheduler).failed


def contender(run, job, clock, resume=False):
    def seconds():
        shutil.rmtree(job[2], ignore_errors=True)
        if resume:
            run(*job)
        os.sync()  # So that no contender waits for another's writes.
        began = clock()
        run(*job)
        return clock() - began

    return seconds


def speed(folder, arguments):
    clock = time.thread_time if arguments.cpu_time else time.perf_counter
    rows = []
    for size, (shape, count) in SIZES.items():
        count = max(2, int(count * arguments.scale))
        job = make_job(folder / size, shape, count)
        contenders = {
            "Plain loop": contender(plain_loop, job, clock),
            "hal": contender(through_hal, job, clock),
            "hal, nothing to redo": contender(through_hal, job, clock, resume=True),
        }
        if arguments.scheduler:
            there = functools.partial(through_hal, scheduler=arguments.scheduler)
            contenders["hal on Dask"] = contender(there, job, time.perf_counter)
        times = interleaved(contenders, arguments.rounds)
        rates = [f"{count / statistics.median(seconds):,.0f}" for seconds in times.values()]
        rows.append([size, count, *rates, f"{ratio(times['Plain loop'], times['hal']):.2f}x"])
        shutil.rmtree(folder / size)
    print("Files per second:\n")
    print_table(["Each input and output", "Files", *contenders, "hal against the loop"], rows)


def memory(folder, arguments):
    rows = []
    for count in (1000, 100_000):
        count = max(2, int(count * arguments.scale))
        job = make_job(folder / str(count), (1, 8), count)
        hal.load(job[0]).close()  # So that both sizes find it in the cache.
        kilobytes = subprocess.check_output([sys.executable, "-c", PEAK, *job])
        rows.append([f"{count:,}", f"{int(kilobytes) * 1024 / 1e6:.1f} MB"])
    print_table(["Files", "Peak memory"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="Multiplies the numbers of files.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="For a machine that is busy.")
    parser.add_argument("--scheduler", help="The address of a Dask cluster to time as well.")
    arguments = parser.parse_args()
    print(machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        speed(Path(folder), arguments)
        memory(Path(folder), arguments)


if __name__ == "__main__":
    main()
