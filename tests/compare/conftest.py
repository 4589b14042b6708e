import shlex
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def shell():
    """Runs a command line as someone who pasted it would."""

    def run(line, **more):
        path = f"PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH"
        return subprocess.run(
            ["bash", "-c", f"{path} {line}"], capture_output=True, text=True, **more
        )

    return run
