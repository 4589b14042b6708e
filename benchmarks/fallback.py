"""What splitting a model costs: on a new shape, on each run, and once to find the pieces.

Usage: python benchmarks/fallback.py [MODELS_FOLDER]
Without the folder, only new shapes are measured.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import psutil

import hal
from hal.config import registry
from hal.model import read_model
from hal.session.fallback.splitting import write_split
from hal.storage.cache import Cache

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import published

FALLBACK = "onnxruntime"
SPLITS = [
    ("mindspore-lite", ["MaxPool"], 40),
    ("mindspore-lite", ["Add"], 40),
    ("openvino", ["MaxPool"], 40),
    ("openvino", ["Add"], 40),
    ("armnn", ["MaxPool"], 2),
]


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def steady(session, feeds, repeats):
    """With the machine to itself: the threads of whatever ran before have stopped spinning."""
    time.sleep(0.05)
    return statistics.median([seconds(session.run, feeds) for _ in range(repeats)])


def pieces_of(path, backend, forced, image, folder, resources):
    """Each piece as a session of its own, with the inputs that it gets in the whole."""
    model = read_model(path, Cache(None))
    known = {i: "" for i, (_, op_type) in enumerate(model.description.nodes) if op_type in forced}
    values = {model.description.inputs[0].name: image}
    shapes = {name: array.shape for name, array in values.items()}
    for part in write_split(model, registry.plugin(backend), shapes, known, folder).parts:
        side = backend if part.native else FALLBACK
        session = hal.load(folder / part.file, side, hal.Context(verify=False, cache=False))
        feeds = {spec.name: values[spec.name] for spec in resources.enter_context(session).inputs}
        values |= session.run(feeds)
        yield session, feeds


def run_cost(path, backend, forced, runs):
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    context = hal.Context(fallback=FALLBACK, force_unsupported=forced, verify=False)
    with contextlib.ExitStack() as resources:
        folder = Path(resources.enter_context(tempfile.TemporaryDirectory()))
        pieces = list(pieces_of(path, backend, forced, image, folder, resources))
        whole = resources.enter_context(hal.load(path, backend, context))
        whole.run(image)
        repeats = max(1, runs // 5)
        rounds = [
            (steady(whole, image, repeats), sum(steady(*piece, repeats) for piece in pieces))
            for _ in range(runs // repeats)
        ]
    ratio = statistics.median(together / apart for together, apart in rounds)
    print(
        f"{backend}, {forced[0]} on {FALLBACK}: {len(pieces)} pieces, "
        f"{statistics.median(together for together, _ in rounds) * 1e3:.1f} ms, "
        f"{ratio:.2f}x the sum of the pieces",
        flush=True,
    )


def sentence(length):
    ids = np.random.default_rng(length).integers(14, 60, (1, length))
    ids[:, 1::2], ids[:, 0], ids[:, -1] = 0, 1, 2
    return {"input": ids, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}


def tokens(length):
    ids = np.random.default_rng(length).integers(1000, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


NO_ERF = {"force_unsupported": ["Erf"]}
STATIC = {"options": {"openvino": {"static_shapes": True}}}
NEW_SHAPES = [
    ("Piper", "piper", sentence, "mindspore-lite", {}),
    ("Piper", "piper", sentence, "openvino", {}),
    ("MiniLM, int8", "minilm-quantised", tokens, "mindspore-lite", {}),
    ("MiniLM without Erf", "minilm", tokens, "mindspore-lite", NO_ERF),
    ("MiniLM without Erf", "minilm", tokens, "openvino", NO_ERF),
    ("MiniLM without Erf, static_shapes", "minilm", tokens, "openvino", NO_ERF | STATIC),
]


def cpu_seconds():
    """Of this process and its workers."""
    workers = psutil.Process().children()
    return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)


def new_shape_cost(name, source, make, backend, fields):
    """The mean over lengths that the session hasn't seen, on one thread."""
    path, inputs = published.path(source), [make(n) for n in range(7, 67, 4)]
    alone = hal.Context(threads=1, verify=False)
    costs = []
    for side, context in ((FALLBACK, alone), (backend, alone.replace(fallback=FALLBACK, **fields))):
        with hal.load(path, side, context) as session:
            session.run(make(20))
            report, start = session.report, cpu_seconds()
            for feeds in inputs:
                session.run(feeds)
            costs.append((cpu_seconds() - start) / len(inputs))
    print(
        f"{name} on {backend}: {costs[1] * 1e3:.0f} ms of CPU time for a new shape, "
        f"{costs[1] / costs[0]:.1f}x {FALLBACK} alone ({report['fallback'].reason})",
        flush=True,
    )


def long_chain(count):
    """Residual blocks, with an operator that only the fallback has after every 250 nodes."""
    make, nodes, x = onnx.helper.make_node, [], "x"
    for block in range(count // 5):
        odd = block % 50 == 49
        nodes += [
            make("MatMul", [x, "w"], [f"a{block}"]),
            make("Relu", [f"a{block}"], [f"b{block}"]),
            make("Det" if odd else "Tanh", [f"b{block}"], [f"c{block}"]),
            make("Mul", [f"c{block}", "w"], [f"d{block}"]),
            make("Add", [f"d{block}", x], [x := f"e{block}"]),
        ]
    ends = [[onnx.helper.make_tensor_value_info(name, 1, [8, 8])] for name in ("x", x)]
    weight = onnx.numpy_helper.from_array(np.eye(8, dtype=np.float32) / 2, "w")
    graph = onnx.helper.make_graph(nodes, "chain", *ends, [weight])
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)])


def partition_time(backend, count):
    model = read_model(long_chain(count), Cache(None))
    with tempfile.TemporaryDirectory() as folder:
        taken = seconds(write_split, model, registry.plugin(backend), None, {}, Path(folder))
        return taken, len(list(Path(folder).iterdir()))


def main():
    for case in NEW_SHAPES:
        new_shape_cost(*case)
    if len(sys.argv) < 2:
        return
    for backend in ("armnn", "mindspore-lite"):
        partition_time(backend, 500)  # Imports.
        for count in (2_500, 10_000, 40_000):
            taken, pieces = partition_time(backend, count)
            print(f"{backend}, {count:,} nodes: {taken:.2f} s for {pieces} pieces", flush=True)
    for backend, forced, runs in SPLITS:
        run_cost(Path(sys.argv[1], "resnet18.onnx"), backend, forced, runs)


if __name__ == "__main__":
    main()
