"""Tuning on ONNX Runtime's WebGPU provider, in software. Which candidate wins is left open."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import graphs
import hal
import provider_lanes
import random_networks
from hal.model import read_model
from hal.storage.cache import Cache
from hal.tuning.embedding import embed
from hal.tuning.entry import Hardware, TunedEntry
from hal.tuning.target import Target
from hal.tuning.tuned_file import update

BENCHMARK = Path(random_networks.__file__).with_name("cuda.py")


@pytest.fixture(scope="module")
def lane(lanes_folder, tmp_path_factory):
    return provider_lanes.webgpu(lanes_folder, tmp_path_factory.mktemp("webgpu"))


def timed(tuning):
    return {attempt.candidate for attempt in tuning.attempts if attempt.speedup}


def test_tune_embed_and_load(lane, tmp_path):
    path, tuned, samples = tmp_path / "m.onnx", tmp_path / "t.json", graphs.random(12, 64)
    onnx.save(graphs.mlp(64), path)
    context = lane.context(tuning_level="rapid")
    tuning = hal.tune(path, samples, tuned, backend="onnxruntime", context=context, time_limit=500)
    assert timed(tuning) == {"onnxruntime", "onnxruntime, graph capture"}
    assert str(tuning.entry.hardware) == "gpu, webgpu on a software adapter"
    with pytest.warns(hal.OptionWarning, match="tuned for the gpu, not the cpu"):
        hal.load(path, context=hal.Context(tuned_file=tuned)).close()

    # The best on real cards, whatever won here.
    best = {"options": {"graph_capture": True}, "context": {"gpu_fp16": True}, "lossy": True}
    update(tuned, lambda _: [tuning.entry.model_copy(update=best)])
    embed(read_model(path, Cache(None)), tuned, path)
    for accepted, least, most in (({}, 0, 1e-4), ({"embedded_tuning": "all"}, 1e-3, 0.1)):
        with lane.load(path, strict=True, **accepted) as session:
            for x in samples[:4, None]:
                assert least <= np.abs(session.run(x)["y"] - graphs.mlp_result(x)).max() < most
            assert session.report["onnxruntime.graph_capture"].value == bool(accepted)


def test_another_backends_entry_for_the_cpu_takes_no_session_off_the_gpu(lane, tmp_path):
    model, tuned = graphs.mlp(), tmp_path / "t.json"
    entry = TunedEntry(
        model=read_model(model, Cache(None)).identity,
        hardware=Hardware.here(),
        goal="latency",
        backend="openvino",
        runtime_version=Target.of("openvino", hal.Context()).runtime["version"],
    )
    update(tuned, lambda _: [entry])
    with pytest.warns(hal.OptionWarning, match="tuned for the cpu, not the gpu"):
        session = hal.load(model, context=lane.context(devices="gpu,cpu", tuned_file=tuned))
    with session:
        assert {node.device for node in session.placement} == {"gpu"}


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_settings_are_combined_on_changing_shapes(lane, tmp_path):
    text = "(float[1, 4, h, h] x) => (float[1, 8, a, a] y) { c = Conv(x, w) \n y = Relu(c) }"
    model = graphs.model(text, w=graphs.random(8, 4, 3, 3))
    samples = [graphs.random(1, 4, 8 + n % 3, 8 + n % 3, seed=n) for n in range(16)]
    tuning = hal.tune(
        model,
        samples,
        tmp_path / "t.json",
        context=lane.context(),
        min_cosine=0.9999,
        time_limit=1500,
    )
    assert "onnxruntime, graph capture, gpu_fp16" in timed(tuning)
    assert any("NCHW" in name for name in timed(tuning))
    assert all(name.startswith("onnxruntime") for name in timed(tuning))
    with lane.load(model, tuned_file=tuning.file, strict=True) as tuned, hal.load(model) as plain:
        for x in samples:
            np.testing.assert_allclose(tuned.run(x)["y"], plain.run(x)["y"], atol=0.05)


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_benchmark_runs(lane):
    done = lane.command(BENCHMARK, "--provider", "webgpu", "--tiny", "--level", "rapid")
    assert done.returncode == 0, done.stderr[-3000:]
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| tiny")]
    assert [float(row[5]) >= 0.9999 for row in rows] == [True, True]
