import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image

import hal

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def on_both(path, feeds):
    for backend in ("armnn", "onnxruntime"):
        with hal.load(path, backend, hal.Context(verify=False, cache=False)) as session:
            yield next(iter(session.run(feeds).values()))


@pytest.mark.parametrize(("name", "photos"), [("resnet18", 1), ("mobilenetv3-small", 2)])
def test_classifiers_match_onnx_runtime(exported, data, name, photos):
    paths = sorted((data / "imagenet-sample" / "evaluation").iterdir())[:photos]
    pixels = np.float32([Image.open(path).convert("RGB") for path in paths]) / 255
    got, expected = on_both(exported(name), ((pixels - MEAN) / DEVIATION).transpose(0, 3, 1, 2))
    assert got.argmax(1).tolist() == expected.argmax(1).tolist()
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-3)


def test_minilm_matches_onnx_runtime():
    ids = np.int64([[101, 7592, 2088, 999, 102], [101, 2748, 102, 0, 0]])
    feeds = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": ids * 0}
    got, expected = on_both(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), feeds)
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-3)
