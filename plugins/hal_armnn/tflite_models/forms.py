"""Putting operators in the one form that Arm NN's parser reads. Most others abort the process."""

import math

import numpy as np

from hal.plugin.tflite import TFLiteGraph
from hal_armnn.tflite_models.refusals import PARAMETERS
from hal_armnn.tflite_models.rewrites import Replacement, Rewrite, apply


def _reshape(new: Replacement, x: int, *_: int) -> None:
    if new.original.kind != "RESHAPE" or not new.result:
        new.copy(x, new.result)


def _pack(new: Replacement, *parts: int) -> None:
    axis = range(len(new.result))[new.options.get("axis", 0)]
    shape = new.result if new.shape(parts[0]) else [len(parts), 1]
    new.again(*parts, shape=shape, axis=axis)


def _unpack(new: Replacement, x: int) -> None:
    axis = range(len(new.shape(x)))[new.options.get("axis", 0)]
    new.again(x if new.result else new.reshaped(x, [*new.shape(x), 1]), axis=axis)


def _gather(new: Replacement, x: int, indices: int) -> None:
    sizes = new.shape(x)
    axis = range(len(sizes))[new.options.get("axis", 0)]
    shape = [*sizes[:axis], *(new.shape(indices) or [1]), *sizes[axis + 1 :]]
    new.again(x, indices, shape=shape, axis=axis)


def _gather_nd(new: Replacement, x: int, indices: int) -> None:
    if not new.result:
        new.again(x, new.reshaped(indices, [1, *new.shape(indices)]))


def _reduce(new: Replacement, x: int, axes: int) -> None:
    if 0 in new.shape(axes):  # It would take none to mean all.
        new.copy(x, new.result)
    else:
        new.again(x, axes)


def _transpose(new: Replacement, x: int, axes: int) -> None:
    new.again(x, np.array(new.integers(axes), np.int32) % len(new.result))


def _strided_slice(new: Replacement, x: int, *bounds: int) -> None:
    """With plain bounds for every axis, and no masks."""

    def masked(name: str, at: int) -> bool:
        return bool(new.options.get(f"{name}_mask", 0) >> at & 1)

    cuts: list[slice] = []
    sizes, gap = new.shape(x), None
    for at, (begin, end, step) in enumerate(zip(*map(new.integers, bounds), strict=True)):
        start = None if masked("begin", at) else begin
        stop = None if masked("end", at) else end + begin * bool(new.options.get("offset"))
        if masked("ellipsis", at):
            gap = len(cuts)
        elif masked("shrink_axis", at):
            cuts.append(slice(start, (start or 0) + 1 or None))
        elif not masked("new_axis", at):
            cuts.append(slice(start, stop, step))
    gap = len(cuts) if gap is None else gap
    cuts[gap:gap] = [slice(None)] * (len(sizes) - len(cuts))
    taken = [range(size)[cut] for size, cut in zip(sizes, cuts, strict=True)]
    # A backward slice can reach the first item only by a mask.
    to_first = sum(1 << axis for axis, items in enumerate(taken) if items.stop < 0)
    plain = np.array([(items.start, items.stop, items.step) for items in taken], np.int32).T
    shape = list(map(len, taken))
    new.reshaped(new.add("STRIDED_SLICE", x, *plain, shape=shape, end_mask=to_first), new.result)


def _with_equal_ranks(new: Replacement, *operands: int) -> None:
    shapes = [[1] * (len(new.result) - len(shape)) + shape for shape in map(new.shape, operands)]
    new.again(*map(new.reshaped, operands, shapes))


def _fully_connected(new: Replacement, x: int, weights: int, *bias: int) -> None:
    depth = new.shape(weights)[-1]
    if len(new.shape(x)) < 2 or new.shape(x)[-1] != depth:
        x = new.reshaped(x, [math.prod(new.shape(x)) // depth, depth])
    new.again(x, weights, *bias)


def _each(kinds: str, rewrite: Rewrite) -> dict[str, Rewrite]:
    return dict.fromkeys(kinds.split(), rewrite)


_FORMS: dict[str, Rewrite] = {
    "FULLY_CONNECTED": _fully_connected,
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
    "PACK": _pack,
    "STRIDED_SLICE": _strided_slice,
    "TRANSPOSE": _transpose,
    "UNPACK": _unpack,
    **_each("EXPAND_DIMS RESHAPE SQUEEZE", _reshape),
    **_each("MEAN REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM", _reduce),
    **_each(
        "BATCH_MATMUL EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL", _with_equal_ranks
    ),
    # Written anew, an operator has the table of options that the parser takes for granted.
    **_each(
        "ARG_MAX ARG_MIN CONCATENATION LEAKY_RELU MIRROR_PAD RESIZE_BILINEAR "
        "RESIZE_NEAREST_NEIGHBOR SOFTMAX",
        Replacement.again,
    ),
}


def _narrow_parameters(graph: TFLiteGraph) -> None:
    """The parser would read int64 as pairs of int32."""
    for operator in graph.operators:
        indices = (1,) if operator.kind.startswith("GATHER") else ()
        for at, index in enumerate(operator.inputs):
            wanted = at in PARAMETERS.get(operator.kind, indices) and index >= 0
            if (
                wanted
                and (values := graph.tensors[index].values) is not None
                and values.dtype == "i8"
            ):
                operator.inputs[at] = graph.add_constant(
                    values.clip(-(2**31), 2**31 - 1).astype("i4")
                )


def normalise(graph: TFLiteGraph) -> None:
    _narrow_parameters(graph)
    apply(graph, _FORMS)
    for index in (index for operator in graph.operators for index in operator.outputs):
        graph.tensors[index].shape = graph.tensors[index].shape or [1]  # It has no scalars.
