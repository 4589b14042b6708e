import numpy as np
import onnx
import pytest

import graphs


@pytest.fixture
def place(tmp_path, monkeypatch):
    """A working folder that holds the model `m.onnx`, and another, `other.onnx`."""
    monkeypatch.chdir(tmp_path)
    onnx.save(graphs.mlp(), "m.onnx")
    onnx.save(graphs.mlp(seed=5), "other.onnx")
    return tmp_path


@pytest.fixture
def fill(place):
    """Writes an input of its own under each name in `in`, and gives them by name."""
    seeds = iter(range(10**6))

    def write(names):
        names = [f"{n:04}.npz" for n in range(names)] if isinstance(names, int) else names
        arrays = {name: graphs.random(1, 8, seed=next(seeds)) for name in names}
        for name, x in arrays.items():
            (path := place / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                np.save(file, x) if name.lower().endswith(".npy") else np.savez(file, x=x)
        return arrays

    return write


@pytest.fixture
def check(place):
    """Asserts that a folder holds the outputs of these inputs, and no other visible file."""

    def assert_outputs(inputs, folder="out", expected=graphs.mlp_result):
        found = [path for path in (place / folder).rglob("[!.]*") if path.is_file()]
        assert {str(path.relative_to(place / folder)) for path in found} == set(inputs)
        for name, x in inputs.items():
            with np.load(place / folder / name) as outputs:
                np.testing.assert_allclose(outputs["y"], expected(x), atol=1e-5)

    return assert_outputs
