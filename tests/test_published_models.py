"""Each published model is right on every backend, or is refused and then right with a fallback."""

import itertools

import numpy as np
import onnx
import pytest

import hal
import published
from hal.graph.analysis.rows import why_rows_interact
from hal.model import read_model
from hal.storage.cache import Cache

BACKENDS = ["onnxruntime", "openvino", "mindspore-lite", "armnn"]
# The cause that each refusal must name. Every other pair must run on the backend alone.
REFUSED = {
    ("silero", "mindspore-lite"): "If",
    ("silero", "armnn"): "If",
    ("piper", "mindspore-lite"): "NonZero",
    ("piper", "armnn"): "NonZero",
    **{("kokoro", backend): "Range" for backend in BACKENDS[2:]},
}
# How many of the three inputs run without --full, where conversion or the kernels are slow.
FEWER_INPUTS = {
    ("silero-sequence", "mindspore-lite"): 2,
    ("whisper-vad", "mindspore-lite"): 2,
    ("minilm-quantised", "mindspore-lite"): 1,
    ("piper", "mindspore-lite"): 2,
    **{(name, "armnn"): 1 for name in ("ocr-det", "ocr-rec", "minilm", "minilm-quantised")},
}


def assert_right(name, actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if name == "minilm-quantised":  # One activation that rounds to the next step tips many more.
        assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)
    else:
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-4 * np.abs(expected).max())


def context_that_runs(name, backend, feeds):
    if not (cause := REFUSED.get((name, backend))):
        return hal.Context()
    refusal = pytest.raises(hal.UnsupportedError, match=rf"(?s)\b{cause}\b.*fallback")
    with refusal, hal.load(published.path(name), backend) as session:
        session.run(feeds)
    return hal.Context(fallback="onnxruntime")


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(*pair, marks=[pytest.mark.full] * (pair == ("piper", "armnn")))
        for pair in itertools.product(published.MODELS, BACKENDS)
        if pair[0] != "kokoro"
    ],
)
def test_it_is_right_or_refused_with_the_cause(sized, name, backend):
    inputs = published.inputs(name)[: sized(FEWER_INPUTS.get((name, backend)), None)]
    context = context_that_runs(name, backend, inputs[0])
    with hal.load(published.path(name), backend, context) as session:
        for feeds in inputs:
            actual, expected = session.run(feeds), published.reference(name, feeds)
            assert list(actual) == list(expected)
            for output in expected:
                assert_right(name, actual[output], expected[output])


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("backend", BACKENDS)
def test_kokoro(backend, tmp_path):
    """Its vocoder reads the phases of near-empty STFT bins, so the last bit changes the waveform
    by half. Values are therefore judged where they enter the vocoder."""
    feeds, model = published.inputs("kokoro")[0], onnx.load(published.path("kokoro"))
    context = context_that_runs("kokoro", backend, feeds)
    vocoder = next(node for node in model.graph.node if node.name.endswith("generator/LeakyRelu"))
    features = vocoder.input[0]
    model.graph.output.append(onnx.helper.make_tensor_value_info(features, 1, [1, None, None]))
    onnx.save(model, path := tmp_path / "kokoro.onnx")
    waveform, expected = published.unoptimised(path).run(None, feeds)
    with hal.load(path, backend, context) as session:
        actual = session.run(feeds)
    assert actual["waveform"].shape == waveform.shape
    assert np.isfinite(actual["waveform"]).all()
    assert_right("kokoro", actual[features], expected)


@pytest.mark.parametrize("name", ["ocr-cls", "ocr-det", "ocr-rec", "minilm"])
def test_its_rows_are_seen_to_be_independent(name):
    shapes = {key: value.shape[1:] for key, value in published.inputs(name)[0].items()}
    assert why_rows_interact(read_model(published.path(name), Cache(None)), shapes, False) == ""


@pytest.mark.parametrize("name", ["ocr-cls", "ocr-rec"])
def test_the_cached_copy_gives_the_same_results(name, tmp_path):
    results = []
    for fields in ({"cache": False}, {"cache_dir": tmp_path}, {"cache_dir": tmp_path}):
        with hal.load(published.path(name), context=hal.Context(**fields)) as session:
            results += session.run(published.inputs(name)[1]).values()
    np.testing.assert_array_equal(results[1:], [results[0]] * 2)
