"""Where Arm NN would get a TensorFlow Lite model wrong without a word.

There is no reference to verify such a model against. So the options that the parser overlooks are
refused, and the values that a layer mishandles are watched for on each run.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from hal.plugin import UnsupportedError
from hal_armnn import plan
from hal_armnn.plan import FLOAT32_MAX, Record
from hal_armnn.tflite_models.graph import Graph, Operator, Tensor

Watch = tuple[int, Record]
"""A tensor's number, and a check of its values."""

_SOUND = """
ABS ADD AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND CONCATENATION CONV_2D CONV_3D DEPTH_TO_SPACE
DEPTHWISE_CONV_2D DEQUANTIZE DIV EXPAND_DIMS FULLY_CONNECTED GATHER GATHER_ND MEAN MIRROR_PAD MUL
NEG PACK PAD PADV2 RESHAPE RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SHAPE SLICE SPACE_TO_BATCH_ND
SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUEEZE STRIDED_SLICE SUB SUM TILE
TRANSPOSE TRANSPOSE_CONV UNPACK
"""
_KEEP_NAN = frozenset(_SOUND.split())
_INTEGERS = ("int32", "int64")
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
_FINITE = (-FLOAT32_MAX, FLOAT32_MAX, "a NaN or an infinity")
_POSITIVE = (_SMALLEST_NORMAL, FLOAT32_MAX, "a number that isn't positive and finite")
# What other operators can be given. Any that isn't listed needs finite numbers.
_DOMAINS = {
    "SOFTMAX": (-math.inf, FLOAT32_MAX, "a NaN or an infinity"),  # Masks are often -inf.
    "LOG": _POSITIVE,
    "RSQRT": _POSITIVE,
    "SIN": (-(2**14), 2**14, "a NaN or an angle beyond 16384"),  # CpuAcc's error grows with it.
}


def _place(operator: Operator) -> str:
    return f"node {operator.node[0]!r} ({operator.node[1]})"


def misread_resize(graph: Graph, operator: Operator) -> str | None:
    options, nearest = operator.options, operator.kind == "RESIZE_NEAREST_NEIGHBOR"
    before, after = (graph.tensors[ends[0]].shape for ends in (operator.inputs, operator.outputs))
    if options is None or before == after:
        return None
    if nearest and options.AlignCorners():
        return "align_corners"
    repeats = nearest and not any(new % old for old, new in zip(before, after, strict=True))
    return "half_pixel_centers" if options.HalfPixelCenters() and not repeats else None


def _if_set(method: str, name: str) -> Callable[[Graph, Operator], str | None]:
    return lambda _, operator: name if getattr(operator.options, method, bool)() else None


_MISREAD: dict[str, Callable[[Graph, Operator], str | None]] = {
    "FULLY_CONNECTED": _if_set("WeightsFormat", "weights_format"),
    "GATHER": _if_set("BatchDims", "batch_dims"),
    "L2_NORMALIZATION": _if_set("FusedActivationFunction", "activation"),
    "RESIZE_BILINEAR": misread_resize,
    "RESIZE_NEAREST_NEIGHBOR": misread_resize,
    "TRANSPOSE_CONV": _if_set("FusedActivationFunction", "activation"),
}


def refuse_what_is_misread(graph: Graph) -> None:
    for operator in graph.operators:
        if operator.kind in _MISREAD and (option := _MISREAD[operator.kind](graph, operator)):
            raise UnsupportedError(
                f"armnn can't run {_place(operator)}: Arm NN's parser would ignore its {option}"
            )


def _domains(graph: Graph, operator: Operator) -> Iterator[Watch]:
    if operator.kind not in _KEEP_NAN:
        low, high, what = _DOMAINS.get(operator.kind, _FINITE)
        problem = f"{_place(operator)} was given {what}, which Arm NN would get wrong"
        for index in operator.inputs:
            if index >= 0 and graph.tensors[index].dtype.startswith("float"):
                yield index, {"range": (low, high), "problem": problem}


