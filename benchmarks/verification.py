"""What verification costs each token, when distilgpt2 generates with a KV cache."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import hal
from measuring import interleaved, machine, print_table

TOKENS = 70
EARLY = 3


def generate(path, backend, verify):
    """The seconds for each token. The cache is new, so nothing has been verified before."""
    with tempfile.TemporaryDirectory() as cache:
        context = hal.Context(verify=verify, cache_dir=cache)
        with hal.load(path, backend, context) as session:
            names = [spec.name for spec in session.inputs]
            start = np.random.default_rng(0).standard_normal((1, 12, 1, 64), np.float32) / 10
            values, seconds = [np.array([[464]]), *[start] * (len(names) - 1)], []
            for _ in range(TOKENS):
                began = time.perf_counter()
                logits, *past = session.run(dict(zip(names, values, strict=True))).values()
                seconds.append(time.perf_counter() - began)
                values = [logits.argmax(axis=-1), *past]
    return seconds


def figures(runs):
    parts = [
        [*seconds[:EARLY], max(seconds[EARLY:]), statistics.median(seconds[EARLY:])]
        for seconds in runs
    ]
    return [f"{statistics.median(part) * 1000:,.0f} ms" for part in zip(*parts, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="where `make models` put them")
    path = parser.parse_args().models / "distilgpt2.onnx"
    print(machine(), end="\n\n")
    rows = []
    for backend in ("openvino", "onnxruntime"):
        sides = {
            label: lambda backend=backend, verify=verify: generate(path, backend, verify)
            for label, verify in (("off", False), ("on", True))
        }
        rows += [(backend, label, *figures(runs)) for label, runs in interleaved(sides, 3).items()]
    later = ("Slowest later one", "Median later one")
    print_table(("Backend", "Verification", "Token 1", "Token 2", "Token 3", *later), rows)


if __name__ == "__main__":
    main()
