"""Splitting float operators into simpler ones, which are sound and can be watched in between."""

import numpy as np

from hal.plugin.tflite import TFLiteGraph
from hal_armnn.tflite_models.refusals import misread_resize
from hal_armnn.tflite_models.replacement import Replacement, Rewrite, apply

_MOST_MULTIPLICATIONS = 8


def _power(new: Replacement, x: int, y: int) -> None:
    """CpuAcc's is wrong for a negative base, and CpuRef's aborts unless the result is finite."""
    values = new.graph.tensors[y].values
    spreads = new.shape(x) != new.result
    exponents = [] if values is None or spreads else np.unique(values).tolist()
    if exponents in ([0.5], [-0.5]):
        new.add("SQRT" if exponents[0] > 0 else "RSQRT", x)
    elif len(exponents) == 1 and exponents[0] in range(2, _MOST_MULTIPLICATIONS + 1):
        result = x
        for _ in range(int(exponents[0]) - 1):
            result = new.add("MUL", result, x)
    else:
        new.add("EXP", new.add("MUL", new.add("LOG", x), y))


def _squared_difference(new: Replacement, a: int, b: int) -> None:
    """CpuRef's aborts unless the result is finite."""
    difference = new.add("SUB", a, b)
    new.add("MUL", difference, difference)


def _resize(new: Replacement, x: int, _: int) -> None:
    """For the ways of placing samples that the parser overlooks. LiteRT places them in float32."""
    if not misread_resize(new.graph, new.original):
        return
    options, wanted = new.options, new.result
    corners, half = options["align_corners"], np.float32(options["half_pixel_centers"] / 2)
    for axis in (1, 2):
        size, count = new.shape(x)[axis], wanted[axis]
        step = np.float32((size - 1) / (count - 1) if corners and count > 1 else size / count)
        places = (np.arange(count, dtype=np.float32) + half) * step
        if new.original.kind == "RESIZE_NEAREST_NEIGHBOR":
            nearest = np.floor(places + corners / 2).clip(0, size - 1)
            x = new.gather(x, nearest, axis)
            continue
        places = (places - half).clip(0, size - 1)
        below, above = (new.gather(x, rounded(places), axis) for rounded in (np.floor, np.ceil))
        share = (places % 1).reshape([count if other == axis else 1 for other in range(4)])
        x = new.add("ADD", new.add("MUL", below, 1 - share), new.add("MUL", above, share))


_REPLACEMENTS: dict[str, Rewrite] = {
    "POW": _power,
    "RESIZE_BILINEAR": _resize,
    "RESIZE_NEAREST_NEIGHBOR": _resize,
    "SQUARED_DIFFERENCE": _squared_difference,
}


def rewrite(graph: TFLiteGraph, fp16: bool) -> None:
    for operator in [operator for operator in graph.operators if operator.activation]:
        watched = fp16 and graph.tensors[operator.outputs[0]].dtype == "float32"
        if watched or operator.kind == "TRANSPOSE_CONV":  # The parser overlooks its activation.
            graph.unfuse(operator)
    apply(graph, _REPLACEMENTS, "float32")
