"""Real inputs for the trained models, made from the folder of public data."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

MINILM = "Xenova/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased"
REVISIONS = {MINILM: "751bff37182d3f1213fa05d7196b954e230abad9"}
IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
CENTRED = (0.5, 0.5)


def minilm_path():
    return Path(hf_hub_download(MINILM, "onnx/model.onnx", revision=REVISIONS[MINILM]))


def photos(data, count=None, normalisation=IMAGENET):
    """Each photo as a batch of one, with its class."""
    mean, deviation = normalisation
    for path in sorted((data / "imagenet-sample").glob("*/*.jpg"), key=lambda p: p.name)[:count]:
        pixels = (np.asarray(Image.open(path).convert("RGB")) / 255 - mean) / deviation
        yield {"pixels": pixels.transpose(2, 0, 1)[None].astype(np.float32, "C")}, int(path.stem)


def sentences(data):
    lines = (data / "sst2" / "dev.tsv").read_text(encoding="utf-8").splitlines()
    return [(text, int(label)) for text, label in (line.rsplit("\t", 1) for line in lines)]


def tokenizer(repository, most_tokens):
    file = hf_hub_download(repository, "tokenizer.json", revision=REVISIONS.get(repository))
    loaded = Tokenizer.from_file(file)
    loaded.truncation, loaded.padding = Truncation(most_tokens), Padding()
    return loaded.compile()


def encode(tokenizer, texts, token_types=True):
    """One batch, padded to its longest text."""
    encodings = tokenizer.encode_batch(texts)
    ids = np.array([encoding.ids for encoding in encodings], np.int64)
    mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask}
    return inputs | ({"token_type_ids": np.zeros_like(ids)} if token_types else {})


def passages(data, tokens):
    """Sentences joined until each passage has exactly this many tokens. None is used twice."""
    cutter, text = tokenizer(MINILM, tokens), ""
    for sentence, _ in sentences(data):
        text += f" {sentence}"
        inputs = encode(cutter, [text])
        if inputs["input_ids"].size == tokens:
            yield inputs
            text = ""
