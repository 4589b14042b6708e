"""Resizing and sampling images."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx_ir import Node, Value

from hal.graph.building.builder import Builder
from hal.graph.nodes import attribute, operand
from hal.graph.rewrites.steps import (
    add_up,
    along,
    as_indices,
    counting,
    cut,
    reshape,
    restore,
    scaled,
    take,
)
from hal.graph.rewrites.table import (
    FLOAT,
    Maybe,
    array,
    dtype,
    is_float,
    known,
    rank,
    require,
    rewrites,
    shape,
    size,
)
from hal.tensors import Array


@dataclass(frozen=True)
class _Axis:
    """One axis of a Resize. Coordinates are in float32, as other runtimes round them so too."""

    before: int
    after: int
    scale: np.float32
    roi: tuple[float, float]

    def steps(self) -> Array:
        return np.arange(self.after, dtype=np.float32)

    def half_pixel(self) -> Array:
        return (self.steps() + 0.5) / self.scale - 0.5

    def cropped(self) -> Array:
        start, end = self.roi
        if self.after == 1:
            return self.steps() + (start + end) * (self.before - 1) / 2
        span = self.steps() * (end - start) * (self.before - 1) / (self.after - 1)
        return span + start * (self.before - 1)


_SOURCES: dict[str, Callable[[_Axis], Array]] = {
    "half_pixel": _Axis.half_pixel,
    "half_pixel_symmetric": lambda a: a.half_pixel() + (a.before - a.after / a.scale) / 2,
    "pytorch_half_pixel": lambda a: a.half_pixel() if a.after > 1 else a.steps(),
    "align_corners": lambda a: a.steps() * (a.before - 1) / max(a.after - 1, 1),
    "asymmetric": lambda a: a.steps() / a.scale,
    "tf_crop_and_resize": _Axis.cropped,
}
_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _resized_axes(node: Node, x: Value) -> dict[int, _Axis]:
    roi, scales, sizes = (operand(node, i) for i in (1, 2, 3))
    axes = [axis % rank(x) for axis in attribute(node, "axes", range(rank(x)))]
    if sizes is None:
        factors = array(scales)
    else:
        factors = array(sizes).astype(np.float32) / np.array(shape(x), np.float32)[axes]
        if (policy := attribute(node, "keep_aspect_ratio_policy")) != "stretch":
            factors[:] = factors.min() if policy == "not_larger" else factors.max()
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    box = array(roi).tolist() if crops else [0] * len(axes) + [1] * len(axes)
    return {
        axis: _Axis(
            size(x, axis), size(node.outputs[0], axis), factors[i], (box[i], box[i + len(axes)])
        )
        for i, axis in enumerate(axes)
        if crops or factors[i] != 1
    }


def _cubic(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = ((distance - 5) * distance + 8) * distance * a - 4 * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _taps(node: Node, axis: _Axis, sources: Array) -> tuple[Array, Array]:
    """The items that each result is made of, and their weights: [taps, results]."""
    cubic = attribute(node, "mode") == "cubic"
    narrowing = min(float(axis.scale), 1) if attribute(node, "antialias") else 1
    reach = math.ceil((2 if cubic else 1) / narrowing)
    places = np.floor(sources).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(places - sources) * narrowing
    weights = (
        _cubic(distance, attribute(node, "cubic_coeff_a")) if cubic else (1 - distance).clip(0)
    )
    if attribute(node, "exclude_outside"):
        weights = weights * ((places >= 0) & (places < axis.before))
    # A tap without weight reads the nearest item, so that it brings in no infinity from afar.
    places = np.where(weights == 0, np.rint(sources).astype(np.int64), places)
    totals = weights.sum(axis=0)
    return places.clip(0, axis.before - 1), weights / np.where(totals == 0, 1, totals)


@rewrites("Resize")
def resize(b: Builder, node: Node, x: Value, *_: Maybe) -> Value:
    transform = attribute(node, "coordinate_transformation_mode")
    inside = np.array(True)
    for index, axis in _resized_axes(node, x).items():
        sources = known(_SOURCES.get(transform))(axis)
        if attribute(node, "mode") == "nearest":
            nearest = known(_NEAREST.get(attribute(node, "nearest_mode")))(sources)
            x = take(b, x, nearest.clip(0, axis.before - 1), index)
        else:
            require(is_float(x) and attribute(node, "mode") in ("linear", "cubic"))
            terms = [
                b.Mul(take(b, x, places, index), along(weights, index, rank(x)).tolist())
                for places, weights in zip(*_taps(node, axis, sources), strict=True)
                if weights.any()
            ]
            x = add_up(b, terms) if terms else take(b, x, np.zeros(axis.after), index)
        if transform == "tf_crop_and_resize":
            inside = inside & along((sources >= 0) & (sources <= axis.before - 1), index, rank(x))
    return x if inside.all() else b.Where(inside, x, attribute(node, "extrapolation_value"))


def _pixels(b: Builder, node: Node, coordinates: Value, length: int) -> Value:
    """From a grid's range of -1 to 1 to places along an axis."""
    corners, padding = attribute(node, "align_corners"), attribute(node, "padding_mode")
    low, span = (0, length - 1) if corners else (-0.5, length)
    places = b.Mul(b.Add(coordinates, 1), span / 2)
    if padding == "reflection" and span:
        turns = b.Floor(b.Add(b.Div(places, 2 * span), 0.5))
        places = b.Abs(b.Sub(places, b.Mul(turns, 2 * span)))
    places = b.Add(places, low)
    return places if padding == "zeros" else b.Clip(places, 0, length - 1)


def _neighbours(b: Builder, node: Node, places: Value, length: int) -> list[tuple[Value, Value]]:
    """Each place to read, with its weight, which is zero outside the image."""
    if attribute(node, "mode") == "nearest":
        taps = [(b.Round(places), b.constant(1, np.float32))]
    else:
        below = b.Floor(places)
        part = b.Sub(places, below)
        taps = [(below, b.Sub(1, part)), (b.Add(below, 1), part)]
    result = []
    for place, weight in taps:
        clipped = b.Clip(place, 0, length - 1)
        inside = b.Relu(b.Sub(1, b.Abs(b.Sub(place, clipped))))
        result.append((clipped, b.Mul(weight, inside)))
    return result


@rewrites("GridSample")
def grid_sample(b: Builder, node: Node, x: Value, grid: Value) -> Value:
    require(attribute(node, "mode") in ("linear", "nearest") and dtype(x) == dtype(grid) == FLOAT)
    batch, channels, *sizes = shape(x)
    area = math.prod(sizes)
    points = reshape(b, grid, [batch, -1, len(sizes)])
    corners = [(b.constant(counting(batch * area)[::area, None, None]), b.constant(1, np.float32))]
    for axis, length in enumerate(sizes):
        column = len(sizes) - 1 - axis  # A grid lists x first.
        places = _pixels(b, node, cut(b, points, 2, column, column + 1), length)
        taps, stride = _neighbours(b, node, places, length), math.prod(sizes[axis + 1 :])
        corners = [
            (b.Add(row, scaled(b, place, stride)), b.Mul(share, weight))
            for row, share in corners
            for place, weight in taps
        ]
    pixels = b.Transpose(reshape(b, x, [batch, channels, area]), perm=[0, 2, 1])
    pixels = reshape(b, pixels, [batch * area, channels])
    terms = (
        b.Mul(b.Gather(pixels, as_indices(b, reshape(b, row, [batch, -1]))), share)
        for row, share in corners
    )
    return restore(b, node, b.Transpose(add_up(b, terms), perm=[0, 2, 1]))
