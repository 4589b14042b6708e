import numpy as np
import pytest

import hal
from hal.runtime.remote import reuse_workers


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
