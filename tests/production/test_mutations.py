"""Whatever is changed in a file or a message, the outcome is a hal.Error or a valid result."""

import collections
import json
import os
import random
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphs
import hal
from hal.runtime.worker import channel
from production import mutants

BACKENDS = ["onnxruntime", "openvino", "armnn", "mindspore-lite"]
X = graphs.random(2, 8)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("kind", "backend", "short", "full"),
    [
        ("onnx", "onnxruntime", 150, 10_000),
        ("onnx", "openvino", 16, 2000),
        ("onnx", "armnn", 50, 4000),
        ("onnx", "mindspore-lite", 16, 1000),
        ("tflite", "litert", 100, 3000),
        ("tflite", "armnn", 20, 1000),
        ("tflite", "mindspore-lite", 10, 400),
    ],
)
def test_models(kind, backend, short, full, sized):
    count = sized(short, full)
    # Each thread reserves address space, which is capped there.
    settings = {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parent.parent)}
    command = [sys.executable, "-m", "production.mutants", kind, backend, "0", str(count)]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, f"seed {done.stdout.splitlines()[-1:]}: {done.stderr[-3000:]}"
    outcomes = collections.Counter(line.split()[-1] for line in done.stdout.splitlines())
    assert outcomes.total() == count
    assert outcomes["ran"], outcomes
    assert outcomes["ModelError"], outcomes


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("y = GatherND<batch_dims=-2>(x, i)", {"i": [[1], [0]]}),
        ('y = STFT(x, step, "", length)', {"step": 8, "length": 0}),
    ],
    ids=["GatherND", "STFT"],
)
def test_a_model_that_would_crash_onnx_runtime_is_an_error(text, weights):
    model = graphs.model(f"(float[2, 16, 1] x) => (float[] y) {{ {text} }}", **weights)
    with pytest.raises(hal.Error):
        hal.load(model).run(graphs.random(2, 16, 1))


def damaged(document, seed):
    chance = random.Random(seed)
    if seed % 4 == 0:
        return mutants.with_bytes_changed(json.dumps(document).encode(), chance)
    return json.dumps(mutants.with_a_value_changed(document, chance)).encode()


def right_or_refused(load):
    try:
        with load() as session:
            np.testing.assert_allclose(session.run(X)["y"], graphs.mlp_result(X), atol=0.1)
    except hal.Error:
        return False
    return True


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A model, and what tuning really wrote for it."""
    model = tmp_path_factory.mktemp("tuned") / "m.onnx"
    onnx.save(graphs.mlp(), model)
    samples = [graphs.random(2, 8, seed=seed) for seed in range(4)]
    file = model.with_name("t.json")
    context = hal.Context(tuning_level="rapid", tuned_file=file)
    hal.tune(
        model, samples, backend="onnxruntime", context=context, time_limit=300, embeddable=True
    )
    return model, json.loads(file.read_bytes())


def test_tuned_files(tuned, sized):
    model, document = tuned
    context, outcomes = hal.Context(tuned_file=model.with_name("damaged.json")), set()
    for seed in range(sized(60, 5000)):
        context.tuned_file.write_bytes(damaged(document, seed))
        outcomes.add(right_or_refused(lambda: hal.load(model, context=context)))
    assert outcomes == {True, False}


@pytest.mark.parametrize("key", ["hal.tuning", "ort_config", "tuning_results"])
def test_metadata(key, tuned, sized, monkeypatch, tmp_path):
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    monkeypatch.chdir(tmp_path)
    session = {"intra_op_num_threads": 1, "inter_op_num_threads": 1, "execution_mode": 0}
    session |= {"graph_optimization_level": 99, "enable_profiling": 0}
    results = {"ep": "CPUExecutionProvider", "validators": {"a": "b"}, "results": {"op": {"p": 1}}}
    documents = {
        "hal.tuning": tuned[1],
        "ort_config": {"session_options": session, "run_options": {"gpu_graph_id": -1}},
        "tuning_results": [results],
    }
    outcomes = set()
    for seed in range(sized(80, 2000)):
        model = graphs.mlp()
        model.metadata_props.add(key=key, value=damaged(documents[key], seed).decode("latin-1"))
        outcomes.add(right_or_refused(lambda model=model: hal.load(model)))
    assert outcomes == {True, False}
    assert not list(tmp_path.iterdir())


CONTEXT = """
threads = 2
bind-mode = "higher_cpu"
devices = ["npu", "cpu"]
cache_dir = "kept"
dump_dir = "dumps"
name = "café"
allocator = "system"
fallback = "onnxruntime"
force_unsupported = []
load_timeout = 60.5
[options.onnxruntime]
spinning = false
[options.armnn]
compute = ["CpuRef"]
[run_options.onnxruntime]
qnn.htp_perf_mode = "burst"
"""


def test_context_files(sized, tmp_path):
    outcomes, loaded = set(), set()
    for seed in range(sized(400, 4000)):
        path = tmp_path / "a" / ("c.json" if seed % 3 else "c.toml")
        path.parent.mkdir(exist_ok=True)
        as_toml = mutants.with_bytes_changed(CONTEXT.encode(), random.Random(seed))
        path.write_bytes(damaged(tomllib.loads(CONTEXT), seed) if seed % 3 else as_toml)
        try:
            context = hal.Context.from_file(path)
        except hal.ContextError:
            outcomes.add(False)
            continue
        assert hal.Context.from_json(context.to_json()) == context, seed
        places = filter(None, [context.cache_dir, context.dump_dir])
        if context not in loaded and all(place.is_relative_to(tmp_path) for place in places):
            loaded.add(context)
            outcomes.add(right_or_refused(lambda c=context: hal.load(graphs.mlp(), context=c)))
    assert outcomes == {True, False}


@pytest.mark.parametrize("backend", ["onnxruntime", "armnn"])
def test_a_workers_replies(backend, sized, monkeypatch):
    """One backend's results go straight to the caller, and the other's are converted first."""
    seeds, refused = [], 0

    def loads(text):
        return json.loads(damaged(json.loads(text), seeds.pop()) if seeds else text)

    monkeypatch.setattr(channel, "json", types.SimpleNamespace(dumps=json.dumps, loads=loads))
    with hal.load(graphs.mlp(), backend, hal.Context(isolate=True, verify=False)) as session:
        for seed in range(sized(12, 200)):
            # Another shape each time, or the reply would have no text.
            for x in (X, X[:1], X):
                np.testing.assert_allclose(session.run(x)["y"], graphs.mlp_result(x), atol=1e-5)
            seeds.append(seed)
            try:
                outputs = session.run(X[:1])
            except hal.Error:
                refused += 1
            else:
                assert isinstance(outputs["y"], np.ndarray), seed
            assert not seeds
    assert refused
