import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import planted as planted_plugin
from hal import registry


@pytest.fixture
def planted(tmp_path_factory, monkeypatch):
    """Installs the backend with planted faults, for subprocesses too, and gives its module."""
    site = tmp_path_factory.mktemp("site")
    planted_plugin.install(site)
    for folder in (site, Path(__file__).parent.parent):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    planted_plugin.loads.clear()
    yield planted_plugin
    monkeypatch.undo()
    registry.names()  # It forgets the entry point.


@pytest.fixture
def shell():
    """Runs a command line as someone who pasted it would."""

    def run(line, **more):
        path = f"PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH"
        return subprocess.run(
            ["bash", "-c", f"{path} {line}"], capture_output=True, text=True, **more
        )

    return run
