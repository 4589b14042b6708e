"""Resize, one axis at a time, as a weighted sum of gathered elements.

Arm NN's own layer has only a few of ONNX's ways to place and weigh the samples.
"""

import math
from collections.abc import Callable

import numpy as np

from hal.plugin import Array
from hal_armnn.lowering import movement
from hal_armnn.lowering.node import Lowering, Node
from hal_armnn.lowering.tensor import Refused, Tensor, tensor

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _scales(node: Node, sizes: list[int]) -> list[float]:
    if not (wanted := node.constant(3, "sizes")):
        return list(node.constant(2, "scales"))
    scales = [new / old for new, old in zip(wanted, sizes, strict=True)]
    policy = node.attribute("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return scales
    return [{"not_larger": min, "not_smaller": max}[policy](scales)] * len(scales)


def _places(mode: str, size: int, count: int, scale: float, region: list[float]) -> Array:
    """Where in the input each element of the output lies."""
    steps = np.arange(count, dtype=float)
    centres = (steps + 0.5) / scale - 0.5
    if mode == "tf_crop_and_resize":
        start, end = region
        along = steps / (count - 1) if count > 1 else steps + 0.5
        return np.asarray((start + along * (end - start)) * (size - 1))
    if mode == "align_corners" and not math.isclose(size * scale, count, rel_tol=1e-6):
        raise Refused("runtimes disagree on align_corners when the scale gives no whole size")
    places = {
        "half_pixel": centres,
        "half_pixel_symmetric": centres + size / 2 * (1 - count / (size * scale)),
        "pytorch_half_pixel": centres * (count > 1),
        "align_corners": steps * (size - 1) / max(count - 1, 1),
        "asymmetric": steps / scale,
    }
    if mode not in places:
        raise Refused(f"the coordinate mode {mode!r} is no longer part of ONNX")
    return np.asarray(places[mode])


def _cubic(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _taps(node: Node, places: Array, size: int, scale: float) -> tuple[Array, Array]:
    """The [taps, count] elements that make up each of the output's, and their weights."""
    cubic = node.attribute("mode") == "cubic"
    stretch = min(scale, 1) if node.attribute("antialias", 0) else 1
    reach = math.ceil((2 if cubic else 1) / stretch)
    taps = np.floor(places) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(taps - places) * stretch
    weights = _cubic(distance, node.attribute("cubic_coeff_a")) if cubic else (1 - distance).clip(0)
    if node.attribute("exclude_outside", 0):
        weights = weights * ((taps >= 0) & (taps < size))
    sums = weights.sum(axis=0)
    return taps, weights / np.where(sums, sums, 1)


def _resample(node: Node, x: Tensor, axis: int, places: Array, scale: float) -> Tensor:
    size = x.shape[axis]

    def picked(taps: Array) -> Tensor:
        return movement.gather(x, axis, taps.clip(0, size - 1).astype(int))

    if node.attribute("mode") == "nearest":
        # A place that is a tie but for float error must be rounded as one.
        tied = places.astype(np.float32).astype(float).round(6)
        return picked(_ROUNDINGS[node.attribute("nearest_mode")](tied))
    if node.integer:
        raise Refused("ONNX doesn't say how interpolated integers are rounded")
    along = movement.resized((1,) * x.rank, axis, places.size)
    pairs = zip(*_taps(node, places, size, scale), strict=True)
    terms: list[Tensor] = [
        picked(taps) * weights.reshape(along) for taps, weights in pairs if weights.any()
    ]
    return sum(terms[1:], terms[0])


def _resize(node: Node) -> Tensor:
    x, mode = node.input(), node.attribute("coordinate_transformation_mode")
    axes = node.attribute("axes") or range(x.rank)
    cropping = mode == "tf_crop_and_resize"
    region = node.constant(1, "roi") if cropping else []
    inside = np.ones((1,) * x.rank, bool)
    for index, scale in enumerate(_scales(node, [x.shape[axis] for axis in axes])):
        axis = axes[index]
        size, count = x.shape[axis], node.shape[axis]
        places = _places(mode, size, count, scale, region[index :: len(axes)])
        if not np.array_equal(places, np.arange(size)):
            x = _resample(node, x, axis, places, scale)
        if cropping:
            within = (places >= 0) & (places <= size - 1)
            inside = inside & within.reshape(movement.resized((1,) * x.rank, axis, count))
    if inside.all():
        return x
    return movement.select(tensor(inside), x, node.attribute("extrapolation_value", 0))


LOWERINGS: dict[str, Lowering] = {"Resize": _resize}
