"""Read ten handwritten digits on every backend that this machine has, side by side."""

import sys
import timeit
from pathlib import Path

import numpy as np

import hal

FOLDER = Path(__file__).parent
ROW = "{:<16}{:<12}{:<22}{:>20}{:>12}"


def main():
    images = np.load(FOLDER / "digits.npz")["image"]
    labels = (FOLDER / "digits-labels.txt").read_text().strip()
    with hal.load(FOLDER / "digits.onnx") as session:
        reference = session.run(images)["logits"]

    print(ROW.format("Backend", "Version", "Digits read", "Largest difference", "Time"))
    print(ROW.format("(true labels)", "", labels, "", "").rstrip())
    all_agree = True
    for backend in hal.backends():
        if not backend.available:
            print(f"{backend.name:<16}{backend.reason}")
            continue
        model = FOLDER / ("digits.onnx" if "onnx" in backend.formats else "digits.tflite")
        with hal.load(model, backend.name) as session:
            logits = session.run(images)["logits"]
            seconds = min(timeit.repeat(lambda: session.run(images), number=1, repeat=20))
        digits = " ".join(map(str, logits.argmax(axis=1)))
        difference = f"{np.abs(logits - reference).max():.1e}"
        print(
            ROW.format(
                backend.name,
                backend.version.split("-")[0],
                digits,
                difference,
                f"{seconds * 1e3:.2f} ms",
            )
        )
        all_agree &= np.allclose(logits, reference, atol=1e-3)
    print("The model gets 98% of held-out digits right, and every backend should read them alike.")
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
