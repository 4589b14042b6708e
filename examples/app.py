"""An ordinary ONNX Runtime application, which knows nothing of hal: it reads handwritten digits."""

from pathlib import Path

import numpy as np
import onnxruntime

FOLDER = Path(__file__).parent

session = onnxruntime.InferenceSession(FOLDER / "digits.onnx")
for image in np.load(FOLDER / "digits.npz")["image"]:
    (logits,) = session.run(["logits"], {"image": image[None]})
    print(logits.argmax(), end=" ")
print()
