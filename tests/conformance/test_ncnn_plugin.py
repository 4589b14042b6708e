"""The second tutorial's plugin, installed from its own folder, on the real ncnn."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from sklearn.datasets import load_digits

import hal
from hal.model import read_model
from hal.storage.cache import Cache
from hal.tuning import guest, tuned_file
from hal.tuning.entry import Hardware, TunedEntry
from provider_lanes import wheel

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "ncnn-plugin"
TUTORIAL = (ROOT / "docs" / "converting-plugin.md").read_text()
VERSION = "1.0.20261020"
IMAGES = np.float32(load_digits().images[:100, None] / 16)


@pytest.fixture(scope="module")
def site(lanes_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    shutil.copytree(wheel(lanes_folder, f"ncnn=={VERSION}"), folder, dirs_exist_ok=True)
    flags = ["--quiet", "--no-deps", "--no-build-isolation", "--target", folder]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, EXAMPLE], check=True)
    return folder


@pytest.fixture(autouse=True)
def _installed(site, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples" / "digits.onnx", "model.onnx")


def run_hal(*arguments):
    done = subprocess.run([sys.executable, "-m", "hal", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def scores(images, backend="ncnn", **fields):
    with hal.load("model.onnx", backend, hal.Context(threads=1, **fields)) as session:
        return next(iter(session.run(images).values()))


def error(actual, expected):
    return abs(actual - expected).max() / abs(expected).max()


def test_the_tutorial_shows_the_example_as_it_is():
    for path in (*EXAMPLE.glob("hal_ncnn/*.py"), EXAMPLE / "pyproject.toml"):
        assert path.read_text() in TUTORIAL, path.name


def test_it_passes_a_slice_of_the_suite():
    found = json.loads(run_hal("conformance", "ncnn", "--quick", "--json"))
    assert all(counts["pass"] for counts in found["groups"].values())


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_it_passes_the_whole_suite():
    assert json.loads(run_hal("conformance", "ncnn", "--json"))["pass"] > 1000


def test_the_tutorials_commands_run_and_tuning_judges_its_own_int8():
    shutil.copy(ROOT / "examples" / "digits.npz", "inputs.npz")
    np.savez("samples.npz", image=IMAGES)
    commands = re.findall(r"^hal ((?:run|tune) .*)", TUTORIAL, re.MULTILINE)
    outputs = {x.split()[0]: run_hal(*shlex.split(x), "--json") for x in commands}
    attempts = json.loads(outputs["tune"])["attempts"]
    speedups = [x["speedup"] for x in attempts if x["candidate"].endswith("own int8")]
    assert speedups
    assert all(speedups)


def test_its_lossy_option_changes_the_results_and_passes_verification():
    expected = scores(IMAGES[:2], "onnxruntime")
    assert error(scores(IMAGES[:2]), expected) < 1e-5
    assert 1e-4 < error(scores(IMAGES[:2], options={"ncnn": {"bf16": True}}), expected) < 0.05


def test_ranges_from_one_shape_give_int8_for_others(tmp_path, monkeypatch):
    model = onnx.load("model.onnx")
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param
    samples = [f"{number}.npz" for number in range(20)]
    for name, image in zip(samples, IMAGES, strict=False):
        np.savez(name, image=image[None])
    monkeypatch.setattr(guest, "_memo", {})
    guest.derive("hal_derive", "ncnn", "model.onnx", "{}", {}, samples, [], "ranges.json")
    entry = TunedEntry(
        model=read_model("model.onnx", Cache(None)).identity,
        hardware=Hardware.here(),
        goal="latency",
        backend="ncnn",
        runtime_version=VERSION,
        derived=tuned_file.name_derived(tmp_path / "t.json", tmp_path / "ranges.json"),
        lossy=True,
    )
    tuned_file.update(tmp_path / "t.json", lambda _: [entry], tmp_path / "ranges.json")
    for images in (IMAGES[50:51], IMAGES[50:58]):
        actual, expected = scores(images, None, tuned_file="t.json"), scores(images, "onnxruntime")
        assert 1e-4 < error(actual, expected) < 0.1


def test_each_range_is_of_its_own_input_whatever_the_order_of_the_samples(monkeypatch):
    text = """<ir_version: 8, opset_import: ["": 17]>
    two (float[1, 2] unused, float[1, 2] a, float[1, 2] b) => (float[1, 2] y, float[1, 2] z)
    <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(a, w) z = MatMul(b, w) }"""
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    ones = np.ones((1, 2), np.float32)
    np.savez("sample.npz", b=3 * ones, a=2 * ones, unused=9 * ones)
    monkeypatch.setattr(guest, "_memo", {})
    guest.derive("hal_derive", "ncnn", "model.onnx", "{}", {}, ["sample.npz"], [], "ranges.json")
    assert json.loads(Path("ranges.json").read_text()) == {"0": 2, "1": 3}
