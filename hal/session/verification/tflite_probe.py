"""Monte Carlo arithmetic for TensorFlow Lite models, to tell what rounding explains."""

import dataclasses
from collections.abc import Callable

import numpy as np

from hal.model import Model
from hal.model.skeleton import Operator
from hal.model.tflite_graph import TFLiteGraph
from hal.session.verification.tolerance import Tensors
from hal.tensors import Array

# By their ONNX names. The others only move or pick values, and so every runtime agrees on them.
_ROUNDING = """Add AveragePool Conv ConvTranspose Cos Div Elu Exp Gelu HardSwish LeakyRelu Log
LogSoftmax MatMul Mul Pow PRelu ReduceMean ReduceSum Resize Rsqrt Sigmoid Sin Softmax Sqrt Square
SquaredDifference Sub Tanh"""
_STEPS = 0.75  # So a third of a quantised tensor's values move by one step.
_INT32 = 2  # In the format's TensorType.
_LARGEST = np.finfo(np.float32).max


def _noisy(graph: TFLiteGraph, operator: Operator, noise: float) -> list[Operator]:
    """The operator, and then those that move its result at random. Zeros stay, as after a Relu."""
    (result,), operators = operator.outputs, [operator]
    tensor = graph.tensors[result]

    def add(kind: str, *inputs: int | float, dtype: str = "float32", **options: int) -> int:
        operands = [
            x if isinstance(x, int) else graph.add_constant(np.array(x, "f4")) for x in inputs
        ]
        made = graph.add_tensor([len(tensor.shape)] if kind == "SHAPE" else tensor.shape, result)
        graph.tensors[made] = dataclasses.replace(graph.tensors[made], dtype=dtype, scale=0)
        operators.append(Operator(kind, operands, [made], operator.node, options))
        return made

    (exact,) = operator.outputs = [graph.add_tensor(tensor.shape, result)]
    if tensor.scale:
        exact = add("DEQUANTIZE", exact)
    reach = (
        add("MUL", add("SIGN", exact), _STEPS * tensor.scale)
        if tensor.scale
        else add("MUL", exact, noise)
    )
    shape = add("SHAPE", exact, dtype="int32", out_type=_INT32)
    draw = add("SUB", add("MUL", add("RANDOM_UNIFORM", shape, seed=1, seed2=result), 2.0), 1.0)
    moved = add("ADD", exact, add("MUL", reach, draw))
    if tensor.scale:
        add("QUANTIZE", moved)
    operators[-1].outputs = [result]
    return operators


def with_noise(model: Model, noise: float) -> bytes:
    """A copy whose every run moves each result by up to this share of itself, or by a step."""
    with TFLiteGraph.reading(model) as graph:
        operators, rounding = [], _ROUNDING.split()
        for operator in graph.operators:
            rounds = graph.onnx_names.get(operator.kind) in rounding or operator.kind == "QUANTIZE"
            tensor = graph.tensors[operator.outputs[0]] if rounds else None
            real = tensor and (
                tensor.dtype == "float32" or (tensor.scale and tensor.dtype != "int32")
            )
            operators += _noisy(graph, operator, noise) if real else [operator]
        graph.operators = operators
        return graph.serialised()


def exposing_floats(model: Model) -> bytes:
    """A copy that has each float that it computes as an output."""
    with TFLiteGraph.reading(model) as graph:
        computed = (index for operator in graph.operators for index in operator.outputs)
        graph.outputs += [index for index in computed if graph.tensors[index].dtype == "float32"]
        return graph.serialised()


def as_numbers(outputs: Tensors) -> Tensors:
    """Quantised outputs become floats, so that noise excuses no more than it moves them."""
    narrow = {name: x for name, x in outputs.items() if x.dtype.kind in "iu" and x.itemsize <= 2}
    return {**outputs, **{name: x.astype(np.float32) for name, x in narrow.items()}}


def overflow_explains(met: Tensors, outputs: Tensors) -> bool:
    """The reference clamps infinity to the largest float, so it can't judge what follows from one.

    `met` has the reference's tensors, and `outputs` the backend's. The lowest float is also how
    models mask attention, so it excuses nothing unless the backend's outputs show an overflow.
    """

    def has(tensors: Tensors, test: Callable[[Array], Array]) -> bool:
        return any(x.dtype.kind == "f" and test(x).any() for x in tensors.values())

    return has(met, lambda x: ~(x < _LARGEST)) or (
        has(met, lambda x: x <= -_LARGEST) and has(outputs, lambda x: ~np.isfinite(x))
    )
