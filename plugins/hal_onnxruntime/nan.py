"""The kernels that hide NaN, and a first look for them, which spares most models the analysis."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from hal.plugin import Guard, Model, ModelError, Preparation
from hal_onnxruntime.integers import THROUGH_DOUBLE

EXTREMES = frozenset({"GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin"})
STEPS = frozenset({"Shrink", "Sign", "ThresholdedRelu"})
SCALING = frozenset({"DynamicQuantizeLSTM", "DynamicQuantizeLinear", "DynamicQuantizeMatMul"})
"""They work out a scale from their operand, so infinity is as bad as NaN."""
REFUSING = frozenset(
    """ArgMax ArgMin DeformConv GridSample Hardmax MaxRoiPool NonMaxSuppression OneHot RoiAlign
    TopK Unique""".split()  # noqa: SIM905
)
SCATTERS = frozenset({"ScatterElements", "ScatterND"})
RECURRENT = frozenset({"GRU", "LSTM", "RNN"})
_ALWAYS = EXTREMES | STEPS | SCALING | REFUSING | RECURRENT | {"QuantizeLinear"}
_CASTS = frozenset({"Cast", "CastLike"})
# Others hide it only with a certain attribute. These are its name and value, as they are stored.
_SOMETIMES = {
    "MatMulNBits": rb"accuracy_level\x18\x04",
    **dict.fromkeys(SCATTERS, rb'reduction"\x03m(ax|in)'),
}


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for attribute in (item for node in graph.node for item in node.attribute):
        yield from _graphs(attribute.g) if attribute.HasField("g") else ()


def _typed_nodes(model: Model) -> list[tuple[str, int, int]] | None:
    """Each node's operator, and the types of its first input and output, or 0 if unknown.

    None if the model has functions, which may be called with any types.
    """
    import onnx

    proto = model.proto()
    if proto.functions:
        return None
    for weight in proto.graph.initializer:
        if len(weight.dims) > 1:
            weight.ClearField("raw_data")
    with contextlib.suppress(onnx.shape_inference.InferenceError, ValueError):
        proto = onnx.shape_inference.infer_shapes(proto)
    graphs, types = list(_graphs(proto.graph)), dict[str, int]()
    for graph in graphs:
        types |= {weight.name: weight.data_type for weight in graph.initializer}
        for value in (*graph.input, *graph.value_info, *graph.output):
            types[value.name] = value.type.tensor_type.elem_type
    return [
        (node.op_type, types.get(node.input[0], 0), types.get(node.output[0], 0))
        for graph in graphs
        for node in graph.node
        if node.input and node.output
    ]


def _suspicions(model: Model) -> tuple[bool, bool]:
    """Whether it may hide NaN, and whether it may round integers."""
    operators = set(model.description.operators)
    patterns = (_SOMETIMES[name] for name in operators.intersection(_SOMETIMES))
    hides = bool(operators & _ALWAYS) or any(re.search(each, model.read()) for each in patterns)
    casts, rounds = not hides and bool(operators & _CASTS), bool(operators & THROUGH_DOUBLE)
    # Most exports are full of these operators, but few are of the types that matter.
    if (casts or rounds) and (nodes := _typed_nodes(model)) is not None:
        from onnx import TensorProto

        integers = {number for name, number in TensorProto.DataType.items() if "INT" in name}
        casts = any(
            kind in _CASTS and x not in (*integers, TensorProto.BOOL) and y in (0, *integers)
            for kind, x, y in nodes
        )
        rounds = any(kind in THROUGH_DOUBLE and y == TensorProto.INT64 for kind, _, y in nodes)
    return hides or casts, rounds


def guard_nan(job: Preparation, adapted: bytes | None) -> tuple[bytes | None, list[Guard]]:
    """For the CPU: the model with its NaNs and integers seen to, and the guards to declare."""
    (hides, rounds), guards = _suspicions(job.model), list[Guard]()
    with contextlib.suppress(ModelError):  # If it is invalid, the runtime says why.
        if hides:
            from hal_onnxruntime.nan_flow import for_cpu

            adapted, guards = for_cpu(job, adapted)
        if rounds:
            from hal_onnxruntime.doubles import keep_integers_exact

            adapted, more = keep_integers_exact(job, adapted)
            guards += more
    return adapted, guards
