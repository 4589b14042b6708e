"""The kernels that hide NaN, and a first look for them, which spares most models the analysis."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from hal.plugin import Guard, Model, ModelError, Preparation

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
# Others hide it only with a certain attribute. These are its name and value, as they are stored.
_SOMETIMES = {
    "MatMulNBits": rb"accuracy_level\x18\x04",
    **dict.fromkeys(SCATTERS, rb'reduction"\x03m(ax|in)'),
}


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for attribute in (item for node in graph.node for item in node.attribute):
        yield from _graphs(attribute.g) if attribute.HasField("g") else ()


def _may_cast_floats_to_integers(model: Model) -> bool:
    """Most exports are full of casts, but few of those are of this kind."""
    import onnx

    proto = model.proto()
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
    integers = {number for name, number in onnx.TensorProto.DataType.items() if "INT" in name}
    whole = {*integers, onnx.TensorProto.BOOL}
    return bool(proto.functions) or any(
        node.op_type in ("Cast", "CastLike")
        and any(types.get(name) not in whole for name in node.input[:1])
        and any(types.get(name, 0) in (0, *integers) for name in node.output)
        for graph in graphs
        for node in graph.node
    )


def _may_hide_nan(model: Model) -> bool:
    operators = set(model.description.operators)
    patterns = (_SOMETIMES[name] for name in operators.intersection(_SOMETIMES))
    return bool(
        operators & _ALWAYS
        or any(re.search(pattern, model.read()) for pattern in patterns)
        or (operators & {"Cast", "CastLike"} and _may_cast_floats_to_integers(model))
    )


def guard_nan(job: Preparation, adapted: bytes | None) -> tuple[bytes | None, list[Guard]]:
    """For the CPU: the model with its NaNs passed on or watched, and the guards to declare."""
    if _may_hide_nan(job.model):
        from hal_onnxruntime.nan_flow import for_cpu

        with contextlib.suppress(ModelError):  # If it is invalid, the runtime says why.
            return for_cpu(job, adapted)
    return adapted, []
