"""The guards that a model needs, and the copies of it that the driver opens."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from hal.plugin import Guard, Model, Preparation
from hal.plugin.tflite import TFLiteGraph, place_guards

# By their ONNX names. The others, such as pools, may turn NaN into an ordinary number.
_KEEP_NAN = """Abs Add Concat Conv Cos Div Elu Embedding Equal Gather GatherND Gelu Greater
HardSwish LeakyRelu Less Log LogSoftmax MatMul Mul Neg Pad Pow PRelu ReduceMean ReduceSum Relu Relu6
Reshape Resize Rsqrt Shape Sigmoid Sin Slice Softmax Split Sqrt Square SquaredDifference Squeeze Sub
Tanh Tile Transpose Where"""
_LARGEST_HALF = float(np.finfo(np.float16).max)
_PRECISION = "reduced_precision_support"  # With this metadata, XNNPACK may compute in fp16.


def why_not_fp16(model: Model) -> str:
    if model.description.quantises:
        return "the model is quantised"
    with TFLiteGraph.reading(model) as graph:
        for tensor in graph.tensors:
            values = tensor.values if tensor.dtype == "float32" else None
            if values is not None and (abs(values[np.isfinite(values)]) > _LARGEST_HALF).any():
                return f"tensor {tensor.name!r} has numbers that don't fit fp16"
    return ""


def _nan_guards(graph: TFLiteGraph, xnnpack: bool) -> Iterator[Guard]:
    """On the sum of what enters such an operator, which is quicker than to fetch all of it."""
    keep_nan, varying, watched = _KEEP_NAN.split(), set(graph.inputs), set()
    for operator in list(graph.operators):
        operands = [index for index in operator.inputs if index in varying]
        varying.update(operator.outputs if operands else ())
        quantises = any(graph.tensors[index].scale for index in operator.inputs if index >= 0)
        depthwise = operator.kind == "DEPTHWISE_CONV_2D" and not xnnpack
        if graph.onnx_names.get(operator.kind) in keep_nan and not (quantises or depthwise):
            continue
        for index in operands:
            if graph.tensors[index].dtype == "float32" and index not in watched:
                watched.add(index)
                problem = f"{operator.place} got NaN, which it would hide"
                yield Guard(graph.total(index, operator), -math.inf, math.inf, problem)


def _fp16_guards(graph: TFLiteGraph) -> Iterator[Guard]:
    for index in (*graph.inputs, *graph.outputs):
        if (tensor := graph.tensors[index]).dtype == "float32":
            problem = f"{tensor.name!r} has {{value}}, which overflows fp16: turn cpu_fp16 off"
            yield Guard(index, 1 - _LARGEST_HALF, _LARGEST_HALF - 1, problem)


def prepare(job: Preparation) -> dict[str, Any]:
    fp16, description = job.settings["fp16"], job.model.description
    metadata = {_PRECISION: "fp16accfp16"} if fp16 else {}
    with TFLiteGraph.reading(job.model) as graph:
        # LiteRT checks indices and divisors itself.
        guards = [
            *_nan_guards(graph, job.settings["xnnpack"]),
            *(_fp16_guards(graph) if fp16 else ()),
        ]
        job.guard(*place_guards(graph, guards))
        # A copy has none of the model's own metadata, and so computes in fp32.
        if fp16 or _PRECISION in description.metadata or graph.outputs[len(description.outputs) :]:
            (job.folder / "model.tflite").write_bytes(graph.serialised(metadata))
        steps: list[dict[str, Any]] = []
        if job.settings["profiling"] and not (graph.has_subgraphs or graph.has_variables):
            content, steps = graph.serialised_by_operator(metadata)
            (job.folder / "apart.tflite").write_bytes(content)
    return {
        "inputs": [(graph.tensors[index].name, index) for index in graph.inputs],
        "shapes": [graph.tensors[index].shape for index in graph.inputs],
        "outputs": graph.outputs,
        "free_shapes": description.has_free_shapes,
        "variables": graph.has_variables,
        "steps": steps,
    }
