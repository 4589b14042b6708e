"""Tuned hal against ONNX Runtime's CUDA provider as it comes, at batch 1, from host to host.

It builds its networks itself, so it needs only hal and onnxruntime-gpu. Accuracy is against fp32 on
the CPU, on inputs that the tuner never saw. It exits with 1 if CUDA misses the goal.
"""

import argparse
import math
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import hal
import random_networks
from measuring import interleaved, machine, print_table, ratio, timer

GOAL_SPEEDUP, GOAL_COSINE = 2, 0.9999
PROVIDERS = {
    "cuda": "CUDAExecutionProvider",
    "webgpu": "WebGpuExecutionProvider",
    "cpu": "CPUExecutionProvider",
}
NETWORKS = {
    "ResNet-50": random_networks.resnet,
    "6-layer encoder, 128 tokens": random_networks.encoder,
}
TINY_NETWORKS = {
    "tiny ResNet": lambda: random_networks.resnet(blocks=(1, 1), width=4, pixels=16),
    "tiny encoder": lambda: random_networks.encoder(layers=1, width=16, heads=2, tokens=8),
}
SAMPLES, SLICE_SECONDS, ROUNDS = 32, 0.2, 21


def cosine(actual, expected):
    a, b = actual.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def raw(path, provider):
    """With no option set. A provider that is a plugin must be registered, which hal has done."""
    import onnxruntime

    name, options = PROVIDERS[provider], onnxruntime.SessionOptions()
    if provider == "webgpu":
        devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]
        options.add_provider_for_devices(devices[:1], {})
        session = onnxruntime.InferenceSession(path, options)
    else:
        session = onnxruntime.InferenceSession(path, options, providers=[name])
    if session.get_providers()[0] != name:
        sys.exit(f"ONNX Runtime fell back from {name} to {session.get_providers()[0]}")
    return lambda feeds: session.run(None, feeds)[0]


def compare(build, folder, arguments):
    """The entry that tuning chose, each contender's seconds in each round, and its least cosine."""
    model, draw = build()
    path, random = folder / "model.onnx", np.random.default_rng(1)
    onnx.save(model, path)
    seen, unseen = ([draw(random) for _ in range(SAMPLES)] for _ in range(2))
    context = hal.Context(
        options={"onnxruntime": {"provider": arguments.provider}},
        tuned_file=folder / "tuned.json",
        cache=False,
    )
    tuning = hal.tune(
        path,
        seen,
        backend="onnxruntime",
        context=context.replace(tuning_level=arguments.level),
        min_cosine=GOAL_COSINE,
        time_limit=arguments.time_limit,
    )
    print_table(
        ("Candidate", "Over untuned hal", "Verdict"),
        (
            (a.candidate, f"{a.speedup:.2f}x" if a.speedup else "", a.verdict)
            for a in tuning.attempts
        ),
    )
    # Strict, so that an entry which didn't apply can't be timed as if it had.
    with hal.load(path, context=context.replace(strict=True)) as session:
        output = session.outputs[0].name
        runs = {"raw": raw(path, arguments.provider), "hal": lambda x: session.run(x)[output]}
        expected = list(map(raw(path, "cpu"), unseen))
        cosines = {name: min(map(cosine, map(run, unseen), expected)) for name, run in runs.items()}
        count = math.ceil(SLICE_SECONDS / timer(runs["raw"], unseen)())
        requests = (unseen * math.ceil(count / SAMPLES))[:count]
        timers = {name: timer(run, requests) for name, run in runs.items()}
        return tuning.entry, interleaved(timers, 3 if arguments.tiny else ROUNDS), cosines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--provider", choices=PROVIDERS, default="cuda")
    parser.add_argument("--level", choices=("rapid", "normal", "exhaustive"), default="normal")
    parser.add_argument("--time-limit", type=float, default=200, help="for each network, seconds")
    parser.add_argument("--tiny", action="store_true", help="small networks, to try the script")
    arguments = parser.parse_args()
    rows, met = [], True
    for name, build in (TINY_NETWORKS if arguments.tiny else NETWORKS).items():
        with tempfile.TemporaryDirectory() as folder:
            entry, seconds, cosines = compare(build, Path(folder), arguments)
        speedup = ratio(seconds["raw"], seconds["hal"])
        met &= speedup >= GOAL_SPEEDUP and cosines["hal"] >= GOAL_COSINE
        times = (f"{1000 * statistics.median(values):.3f}" for values in seconds.values())
        least = (f"{value:.6f}" for value in cosines.values())
        rows.append((name, *times, f"{speedup:.2f}x", *least, entry.candidate))
    print(f"{entry.hardware}; ONNX Runtime {entry.runtime_version}; {machine()}\n")
    headings = (
        "Defaults, ms",
        "Tuned, ms",
        "Speed-up",
        "Least cosine, defaults",
        "Tuned",
        "Choice",
    )
    print_table(("Network", *headings), rows)
    if arguments.provider == "cuda" and not arguments.tiny:
        print(f"The goal, {GOAL_SPEEDUP}x at {GOAL_COSINE}, is {'met' if met else 'missed'}.")
        sys.exit(not met)


if __name__ == "__main__":
    main()
