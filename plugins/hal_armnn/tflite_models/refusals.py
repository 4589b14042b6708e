"""What Arm NN's parser would abort on, or overlook and so get wrong."""

from collections.abc import Callable

from hal.plugin import UnsupportedError
from hal.plugin.skeleton import Operator, Skeleton
from hal.plugin.tflite import TFLiteGraph

_MOST_AXES = 5
_SECOND = """ARG_MAX ARG_MIN EXPAND_DIMS MEAN MIRROR_PAD PAD REDUCE_MAX REDUCE_MIN REDUCE_PROD
RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SUM TILE TRANSPOSE"""
PARAMETERS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(_SECOND.split(), (1,)),
    **dict.fromkeys(
        ("BATCH_TO_SPACE_ND", "PADV2", "SLICE", "SPACE_TO_BATCH_ND", "SPLIT_V"), (1, 2)
    ),
    "SPLIT": (0,),
    "STRIDED_SLICE": (1, 2, 3),
    "TRANSPOSE_CONV": (1, 3),
}
"""The inputs that the parser reads from the file, and doesn't connect."""


def misread_resize(graph: Skeleton, operator: Operator) -> str | None:
    options, nearest = operator.options, operator.kind == "RESIZE_NEAREST_NEIGHBOR"
    before, after = (graph.tensors[ends[0]].shape for ends in (operator.inputs, operator.outputs))
    if before == after:
        return None
    if nearest and options.get("align_corners"):
        return "align_corners"
    repeats = nearest and not any(new % old for old, new in zip(before, after, strict=True))
    return "half_pixel_centers" if options.get("half_pixel_centers") and not repeats else None


def _if_set(name: str) -> Callable[[Skeleton, Operator], str | None]:
    return lambda _, operator: name if operator.options.get(name) else None


def _groups(graph: Skeleton, operator: Operator) -> str | None:
    x, weights = (graph.tensors[index].shape for index in operator.inputs[:2])
    return None if x[-1] == weights[-1] else "groups"


def _fifth_axis(graph: Skeleton, operator: Operator) -> str | None:
    return "fifth axis" if len(graph.tensors[operator.inputs[0]].shape) > 4 else None


def _output_padding(graph: Skeleton, operator: Operator) -> str | None:
    weights, x = (graph.tensors[index].shape for index in operator.inputs[1:3])
    result, strides = graph.tensors[operator.outputs[0]].shape, ("stride_h", "stride_w")
    for axis, stride in enumerate(map(operator.options.__getitem__, strides), 1):
        if result[axis] > (x[axis] - 1) * stride + weights[axis]:
            return "output padding"
    return None


_MISREAD: dict[str, Callable[[Skeleton, Operator], str | None]] = {
    **dict.fromkeys(("MIRROR_PAD", "PAD", "PADV2"), _fifth_axis),
    "CONV_2D": _groups,
    "TRANSPOSE_CONV": _output_padding,
    "FULLY_CONNECTED": _if_set("weights_format"),
    "GATHER": _if_set("batch_dims"),
    "L2_NORMALIZATION": lambda _, operator: operator.activation and "activation",
    "RESIZE_BILINEAR": misread_resize,
    "RESIZE_NEAREST_NEIGHBOR": misread_resize,
}


def _unreadable(graph: Skeleton, operator: Operator) -> str | None:
    for at, index in enumerate([*operator.inputs, *operator.outputs]):
        tensor = graph.tensors[index]
        if index < 0 or (0 in tensor.shape and tensor.dtype == "int32"):  # A list of no axes.
            continue
        if 0 in tensor.shape or len(tensor.shape) > _MOST_AXES:
            return f"Arm NN has no tensors of the shape {tensor.shape}"
        if tensor.dtype == "int8" and not tensor.scale:
            return f"Arm NN has no int8 tensors that aren't quantised, such as {tensor.name!r}"
        parameter = at < len(operator.inputs) and at in PARAMETERS.get(operator.kind, ())
        if parameter and tensor.data is None:
            return f"Arm NN needs its input {tensor.name!r} to be a constant"
    return None


def refuse_what_is_unreadable(graph: TFLiteGraph) -> None:
    if graph.has_subgraphs:
        raise UnsupportedError("Arm NN's parser takes only a model with one subgraph")
    for operator in graph.operators:
        if reason := _unreadable(graph, operator):
            raise UnsupportedError(f"armnn can't run {operator.place}: {reason}")


def refuse_what_is_misread(graph: Skeleton) -> None:
    for operator in graph.operators:
        if operator.kind in _MISREAD and (option := _MISREAD[operator.kind](graph, operator)):
            raise UnsupportedError(
                f"armnn can't run {operator.place}: Arm NN's parser would ignore its {option}"
            )
