"""What `hal tune` picks for ResNet-18 on the example plugin for ncnn, which must be installed.

It takes about a minute, on one thread.
"""

import argparse
import tempfile
from pathlib import Path

import hal
import workloads
from measuring import machine


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    samples = [feeds for feeds, _ in workloads.photos(arguments.data)]
    with tempfile.TemporaryDirectory() as folder:
        tuning = hal.tune(
            arguments.models / "resnet18.onnx",
            samples,
            Path(folder, "tuned.json"),
            backend="ncnn",
            context=hal.Context(threads=1),
            min_agreement=0.9,
        )
    print(machine())
    for attempt in tuning.attempts:
        print(f"{attempt.candidate}: {attempt.speedup or 0:.2f}x, {attempt.verdict}")
    print(tuning.entry.accuracy, *tuning.notes, sep="\n")


if __name__ == "__main__":
    main()
