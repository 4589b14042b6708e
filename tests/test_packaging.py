"""The distribution, as installed away from the checkout, and the direction of its imports."""

import ast
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = ["hal", "hal_conformance", *(path.name for path in (ROOT / "plugins").glob("hal_*"))]


def run(*command, **settings):
    return subprocess.run(command, check=True, capture_output=True, text=True, **settings).stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_typed_packages_and_nothing_else(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    top_level = {name.split("/")[0] for name in names if ".dist-info" not in name}
    assert top_level == set(PACKAGES)
    assert {f"{package}/py.typed" for package in PACKAGES} <= set(names)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_on_all_three_runtimes(wheel, tmp_path, source):
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    requirement = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    pip = [sys.executable, "-m", "pip", "--python", python, "install"]
    if source == "wheel":  # With its own dependencies only, so that a missing one shows.
        run(*pip, "--no-compile", "--constraint", ROOT / "requirements.lock", requirement)
    else:
        run(*pip, "--no-deps", requirement)
        site = next((tmp_path / "env").glob("lib/*/site-packages"))
        (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    outside = {"cwd": tmp_path, "env": environment}
    assert str(tmp_path) in run(python, "-c", "import hal; print(hal.__file__)", **outside)
    examples = ROOT / "examples"
    for backend in ("onnxruntime", "armnn", "mindspore-lite"):
        arguments = [
            examples / "digits.onnx",
            examples / "digits.npz",
            "-b",
            backend,
            "-o",
            "y.npz",
        ]
        run(python.with_name("hal"), "run", *arguments, **outside)
        digits = np.load(tmp_path / "y.npz")["logits"].argmax(axis=1)
        assert (digits == np.loadtxt(examples / "digits-labels.txt")).sum() >= 9


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "")


def test_plugins_use_only_the_public_api_and_drivers_not_even_that():
    sources = [*(ROOT / "plugins").rglob("*.py"), *(ROOT / "examples").glob("*/hal_*/*.py")]
    assert len(sources) > 10
    for path in sources:
        ours = {name for name in imports(path) if name.startswith(("hal", "."))}
        if path.parent.name == "driver":
            ours = {name for name in ours if name.startswith(("hal", ".."))}
        elif path.name != "driver.py":
            ours = {name for name in ours if not name.startswith("hal_")}
            public = ("", ".graph", ".optimizations", ".protos", ".skeleton", ".tflite")
            ours -= {f"hal.plugin{part}" for part in public}
        assert not ours, path
