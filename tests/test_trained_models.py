"""Trained models give the same answers on every runtime, through the API and the command line."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import graphs
import hal
import published
import workloads
from hal.tools.random_inputs import random_inputs

EXAMPLES = Path(__file__).parent.parent / "examples"
BACKENDS = ["onnxruntime", "armnn", "mindspore-lite", "openvino"]


def test_the_demo_reads_the_digits_on_every_backend():
    printed = subprocess.check_output([sys.executable, EXAMPLES / "demo.py"], text=True)
    rows = {line.split()[0]: re.search(r" (\d ){10}", f"{line} ") for line in printed.splitlines()}
    labels = np.loadtxt(EXAMPLES / "digits-labels.txt")
    for backend in [*BACKENDS, "litert"]:
        assert (np.array(rows[backend][0].split(), int) == labels).sum() >= 9


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_image_classifier_on_the_command_line(tmp_path, backend):
    """It tells whether a line of text is upside down."""
    upright = published.printed(published.SENTENCES[1:2], 48, 192)
    pixels = np.stack([upright, upright[:, ::-1, ::-1]])
    np.save(tmp_path / "in.npy", pixels)
    arguments = ["run", published.path("ocr-cls"), "in.npy", "-b", backend, "-o", "out.npz"]
    subprocess.run([sys.executable, "-m", "hal", *arguments], cwd=tmp_path, check=True)
    ((name, expected),) = published.reference("ocr-cls", {"x": pixels}).items()
    scores = np.load(tmp_path / "out.npz")[name]
    assert scores.argmax(axis=1).tolist() == [0, 1]
    np.testing.assert_allclose(scores, expected, atol=1e-4, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["resnet18", "mobilenetv3-small"])
def test_photo_classifiers(exported, data, name, backend):
    count = 2 if backend == "armnn" else 16  # Its only backend on x86 is a slow reference.
    pixels = np.concatenate([inputs["pixels"] for inputs, _ in workloads.photos(data, count)])
    with hal.load(exported(name), backend) as session:
        logits = session.run(pixels)["logits"]
    (expected,) = onnxruntime.InferenceSession(exported(name)).run(None, {"pixels": pixels})
    assert logits.argmax(axis=1).tolist() == expected.argmax(axis=1).tolist()
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_same_mistakes_give_the_same_errors(backend):
    with pytest.raises(hal.BackendUnavailableError, match="no gpu here"):
        hal.load(EXAMPLES / "digits.onnx", backend, hal.Context(devices=["gpu"]))
    model = graphs.model("(float[n] x) => (float[n] y) { [odd] y = acme.Sparkle(x) }")
    model.opset_import.add(domain="acme", version=1)
    with pytest.raises(hal.UnsupportedError, match=r"Sparkle.*'odd'"):
        hal.load(model, backend)


MASKS = """
import os, sys, numpy, psutil, hal
for fields in ({}, {"threads": 2, "bind_mode": "higher_cpu"}):
    with hal.load(sys.argv[1], sys.argv[2], hal.Context(**fields)) as session:
        session.run(numpy.load(sys.argv[3])["image"])
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            for thread in process.threads():
                print(*os.sched_getaffinity(thread.id))
"""


@pytest.mark.parametrize("backend", BACKENDS)
def test_under_taskset_no_thread_may_run_on_another_core(backend):
    core = str(min(os.sched_getaffinity(0)))
    arguments = [EXAMPLES / "digits.onnx", backend, EXAMPLES / "digits.npz"]
    command = ["taskset", "-c", core, sys.executable, "-c", MASKS, *arguments]
    assert set(subprocess.check_output(command, text=True).split()) == {core}


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("name", "backend"),
    [("minilm", "armnn"), ("vit-base", "armnn"), ("whisper-tiny-encoder", "mindspore-lite")],
)
def test_transformers_keep_all_their_products_despite_a_fallback(exported, name, backend):
    path = workloads.minilm_path() if name == "minilm" else exported(name)
    context = hal.Context(fallback="onnxruntime", verify=False, cache=False)
    with hal.load(path, backend, context) as session, hal.load(path) as reference:
        if name == "minilm":
            inputs = workloads.encode(workloads.tokenizer(workloads.MINILM, 16), ["A short one."])
        else:
            inputs = random_inputs(session.inputs)
        actual, expected = session.run(inputs), reference.run(inputs)
        products = [p for p in session.placement if p.op_type in ("Conv", "Gemm", "MatMul")]
    assert {(place.backend, place.reason) for place in products} == {(backend, "")}
    for output, wanted in expected.items():
        np.testing.assert_allclose(actual[output], wanted, atol=1e-3 * np.abs(wanted).max())
