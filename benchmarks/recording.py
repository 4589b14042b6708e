"""What `record_dir` adds to a model of about 10 ms. It takes about a minute."""

import argparse
import itertools
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx

import hal
from measuring import machine, print_table

SECONDS = 0.01
BLOCK = 10
INPUTS = {"128 tokens (1 kB)": (1, 256), "a 224 x 224 image (602 kB)": (1, 3, 224, 224)}


def chain(shape, layers):
    """Products of constants, scaled by one value of the input so that none folds away."""
    steps = "\n".join(f"h{n + 1} = MatMul(h{n}, w)" for n in range(layers))
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21]>
        g (float{list(shape)} x) => (float[256, 256] y) {{
            peak = ReduceMax<keepdims = 0>(x) \n h0 = Mul(w, peak) \n {steps}
            y = Identity(h{layers}) }}"""
    )
    weights = np.linalg.qr(np.random.default_rng(0).standard_normal((256, 256)))[0]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(weights), "w"))
    return model


def seconds(session, x, numbers, clock):
    began = clock()
    for number in numbers:
        x.flat[0] = number  # A repeat wouldn't be written.
        session.run(x)
    return clock() - began


def row(label, shape, requests, context, clock):
    """Totals rather than medians, since the few requests that are written carry the cost."""
    x = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    with hal.load(chain(shape, 20), context=context) as probe:
        each = min(seconds(probe, x, range(BLOCK), clock) for _ in range(5)) / BLOCK
    model = chain(shape, round(20 * SECONDS / each))
    times = {"plain": [], "recording": []}
    # The recorder budgets by the time between its requests, which the plain ones mustn't add to.
    own_time = SimpleNamespace(perf_counter=lambda: clock() - sum(times["plain"]))
    with (
        mock.patch("hal.session.recording.time", own_time),
        tempfile.TemporaryDirectory() as folder,
        hal.load(model, context=context) as plain,
        hal.load(model, context=context.replace(record_dir=folder)) as recording,
    ):
        turns = [("plain", plain), ("recording", recording)]
        for first in range(0, requests, BLOCK):
            turns.reverse()
            for name, session in turns:
                times[name].append(seconds(session, x, range(first, first + BLOCK), clock))
        writing, base = recording._dumper._recorder._seconds_writing, sum(times["plain"])
        kept = len(list(Path(folder).glob("*/*.npz")))
    slowdown = f"{sum(times['recording']) / base:.3f}"
    return label, f"{1e3 * base / requests:.1f} ms", slowdown, f"{writing / base:.2%}", kept


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument(
        "--cpu-time", action="store_true", help="On one thread, for a busy machine."
    )
    arguments = parser.parse_args()
    context = hal.Context(verify=False, threads=1 if arguments.cpu_time else None)
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    print(machine(), end="\n\n")
    print_table(
        ["Input", "A run", "With recording", "Time spent writing", "Files kept"],
        itertools.starmap(
            row, ((*each, arguments.requests, context, clock) for each in INPUTS.items())
        ),
    )


if __name__ == "__main__":
    main()
