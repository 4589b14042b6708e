"""Other systems, as far as Linux can stand in for them, and the newest Python."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphs
from production import tools

ROOT = Path(__file__).parent.parent.parent
IN_PROCESS = ["litert", "onnxruntime", "openvino"]
X = graphs.random(8, 8)
TUNE = "tune m.onnx --samples folder -o t.json -b onnxruntime --threads 1 --tuning-level rapid"
TUNE += " --embeddable --time-limit 300"
FULL = pytest.mark.full


@pytest.fixture(autouse=True)
def _folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A pretended Windows locks no folder, and so other tests would sweep its own away.
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    onnx.save(graphs.mlp(), "m.onnx")
    os.mkdir("folder")
    for name in ("x.npz", "folder/x.npz"):
        np.savez(name, x=X)


# In one process, as starting one takes longer than most of these commands.
COMMANDS = """
import json, sys
from click.testing import CliRunner
from hal.cli import main

results = [CliRunner().invoke(main, line, catch_exceptions=False) for line in sys.argv[1:]]
print(json.dumps([[result.exit_code, result.stdout, result.stderr] for result in results]))
"""


def hal_commands(*lines, python=sys.executable, **variables):
    """The exit status, the output and the remarks of each."""
    command = [python, "-c", COMMANDS, *lines]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


def pretending(platform):
    return {"PRETEND_PLATFORM": platform, "PYTHONPATH": str(Path(__file__).with_name("elsewhere"))}


def assert_all_work(lines, **where):
    results = hal_commands(*lines, **where)
    for line, (status, _, said) in zip(lines, results, strict=True):
        assert status == 0, f"{line}: {said}"
    return [output for _, output, _ in results]


def assert_right(*names):
    for name in names:
        np.testing.assert_allclose(np.load(name)["y"], graphs.mlp_result(X), atol=1e-5)


@pytest.mark.parametrize(
    ("platform", "backend", "fallback"),
    [
        ("win32", "onnxruntime", "openvino"),
        ("win32", "openvino", "onnxruntime"),
        ("darwin", "onnxruntime", "openvino"),
        pytest.param("darwin", "openvino", "onnxruntime", marks=FULL),
    ],
)
def test_loading_running_and_caching_without_linuxs_own_calls(platform, backend, fallback):
    run = f"run m.onnx x.npz -b {backend} --cache-dir cache --json"
    lines = [
        f"{run} -o cold.npz --bind-mode higher_cpu --cores 0",
        "cache --cache-dir cache --json",
        f"{run} -o warm.npz --allocator system --dump-dir dumps --profiling",
        f"{run} -o apart.npz --isolate --timeout 100",
        f"{run} -o split.npz --fallback {fallback} --force-unsupported Add",
        f"run m.onnx folder -b {backend} -o results --streams 2 --max-batch 2",
        "compare m.onnx x.npz -b onnxruntime -b openvino",
        "cache clear --cache-dir cache",
    ]
    cold, cached, _, apart, *_ = assert_all_work(lines, **pretending(platform))
    assert_right("cold.npz", "warm.npz", "apart.npz", "split.npz", "results/x.npz")
    report = json.loads(cold)["report"]
    assert {report[name]["status"] for name in ("bind_mode", "cores")} == {"unsupported"}
    assert backend in [entry["backend"] for entry in json.loads(cached)]
    isolated = json.loads(apart)["report"]["isolate"]["status"]
    assert isolated == {"darwin": "emulated", "win32": "unsupported"}[platform]


@pytest.mark.parametrize("platform", [pytest.param("darwin", marks=FULL), "win32"])
def test_tuning_without_them(platform):
    lines = [
        TUNE,
        "run m.onnx x.npz --tuned-file t.json --strict -o tuned.npz",
        "embed m.onnx t.json",
        "bench m.onnx x.npz --seconds 0.01",
    ]
    assert_all_work(lines, **pretending(platform))
    assert_right("tuned.npz")


@pytest.mark.parametrize("platform", [pytest.param("darwin", marks=FULL), "win32"])
def test_listing_backends_without_them(platform, tmp_path):
    where = pretending(platform) | {"HAL_HOME": str(tmp_path)}
    (listed,) = assert_all_work(["backends --json"], **where)
    usable = [backend["name"] for backend in json.loads(listed) if backend["available"]]
    assert usable == IN_PROCESS


def test_windows_says_that_it_has_no_workers():
    line = f"run m.onnx --option onnxruntime.python={sys.executable}"
    ((status, _, said),) = hal_commands(line, **pretending("win32"))
    assert status == 1
    assert "POSIX" in said


def test_a_name_that_the_terminals_encoding_lacks_is_spelt_out():
    model = graphs.mlp()
    model.graph.output[0].name = model.graph.node[-1].output[0] = "输出"
    onnx.save(model, "m.onnx")
    # Which is what Windows gives a redirected command.
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    command = [sys.executable, "-m", "hal", "run", "m.onnx", "x.npz"]
    assert rb"\u8f93\u51fa" in subprocess.check_output(command, env=environment)


def declared_pythons():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    versions = [text.split()[-1] for text in project["classifiers"] if "Python :: 3." in text]
    return sorted(versions, key=lambda version: int(version[2:]))


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("which", [pytest.param(0, marks=FULL), -1], ids=["oldest", "newest"])
def test_the_wheel_works_under_each_end_of_the_range_of_pythons(which, lanes_folder, tmp_path):
    """The other tests run under the oldest as a rule."""
    version = declared_pythons()[which]
    base = sys.executable
    if not sys.version.startswith(f"{version}."):
        base = (
            tools.from_conda_forge(lanes_folder, f"python-{version}", f"python={version}")
            / "python"
        )
    python = tmp_path / "env" / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
    for command in (
        [base, "-m", "venv", "--without-pip", "env"],
        [*pip, "--constraint", ROOT / "requirements.lock", ROOT],
    ):
        subprocess.run(command, check=True)
    backends = ("onnxruntime", "armnn", "mindspore-lite")
    lines = [f"run m.onnx x.npz -b {backend} -o {backend}.npz" for backend in backends]
    lines += [
        "run m.onnx folder -o results --isolate --streams 2",
        TUNE,
        "run m.onnx x.npz --tuned-file t.json --strict -o tuned.npz",
    ]
    variables = dict.fromkeys(("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"), "")
    assert_all_work(lines, python=python, **variables, PYTHONWARNINGS="error::DeprecationWarning")
    assert_right(*(f"{name}.npz" for name in (*backends, "results/x", "tuned")))
