"""The example plugin, as an outsider would have it: installed beside hal's wheel, and no more."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "reference-plugin"


def test_it_passes_the_suite_in_a_clean_environment(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command, cwd=tmp_path):
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    for project in (ROOT, EXAMPLE):
        run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=project)
    (example,), (core,) = tmp_path.glob("hal_reference-*.whl"), tmp_path.glob("inference_hal-*.whl")
    run(sys.executable, "-m", "venv", "venv")
    scripts = tmp_path / "venv" / "bin"
    lock = ROOT / "requirements.lock"
    run(scripts / "pip", "install", "--no-compile", "-c", lock, f"{core}[conformance]", example)
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each process would compile onnx again.

    command = [scripts / "hal", "conformance", "reference", "--quick", "--html", "board.html"]
    found = json.loads(run(*command, "--json"))
    assert all(counts["pass"] for counts in found["groups"].values())
    assert found["permitted"] == 1
    assert "<td" in (tmp_path / "board.html").read_text()

    shutil.copy(EXAMPLE / "test_conformance.py", tmp_path)
    assert "2 passed" in run(scripts / "pytest", "test_conformance.py", "-k", "closing or scalars")


def test_the_tutorial_shows_the_example_as_it_is():
    tutorial = (ROOT / "docs" / "plugins.md").read_text()
    for name in ("hal_reference/__init__.py", "hal_reference/driver.py", "test_conformance.py"):
        assert (EXAMPLE / name).read_text() in tutorial, name
