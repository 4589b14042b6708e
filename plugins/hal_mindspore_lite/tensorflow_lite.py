"""Which TensorFlow Lite models the converter can be trusted with. Nothing verifies them later."""

from typing import Any

import tflite

from hal.plugin import Model, UnsupportedError

_TYPES = {getattr(tflite.TensorType, name) for name in ("FLOAT32", "FLOAT16", "INT32", "BOOL")}
# The ONNX route works around these kernels. Here the converter reads the file as it is.
_WRONG_KERNELS = {
    "COS": "it is inaccurate, and far off for large angles",
    "POW": "it is wrong for some exponents",
    "REDUCE_MAX": "it is wrong where all values are negative",
    "SPLIT": "it is wrong for some sizes",
    "SPLIT_V": "it is wrong for some sizes",
    "TRANSPOSE": "it can be dropped before a reshape",
    "SQUARED_DIFFERENCE": "it gets fused into a layer normalisation that skips rows",
}


def checked(model: Model) -> tuple[bytes, dict[str, Any]]:
    """The file for the converter, and the driver's wiring."""
    content, description = model.read(), model.description
    graph = tflite.Model.GetRootAs(content).Subgraphs(0)
    if any(graph.Tensors(index).Type() not in _TYPES for index in range(graph.TensorsLength())):
        raise UnsupportedError(
            f"mindspore-lite can't run {model.name}, which has quantised or 64-bit tensors that "
            "its converter would give other types: use a float model, or the armnn backend"
        )
    wrong = [f"{op} ({why})" for op, why in _WRONG_KERNELS.items() if op in description.operators]
    if wrong:
        raise UnsupportedError(f"mindspore-lite can't be trusted with {', '.join(wrong)}")
    names = [spec.name for spec in description.inputs]
    return content, {
        "inputs": {name: name for name in names},
        "outputs": [spec.name for spec in description.outputs],
        "finite": names,
        "alarms": {},
    }
