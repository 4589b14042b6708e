"""Tuning on an NVIDIA GPU, from the search to a model that carries the result."""

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

import hal
import random_networks
from hal.cli import main
from hal.tuning.tuned_file import update

pytestmark = pytest.mark.cuda
CUDA = hal.Context(devices="gpu", vendor="nvidia")


def saved(network, path):
    model, draw = network
    onnx.save(model, path)
    random = np.random.default_rng(0)
    return [draw(random) for _ in range(24)]


def results(path, samples, context):
    with hal.load(path, context=context) as session:
        outputs = [array.ravel() for sample in samples for array in session.run(sample).values()]
        return np.array(outputs, np.float64), session.report, session.get_tuning_results()


def embed(*words):
    result = CliRunner().invoke(main, ["embed", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr


def test_tune_embed_and_load(tmp_path):
    path, tuned = tmp_path / "m.onnx", tmp_path / "t.json"
    samples = saved(random_networks.resnet(blocks=(2, 2), width=32, pixels=64), path)
    tuning = hal.tune(
        path, samples[:16], tuned, backend="onnxruntime", context=CUDA, min_cosine=0.9999
    )
    timed = [attempt.candidate for attempt in tuning.attempts if attempt.speedup]
    assert "onnxruntime, graph capture, NHWC, gpu_fp16" in timed
    assert (tuning.entry.hardware.device, tuning.entry.hardware.identity[:4]) == ("gpu", "cuda")

    embed(path, tuned)
    actual, report, _ = results(path, samples[16:], CUDA.replace(embedded_tuning="all"))
    assert report["embedded_tuning"].status == "emulated"
    expected, report, _ = results(path, samples[16:], hal.Context())
    assert "not the cpu" in report["embedded_tuning"].reason
    norms = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
    assert ((actual * expected).sum(axis=1) / norms).mean() >= 0.9999


def test_the_providers_own_results_reach_it_through_the_file_and_through_the_model(tmp_path):
    """The caller switches its tuner on, so that there are results whether or not they win."""
    path, tuned = tmp_path / "m.onnx", tmp_path / "t.json"
    samples = saved(random_networks.encoder(layers=1), path)
    searching = CUDA.replace(options={"onnxruntime": {"tune_ops": True}}, tuning_level="rapid")
    entry = hal.tune(path, samples, tuned, backend="onnxruntime", context=searching).entry
    (found,) = entry.tuning_results
    assert results(path, samples[:2], CUDA.replace(tuned_file=tuned))[2] == [found]

    embed(path, tuned)
    assert results(path, samples[:2], CUDA)[2] == [found]
    plain = onnxruntime.InferenceSession(path, providers=["CUDAExecutionProvider"])
    assert found in plain.get_tuning_results()

    embed(path, "--remove")
    stale = found | {"validators": found["validators"] | {"ORT_VERSION": "0.1"}}
    update(tuned, lambda _: [entry.model_copy(update={"tuning_results": [stale]})])
    with pytest.warns(hal.OptionWarning, match="tuning_results"):
        loaded = results(path, samples[:2], CUDA.replace(tuned_file=tuned))[2]
    assert not any(each["results"] for each in loaded)
