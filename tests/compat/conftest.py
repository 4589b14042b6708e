import onnx
import pytest

import graphs


@pytest.fixture
def saved(tmp_path):
    def save(model, name="model.onnx"):
        onnx.save(graphs.model(model) if isinstance(model, str) else model, tmp_path / name)
        return str(tmp_path / name)

    return save


@pytest.fixture
def mlp(saved):
    return saved(graphs.mlp(), "mlp.onnx")
