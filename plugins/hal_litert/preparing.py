"""The guards that a model needs, and the copies of it that the driver opens."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from hal.plugin import Guard, Preparation, Request, UnsupportedError, cpu_features
from hal.plugin.tflite import Operator, TFLiteGraph, place_guards

# By their ONNX names. The others, such as pools, may turn NaN into an ordinary number.
_KEEP_NAN = """Abs Add Concat Conv Cos Div Elu Embedding Equal Gather GatherND Gelu Greater
HardSwish LeakyRelu Less Log LogSoftmax MatMul Mul Neg Pad Pow PRelu ReduceMean ReduceSum Relu Relu6
Reshape Resize Rsqrt Shape Sigmoid Sin Slice Softmax Split Sqrt Square SquaredDifference Squeeze Sub
Tanh Tile Transpose Where"""
# On small integers that aren't quantised, these abort the process or give zeros.
_NEED_SCALES = "Add AveragePool Conv Div Equal Greater Less MatMul Mul SquaredDifference Sub"
_LARGEST_HALF = float(np.finfo(np.float16).max)
_PRECISION = "reduced_precision_support"  # With this metadata, XNNPACK may compute in fp16.


def fp16_obstacle(request: Request) -> str:
    # macOS lists no features, and all its Arm CPUs have it.
    if cpu_features().isdisjoint({"asimdhp", "arm64"}):
        return "XNNPACK needs an Arm CPU with fp16 arithmetic"
    if request.model.description.quantises or not request.options.xnnpack:
        return "only XNNPACK's float kernels have it"
    with TFLiteGraph.reading(request.model) as graph:
        for tensor in graph.tensors:
            values = tensor.values if tensor.dtype == "float32" else None
            if values is not None and (abs(values[np.isfinite(values)]) > _LARGEST_HALF).any():
                return f"tensor {tensor.name!r} has numbers that don't fit fp16"
    return ""


def _global_pools_to_means(graph: TFLiteGraph) -> None:
    """A mean keeps NaN, which leaves most classifiers with no guard to pay for."""
    for pool in [each for each in graph.operators if each.kind == "AVERAGE_POOL_2D"]:
        x, y = (graph.tensors[ends[0]] for ends in (pool.inputs, pool.outputs))
        window = [pool.options["filter_height"], pool.options["filter_width"]]
        whole = x.shape[1:3] == window and y.shape[1:3] == [1, 1]
        if whole and x.dtype == "float32" and not pool.activation:
            pool.kind, pool.options = "MEAN", {"keep_dims": True}
            pool.inputs.append(graph.add_constant(np.array([1, 2], np.int32)))


def _reshape_before_dense_layers(graph: TFLiteGraph) -> None:
    """They would drop the end of an input that isn't a whole number of rows."""
    for dense in [each for each in graph.operators if each.kind == "FULLY_CONNECTED"]:
        if not dense.options.get("keep_num_dims"):
            rows = [-1, graph.tensors[dense.inputs[1]].shape[-1]]
            dense.inputs[0] = graph.reshaped(dense.inputs[0], rows, dense)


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
                problem = f"{operator.place} got NaN, which it would hide, or opposite infinities"
                yield Guard(graph.total(index, operator), -math.inf, math.inf, problem)


def _integer_guards(graph: TFLiteGraph) -> Iterator[Guard]:
    """LiteRT checks indices and divisors itself."""
    for operator in graph.operators:
        name = graph.onnx_names.get(operator.kind)
        for x in (graph.tensors[index] for index in operator.inputs[:2] if index >= 0):
            small = x.dtype.endswith("int8") or (x.dtype == "int16" and name in ("Div", "Sub"))
            if small and not x.scale and name in _NEED_SCALES.split():
                raise UnsupportedError(f"litert can't run {operator.place} on unscaled {x.dtype}")
        if operator.kind == "FLOOR_MOD" and "int" in (x := graph.tensors[operator.inputs[0]]).dtype:
            problem = (
                f"{operator.place} got {{value}}, which a divisor of -1 would make it crash on"
            )
            yield Guard(operator.inputs[0], int(np.iinfo(x.dtype).min) + 1, math.inf, problem)


def _fp16_guards(graph: TFLiteGraph) -> Iterator[Guard]:
    for index in (*graph.inputs, *graph.outputs):
        if (tensor := graph.tensors[index]).dtype == "float32":
            problem = f"{tensor.name!r} has {{value}}, which overflows fp16: turn cpu_fp16 off"
            yield Guard(index, 1 - _LARGEST_HALF, _LARGEST_HALF - 1, problem)


def _one_node() -> bytes:
    graph = TFLiteGraph(TFLiteGraph.blank())
    x = graph.add_constant(np.zeros(1, np.float32))
    graph.operators.append(Operator("ABS", [x], [graph.add_tensor([1], x)], ("", "ABS")))
    return graph.serialised()


def prepare(job: Preparation) -> dict[str, Any]:
    fp16, description = job.settings["fp16"], job.model.description
    metadata = {_PRECISION: "fp16accfp16"} if fp16 else {}
    (job.folder / "one_node.tflite").write_bytes(_one_node())
    with TFLiteGraph.reading(job.model) as graph:
        inputs, stored = [graph.tensors[index] for index in graph.inputs], len(graph.tensors)
        # A free axis is stored as 1, which may be too short unless it is the batch.
        may_not_fit = any(axis or len(x.shape) == 1 for x in inputs for axis in x.free_axes)
        wiring: dict[str, Any] = {"may_not_fit": may_not_fit, "variables": graph.has_variables}
        if may_not_fit:
            _reshape_before_dense_layers(graph)
        elif job.settings["xnnpack"]:
            _global_pools_to_means(graph)
        guards = [*_integer_guards(graph), *_nan_guards(graph, job.settings["xnnpack"])]
        job.guard(*place_guards(graph, [*guards, *(_fp16_guards(graph) if fp16 else ())]))
        # A copy has none of the model's own metadata, and so computes in fp32.
        edited = graph.tensors[stored:] or graph.outputs[len(description.outputs) :]
        if edited or fp16 or _PRECISION in description.metadata:
            (job.folder / "model.tflite").write_bytes(graph.serialised(metadata))
        if job.settings["profiling"] and not (graph.has_subgraphs or graph.has_variables):
            content, wiring["steps"] = graph.serialised_by_operator(metadata)
            (job.folder / "apart.tflite").write_bytes(content)
    wiring["inputs"] = {x.name: index for x, index in zip(inputs, graph.inputs, strict=True)}
    wiring["shapes"] = {x.name: x.shape for x in inputs}
    return wiring | {"outputs": graph.outputs, "stateful": description.stateful}
