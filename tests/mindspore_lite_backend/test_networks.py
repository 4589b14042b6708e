import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from huggingface_hub import hf_hub_download

import hal


def sentences(batch, length):
    ids = np.random.default_rng(length).integers(1000, 30000, (batch, length))
    mask = np.arange(length) < length - np.arange(batch)[:, None] * 2
    return {"input_ids": ids * mask, "attention_mask": mask * 1, "token_type_ids": ids * 0}


def test_minilm_from_one_conversion(load, tmp_path):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = load(path, cache_dir=tmp_path)
    with hal.load(path, "onnxruntime", hal.Context(cache=False)) as reference:
        for batch, length in [(1, 1), (1, 7), (3, 16), (2, 128), (1, 7)]:
            feeds = sentences(batch, length)
            for name, expected in reference.run(feeds).items():
                np.testing.assert_allclose(session.run(feeds)[name], expected, atol=1e-3)
    assert len(list(tmp_path.rglob("*.ms"))) == 1
    feeds["input_ids"][0, 0] = 30522
    with pytest.raises(hal.InputError, match="30522"):
        session.run(feeds)


@pytest.mark.parametrize("name", ["pretrainedResnet", "vww_96_float"])
def test_float_tflite(load, data, name):
    path = data / f"mlperf-tiny/{name}.tflite"
    litert = Interpreter(str(path))
    litert.allocate_tensors()
    (given,), (wanted,) = litert.get_input_details(), litert.get_output_details()
    x = np.random.default_rng(0).random(given["shape"], np.float32)
    litert.set_tensor(given["index"], x)
    litert.invoke()
    expected = litert.get_tensor(wanted["index"])
    for source in (path, path.read_bytes()):
        actual = load(source).run({given["name"]: x})[wanted["name"]]
        np.testing.assert_allclose(actual, expected, atol=1e-3, strict=True)


def test_int8_tflite_is_refused(load, data):
    with pytest.raises(hal.UnsupportedError, match="quantised"):
        load(data / "mlperf-tiny/kws_ref_model.tflite")
