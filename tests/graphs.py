"""Small ONNX models for tests, written in ONNX's text format."""

import numpy as np
import onnx


def model(text, opset=21, **weights):
    """`text` is a nameless graph, such as "(float[2] x) => (float[2] y) { y = Relu(x) }"."""
    header = f'<ir_version: 10, opset_import: ["": {opset}]>'
    parsed = onnx.parser.parse_model(f"{header} graph {text}")
    parsed.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return parsed


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def mlp(width=8, seed=0):
    """`y = relu(x @ w + b)`, with a dynamic batch."""
    return model(
        f"(float[batch, {width}] x) => (float[batch, {width}] y)"
        "{ h = MatMul(x, w) \n s = Add(h, b) \n y = Relu(s) }",
        w=random(width, width, seed=seed + 1),
        b=random(width, seed=seed + 2),
    )


def mlp_result(x, seed=0):
    width = x.shape[-1]
    return np.maximum(x @ random(width, width, seed=seed + 1) + random(width, seed=seed + 2), 0)
