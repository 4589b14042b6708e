"""A TensorFlow Lite model, made ready for Arm NN's own parser."""

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hal.plugin import Model, ModelError
from hal_armnn import plan
from hal_armnn.tflite_models import hazards, rewrites
from hal_armnn.tflite_models.graph import Graph


@contextlib.contextmanager
def _graph_of(model: Model) -> Iterator[Graph]:
    """The format has no way to check a file but to read it."""
    content = model.read()
    try:
        yield Graph(content)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error) as e:
        raise ModelError(f"{model.name} is not a valid TensorFlow Lite model: {e}") from e


def computes_in_float(model: Model) -> bool:
    def has_float(indices: list[int]) -> bool:
        return any(graph.tensors[index].dtype == "float32" for index in indices if index >= 0)

    with _graph_of(model) as graph:
        return any(has_float(op.inputs) and has_float(op.outputs) for op in graph.operators)


def write_plan(model: Model, folder: Path, fp16: bool) -> None:
    with _graph_of(model) as graph:
        _write(graph, folder, fp16)


def _write(graph: Graph, folder: Path, fp16: bool) -> None:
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
