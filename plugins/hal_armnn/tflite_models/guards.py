"""The values that Arm NN's layers mishandle without a word, which are watched for on each run."""

import math
from collections.abc import Iterator

import numpy as np

from hal.plugin import Guard
from hal.plugin.skeleton import Operator, Skeleton, index_guards, nan_guards, place_guards
from hal_armnn import plan
from hal_armnn.plan import EXACT, FLOAT32_MAX

_SOUND = """Abs Add AveragePool Concat Conv ConvTranspose Div Gather GatherND MatMul Mul Neg Pad
ReduceMean ReduceSum Reshape Shape Slice Split Sqrt Square Squeeze Sub Tile Transpose"""
_POSITIVE = (float(np.finfo(np.float32).tiny), FLOAT32_MAX)
_DOMAINS = {
    "Log": _POSITIVE,
    "Rsqrt": _POSITIVE,
    "Sin": (-(2**14), 2**14),  # CpuAcc's error grows with the angle.
    "Softmax": (-math.inf, FLOAT32_MAX),  # Masks are often -inf.
    **dict.fromkeys(("Max", "Min", "Relu", "Relu6"), (-math.inf, math.inf)),
}
_INTEGERS = ("int32", "int64")


def _quotients(graph: Skeleton, operator: Operator) -> Iterator[Guard]:
    """Arm NN rounds a quotient of integers its own way, and CpuAcc floors through int32."""
    (result, *_), place = operator.outputs, operator.place
    if operator.kind in ("DIV", "FLOOR_DIV") and graph.tensors[result].dtype in _INTEGERS:
        problem = f"{place} divides by zero or has a negative integer, which Arm NN gets wrong"
        for least, index in enumerate(operator.inputs):
            yield Guard(index, least, math.inf, problem)
    elif operator.kind == "FLOOR_DIV":
        problem = f"{place} gave a number too large for Arm NN to round"
        yield Guard(result, 1 - 2**31, 2**31 - 1, problem)


def _ranges_of_types(graph: Skeleton, fp16: bool) -> Iterator[Guard]:
    """Of all that is fed or computed: a later layer could hide a value that didn't fit."""
    places = {index: f"input {graph.tensors[index].name!r}" for index in graph.inputs}
    for operator in graph.operators:
        # Arm NN decodes weights at load.
        if operator.kind != "DEQUANTIZE" or graph.tensors[operator.inputs[0]].data is None:
            places |= dict.fromkeys(operator.outputs, operator.place)
    for index, place in places.items():
        if (dtype := graph.tensors[index].dtype) in _INTEGERS and not graph.tensors[index].scale:
            yield Guard(index, -EXACT, EXACT, f"{place} has the number {{value}}: {plan.INEXACT}")
        elif dtype == "float32" and fp16:
            yield Guard(index, *plan.fp16_overflow(place))


def _check_weights_fit_fp16(graph: Skeleton) -> None:
    for tensor in graph.tensors:
        if tensor.dtype in ("float32", "int8", "uint8", "int16") and tensor.data is not None:
            scale = np.float32(1 if tensor.dtype == "float32" else tensor.scale)
            plan.check_fits_fp16(tensor.data.view(tensor.dtype) * scale, f"tensor {tensor.name!r}")


def guards_of(graph: Skeleton, fp16: bool) -> list[Guard]:
    """The tensors that they need become further outputs of the graph."""
    if fp16:
        _check_weights_fit_fp16(graph)
    guards = [*index_guards(graph, from_end=False), *_ranges_of_types(graph, fp16)]
    guards += nan_guards(graph, _SOUND.split(), _DOMAINS)
    guards += [guard for operator in graph.operators for guard in _quotients(graph, operator)]
    return place_guards(graph, guards)
