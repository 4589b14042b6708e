"""Which TensorFlow Lite models the converter can be trusted with, and what they need guarded."""

import math

import numpy as np

from hal.plugin import Model, UnsupportedError
from hal.plugin.skeleton import Operator
from hal.plugin.tflite import TFLiteGraph
from hal_mindspore_lite.wiring import Wired, guards_of

_TYPES = {"float32", "float16", "int32", "bool"}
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


def _reshape_after_dense_layers(graph: TFLiteGraph) -> None:
    """The converter overlooks `keep_num_dims`, and always gives a matrix."""
    for at, dense in reversed(list(enumerate(graph.operators))):
        if dense.options.get("keep_num_dims"):
            (result,) = dense.outputs
            *rows, width = shape = graph.tensors[result].shape
            dense.outputs = [graph.add_tensor([math.prod(rows), width], result)]
            dense.options["keep_num_dims"] = False
            inputs = [*dense.outputs, graph.add_constant(np.array(shape, np.int32))]
            graph.operators.insert(at + 1, Operator("RESHAPE", inputs, [result], dense.node))


def checked(model: Model) -> Wired:
    operators = model.description.operators
    with TFLiteGraph.reading(model) as graph:
        if any(tensor.dtype not in _TYPES for tensor in graph.tensors):
            raise UnsupportedError(
                f"mindspore-lite can't run {model.name}, which has quantised or 64-bit tensors "
                "that its converter would give other types: use the litert backend"
            )
        if any(graph.tensors[index].dtype == "float16" for index in graph.inputs + graph.outputs):
            raise UnsupportedError("mindspore-lite would make float16 inputs and outputs float32")
        if wrong := [f"{op} ({why})" for op, why in _WRONG_KERNELS.items() if op in operators]:
            raise UnsupportedError(f"mindspore-lite can't be trusted with {', '.join(wrong)}")
        _reshape_after_dense_layers(graph)
        guards = guards_of(graph, from_end=False)
        inputs = {spec.name: spec.name for spec in model.description.inputs}
        outputs = [graph.tensors[index].name for index in graph.outputs]
        graph.outputs = list(dict.fromkeys(graph.outputs))
        return Wired(graph.serialised(), {"inputs": inputs, "outputs": outputs}, guards)
