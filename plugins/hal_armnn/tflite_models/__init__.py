"""A TensorFlow Lite model, made ready for Arm NN's own parser."""

from pathlib import Path

import numpy as np

from hal.plugin import Guard, Model
from hal.plugin.tflite import TFLiteGraph
from hal_armnn import plan


def computes_in_float(model: Model) -> bool:
    def has_float(indices: list[int]) -> bool:
        return any(graph.tensors[index].dtype == "float32" for index in indices if index >= 0)

    with TFLiteGraph.reading(model) as graph:
        return any(has_float(op.inputs) and has_float(op.outputs) for op in graph.operators)


def write_plan(model: Model, folder: Path, fp16: bool) -> list[Guard]:
    from hal_armnn.tflite_models.forms import normalise
    from hal_armnn.tflite_models.guards import guards_of
    from hal_armnn.tflite_models.refusals import refuse_what_is_misread, refuse_what_is_unreadable
    from hal_armnn.tflite_models.rewrites import rewrite

    def port(index: int) -> plan.Record:
        x = graph.tensors[index]
        return {"name": x.name, "shape": x.shape, "dtype": np.dtype(x.dtype).name, "tensor": index}

    with TFLiteGraph.reading(model) as graph:
        refuse_what_is_unreadable(graph)
        rewrite(graph, fp16)
        refuse_what_is_misread(graph)
        guards = guards_of(graph, fp16)
        used = {*graph.outputs, *(index for op in graph.operators for index in op.inputs)}
        graph.inputs = [index for index in graph.inputs if index in used]
        ports = {"inputs": list(map(port, graph.inputs)), "outputs": list(map(port, graph.outputs))}
        normalise(graph)
        (folder / "model.tflite").write_bytes(graph.serialised())
    nodes = [operator.node for operator in graph.operators]
    plan.save(folder, ports | {"nodes": nodes, "reduce_to_fp16": fp16})
    return guards
