"""embed.py RESULTS.npz MODEL_FOLDER TEXT_FILE: embed each line with FastEmbed, eight at a time."""

import sys
from pathlib import Path

import numpy as np
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

target, folder, text = sys.argv[1:]
name = "Xenova/all-MiniLM-L6-v2"
TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
model = TextEmbedding(name, specific_model_path=folder)
vectors = np.stack(list(model.embed(Path(text).read_text().splitlines(), batch_size=8)))
print(f"{len(vectors)} vectors of {vectors.shape[1]}")
np.savez(target, vectors=vectors)
