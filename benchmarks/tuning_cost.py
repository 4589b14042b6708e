"""How long `hal tune` takes on ResNet-50, and the most memory that all its processes hold."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import workloads
from measuring import machine, print_table

RUNS = (("rapid", 50), ("rapid", 500), ("normal", 500))


def resident(process):
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_info().rss
    return total


def tune(model, samples, level):
    arguments = ["--samples", samples, "--min-agreement", "0.95", "--tuning-level", level]
    arguments += ["--output", samples.with_suffix(".json"), "--json"]
    began, peak = time.monotonic(), 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(
            [sys.executable, "-m", "hal", "tune", model, *arguments],
            stdout=output,
            stderr=subprocess.DEVNULL,
        )
        while process.poll() is None:
            peak = max(peak, resident(process))
            time.sleep(0.2)
        output.seek(0)
        entry = json.load(output)["entry"]
    found = f"{entry['candidate']}, {entry['speedup']:.2f}x"
    return f"{time.monotonic() - began:.0f} s", f"{peak / 1e9:.2f} GB", found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="where `make models` put them")
    parser.add_argument("data", type=Path, help="the folder of public data")
    arguments = parser.parse_args()
    pixels = np.concatenate([inputs["pixels"] for inputs, _ in workloads.photos(arguments.data)])
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        samples = Path(folder, "samples.npz")
        for level, count in RUNS:
            np.savez(samples, pixels=pixels[:count])
            size = f"{count} ({pixels[:count].nbytes / 1e6:.0f} MB)"
            rows.append((level, size, *tune(arguments.models / "resnet50.onnx", samples, level)))
    print(machine(), end="\n\n")
    print_table(("Level", "Samples", "Time", "Peak memory", "What it chose"), rows)


if __name__ == "__main__":
    main()
