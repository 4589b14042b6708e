"""Small models in ONNX's text format, for cases whose results are worked out by hand."""

from typing import Any

import numpy as np
import onnx


def written(text: str, opset: int = 21, **weights: Any) -> onnx.ModelProto:
    """`text` is a nameless graph, such as "(float[2] x) => (float[2] y) { y = Relu(x) }"."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> graph {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return model
