"""A TensorFlow Lite model, made ready for Arm NN's own parser."""

from pathlib import Path

import numpy as np

from hal.plugin import Model
from hal_armnn import plan
from hal_armnn.tflite_models import hazards, rewrites
from hal_armnn.tflite_models.graph import Graph


def computes_in_float(content: bytes) -> bool:
    graph = Graph(content)
    return any(
        graph.tensors[operator.inputs[0]].dtype == "float32"
        and graph.tensors[operator.outputs[0]].dtype == "float32"
        for operator in graph.operators
    )


def write_plan(model: Model, folder: Path, fp16: bool) -> None:
    graph = Graph(model.read())
    rewrites.rewrite(graph)
    hazards.refuse_what_is_misread(graph)
    checks = hazards.checks(graph, fp16)

    def port(index: int) -> plan.Record:
        tensor = graph.tensors[index]
        described = {
            "name": tensor.name,
            "shape": tensor.shape,
            "dtype": np.dtype(tensor.dtype).name,
        }
        return described | {"tensor": index, "checks": checks.pop(index, [])}

    ports = {"inputs": list(map(port, graph.inputs)), "outputs": list(map(port, graph.outputs))}
    made = [index for operator in graph.operators for index in operator.outputs]
    watched = [index for index in made if index in checks]
    graph.outputs += watched
    (folder / "model.tflite").write_bytes(graph.serialised())
    nodes = [operator.node for operator in graph.operators]
    rest = {"guards": list(map(port, watched)), "nodes": nodes, "reduce_to_fp16": fp16}
    plan.save(folder, ports | rest)
