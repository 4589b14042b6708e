"""The int8 models that tuning derives from published ones, judged on inputs that it never saw."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import hal
import published
import workloads
from hal.config import registry
from hal.model import read_model
from hal.plugin import Derivation
from hal.runtime.local import LocalRuntime
from hal.storage.cache import Cache
from hal.tuning import tuned_file
from hal.tuning.entry import Hardware
from hal.tuning.target import Target

WORDS = (Path(__file__).parent.parent / "LICENSE").read_text().split()
UNSEEN = [
    *published.SENTENCES,
    "Whisk the eggs with sugar until the mixture turns pale.",
    "Our striker missed a penalty in the last minute of extra time!",
    "Is it going to rain in Lisbon tomorrow?",
    "The patient was given 20 mg twice a day, and recovered within a week.",
    "I loved the soundtrack, but the plot made no sense at all.",
    "Glaciers carve deep valleys as they creep towards the sea.",
    "my phone wont charge and the screen is black, pls help",
]


def passages(count, words):
    return [" ".join(WORDS[at * words : (at + 1) * words]) for at in range(count)]


def encoded(texts):
    tokenizer = workloads.tokenizer(workloads.MINILM, 128)
    return [workloads.encode(tokenizer, [text]) for text in texts]


def with_recipe(name, recipe, calibration, folder, **options):
    """A context whose tuned file has this recipe's model. Tuning would choose by the clock."""
    plugin, model = registry.plugin("onnxruntime"), read_model(published.path(name), Cache(None))
    offers = Target.of("onnxruntime", hal.Context()).offers(model, "normal", True)
    (parameters,) = [offer.parameters for offer in offers if offer.name == recipe]
    derived, path, call = (
        folder / "int8.onnx",
        folder / "tuned.json",
        LocalRuntime(plugin.backend).call,
    )
    job = Derivation(model, parameters, calibration, frozenset(), derived, 1, call, {})
    plugin.hook.hal_derive(job=job)
    named = tuned_file.name_derived(path, derived)
    derived.rename(folder / named.file)
    entry = {
        "model": model.identity,
        "hardware": Hardware.here().model_dump(),
        "goal": "latency",
        "backend": "onnxruntime",
        "runtime_version": onnxruntime.__version__,
        "derived": named.model_dump(),
        "lossy": True,
        "options": options,
    }
    path.write_text(json.dumps({"format": 1, "entries": [entry]}))
    weights = onnx.load(folder / named.file).graph.initializer
    assert sum(w.data_type == onnx.TensorProto.INT8 and len(w.dims) > 1 for w in weights) > 20
    return hal.Context(tuned_file=path)


def cosines(name, context, samples):
    with hal.load(published.path(name), context=context) as session:
        for feeds in samples:
            (actual,), (right,) = (
                session.run(feeds).values(),
                published.reference(name, feeds).values(),
            )
            assert not np.allclose(actual, right, atol=1e-3), "the float model was loaded"
            yield np.vdot(actual, right) / np.linalg.norm(actual) / np.linalg.norm(right)


def test_minilm_keeps_its_embeddings(tmp_path):
    calibration = encoded(passages(8, 40))
    context = with_recipe("minilm", "dynamic int8", calibration, tmp_path, fuse_norms=False)
    found = list(cosines("minilm", context, encoded(UNSEEN)))
    assert np.mean(found) > 0.99
    assert min(found) > 0.95  # A one-word text is least like the passages.


def test_the_text_detector_keeps_its_maps(tmp_path):
    def pages(texts):
        return [{"x": published.printed([text[:20], text[20:]], 96, 320)[None]} for text in texts]

    context = with_recipe("ocr-det", "static int8", pages(passages(8, 8)), tmp_path)
    found = list(cosines("ocr-det", context, pages(UNSEEN)))
    assert np.mean(found) > 0.99


@pytest.mark.full
def test_tuning_minilm_chooses_int8_and_meets_its_budget(tmp_path):
    context = hal.Context(tuned_file=tmp_path / "tuned.json", tuning_level="normal")
    tuning = hal.tune(
        published.path("minilm"), encoded(passages(36, 40)), context=context, min_cosine=0.99
    )
    # On a CPU with bf16, that can be quicker still.
    assert "int8" in tuning.entry.candidate or "fast_math" in tuning.entry.candidate
    assert np.mean(list(cosines("minilm", context, encoded(UNSEEN)))) > 0.99
