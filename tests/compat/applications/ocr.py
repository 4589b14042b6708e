"""ocr.py RESULTS.npz IMAGE...: read each image with RapidOCR."""

import sys

import numpy as np
from rapidocr import RapidOCR

target, *images = sys.argv[1:]
engine = RapidOCR(params={"Global.log_level": "error"})
results = {}
for number, image in enumerate(images):
    found = engine(image)
    print(" / ".join(found.txts))
    results |= {f"boxes{number}": found.boxes, f"scores{number}": found.scores}
np.savez(target, **results)
