import subprocess

import numpy as np
import onnx
import pytest

import hal
from hal.config import registry
from hal.runtime.connect import locate
from hal.runtime.remote import reuse_workers

CONVERT = """
import sys, mindspore_lite as lite
converter = lite.Converter()
converter.save_type = lite.ModelType.MINDIR_LITE if sys.argv[1] == "ms" else lite.ModelType.MINDIR
converter.convert(lite.FmkType.ONNX, "own.onnx", "own")
"""


@pytest.fixture
def converted(tmp_path):
    """Gives the file that the runtime's converter, used directly, makes of a model."""

    def convert(model, extension):
        onnx.save(model, tmp_path / "own.onnx")
        python = locate(registry.plugin("mindspore-lite")).interpreter
        command = [*python.command, "-c", CONVERT, extension]
        subprocess.run(command, cwd=tmp_path, env=python.full_environment(), check=True)
        return tmp_path / f"own.{extension}"

    return convert


@pytest.fixture
def load():
    """Opens a model with verification off, so that the plugin itself is judged."""
    sessions = []

    def opened(model, **options):
        context = hal.Context(**{"verify": False, **options})
        sessions.append(hal.load(model, "mindspore-lite", context))
        return sessions[-1]

    yield opened
    for session in sessions:
        session.close()


@pytest.fixture(scope="module")
def shared_worker():
    with reuse_workers():
        yield


@pytest.fixture
def agrees(load):
    """Asserts that a model gives what ONNX Runtime gives, for each set of inputs."""

    def check(model, *feeds, rtol=1e-4, atol=1e-5):
        with load(model) as session, hal.load(model, "onnxruntime") as reference:
            for inputs in feeds:
                actual, expected = session.run(inputs), reference.run(inputs)
                for name, wanted in expected.items():
                    if wanted.dtype.kind == "f":
                        np.testing.assert_allclose(actual[name], wanted, rtol, atol, strict=True)
                    else:
                        np.testing.assert_array_equal(actual[name], wanted, strict=True)

    return check
