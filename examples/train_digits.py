"""Train `digits.onnx`, a small convolutional network that reads handwritten digits.

`digits.tflite` is the same network in the other format.

The data is "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI Machine
Learning Repository, CC BY 4.0), as scikit-learn ships it, with its authors' labels. A few of the
held-out images are saved as `digits.npz`, and their labels as `digits-labels.txt`.

The convolution's filters are k-means centres of image patches, and the layers after it are a
perceptron, so NumPy and scikit-learn are all that training needs.
"""

from pathlib import Path

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from hal_conformance.tflite_form import as_tflite

FOLDER = Path(__file__).parent
FILTERS = 12
GRAPH = """
<ir_version: 10, opset_import: ["": 21]>
digits (float[batch, 1, 8, 8] image) => (float[batch, 10] logits) {
    [convolution] edges = Conv<pads = [1, 1, 1, 1]>(image, filters)
    [activation] active = Relu(edges)
    [pooling] pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active)
    [flattening] features = Flatten(pooled)
    [hidden] mixed = Gemm(features, hidden_weights, hidden_bias)
    [hidden_activation] rectified = Relu(mixed)
    [classifier] logits = Gemm(rectified, class_weights, class_bias)
}
"""


def patches(images):
    padded = np.pad(images[:, 0], ((0, 0), (1, 1), (1, 1)))
    return sliding_window_view(padded, (3, 3), axis=(1, 2)).reshape(-1, 8, 8, 9)


def features(images, filters):
    active = np.maximum(patches(images) @ filters.T, 0).transpose(0, 3, 1, 2)
    return active.reshape(-1, FILTERS, 4, 2, 4, 2).max(axis=(3, 5)).reshape(len(images), -1)


def main():
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    train, test, train_labels, test_labels = train_test_split(images, digits.target, random_state=0)

    samples = patches(train).reshape(-1, 9)
    samples = samples - samples.mean(axis=1, keepdims=True)
    filters = KMeans(FILTERS, random_state=0).fit(samples[samples.any(axis=1)]).cluster_centers_
    head = MLPClassifier([32], max_iter=500, random_state=0)
    head.fit(features(train, filters), train_labels)
    accuracy = head.score(features(test, filters), test_labels)
    print(f"Accuracy on {len(test)} held-out images: {accuracy:.1%}")

    weights = {
        "filters": filters.reshape(FILTERS, 1, 3, 3),
        "hidden_weights": head.coefs_[0],
        "hidden_bias": head.intercepts_[0],
        "class_weights": head.coefs_[1],
        "class_bias": head.intercepts_[1],
    }
    model = onnx.parser.parse_model(GRAPH)
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, FOLDER / "digits.onnx")
    (FOLDER / "digits.tflite").write_bytes(as_tflite(model))
    np.savez_compressed(FOLDER / "digits.npz", image=test[:10])
    (FOLDER / "digits-labels.txt").write_text(" ".join(map(str, test_labels[:10])) + "\n")


if __name__ == "__main__":
    main()