def _indices(graph: Graph, operator: Operator) -> Iterator[Watch]:
    """CpuAcc gives zeros for an index that is out of range."""
    if operator.kind not in ("GATHER", "GATHER_ND"):
        return
    table, indices = operator.inputs
    sizes = graph.tensors[table].shape

    def within(size: int) -> Record:
        problem = f"{_place(operator)} has an index outside its {size} elements"
        return {"range": (0, size - 1), "problem": problem}

    if operator.kind == "GATHER":
        yield indices, within(sizes[operator.axis])
    else:
        for column in range(graph.tensors[indices].shape[-1]):
            yield indices, within(sizes[column]) | {"column": column}


def _quotients(graph: Graph, operator: Operator) -> Iterator[Watch]:
    """Arm NN rounds a quotient of integers its own way, and CpuAcc floors through int32."""
    (result, *_), place = operator.outputs, _place(operator)
    if operator.kind in ("DIV", "FLOOR_DIV") and graph.tensors[result].dtype in _INTEGERS:
        problem = f"{place} divides by zero or has a negative integer, which Arm NN gets wrong"
        for least, index in enumerate(operator.inputs):
            yield index, {"range": (least, math.inf), "problem": problem}
    elif operator.kind == "FLOOR_DIV":
        problem = f"{place} gave a number too large for Arm NN to round"
        yield result, {"range": (1 - 2**31, 2**31 - 1), "problem": problem}


def _ranges_of_types(graph: Graph, fp16: bool) -> Iterator[Watch]:
    """Of all that is fed or computed: a later layer could hide a value that didn't fit."""
    finite = {"range": plan.FINITE, "problem": "Arm NN would turn that into an ordinary number"}
    halved = {"range": plan.FITS_FP16, "problem": "fp16 can't hold that"}
    places = {index: _place(op) for op in graph.operators for index in op.outputs}
    weights = _decoded_weights(graph)
    for index in (*graph.inputs, *places):
        dtype = graph.tensors[index].dtype
        if dtype in _INTEGERS:
            source = f"{places[index]} gave a number that is too large: " if index in places else ""
            yield index, plan.EXACT_INTEGERS | {"problem": source + plan.INEXACT}
        elif dtype.startswith("float") and index not in places:
            yield index, halved if fp16 else finite
        elif dtype == "float32" and fp16 and index not in weights:
            yield index, plan.fp16_overflow(places[index])


def _decoded_weights(graph: Graph) -> set[int]:
    """Arm NN works these out at load."""
    return {
        operator.outputs[0]
        for operator in graph.operators
        if operator.kind == "DEQUANTIZE" and graph.tensors[operator.inputs[0]].data is not None
    }


def _check_weights_fit_fp16(tensor: Tensor) -> None:
    if tensor.dtype == "float32" and (values := tensor.values) is not None:
        plan.check_fits_fp16(values, f"tensor {tensor.name!r}")
    elif tensor.dtype in ("int8", "uint8", "int16") and (values := tensor.values) is not None:
        plan.check_fits_fp16(values * np.float32(tensor.scale), f"tensor {tensor.name!r}")


def checks(graph: Graph, fp16: bool) -> dict[int, list[Record]]:
    """By tensor. Those of constants are made here and now."""
    watches = list(_ranges_of_types(graph, fp16))
    for operator in graph.operators:
        watches += [*_indices(graph, operator), *_domains(graph, operator)]
        watches += _quotients(graph, operator)
    for tensor in graph.tensors if fp16 else ():
        _check_weights_fit_fp16(tensor)
    found: dict[int, dict[object, Record]] = {}
    for index, check in watches:
        if (values := graph.tensors[index].values) is None:
            same = (check["range"], check.get("column"))
            found.setdefault(index, {}).setdefault(same, check)
            continue
        low, high = check["range"]
        values = values[..., check["column"]] if "column" in check else values
        if values.size and not low <= values.min().item() <= values.max().item() <= high:
            raise UnsupportedError(f"armnn can't run the model: {check['problem']}")
    return {index: list(distinct.values()) for index, distinct in found.items()}
