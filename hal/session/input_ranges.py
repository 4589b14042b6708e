"""Noticing inputs unlike those that an int8 model was tuned on, which it gets wrong."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from hal.model import Description, Model
from hal.tensors import Array, Feeds

_MARGIN = 0.25  # Of the range's width, on each side.
_FAINTEST = 1 / 16  # Half of int8's bits would be unused.
_LEAST_ROW = 64


class InputRange(NamedTuple):
    low: float
    high: float
    least_peak: float
    """The largest magnitude in the faintest row that isn't all zeros. 0 if there is none."""


def is_calibrated(model: Description) -> bool:
    """Whether it quantises to set ranges, as static int8 does."""
    names = (name.rpartition(".")[2] for name in model.operators)
    return any(name.startswith(("Quantize", "QLinear")) for name in names)


def _range_of(array: Array) -> InputRange:
    """By row, so that one request can't hide among the others of a batch."""
    by_row = array.ndim > 1 and array.size >= _LEAST_ROW * len(array)
    rows = array.reshape(len(array) if by_row else 1, -1)
    lows, highs = rows.min(axis=1).tolist(), rows.max(axis=1).tolist()
    if not math.isfinite(sum(lows) + sum(highs)):
        return InputRange(math.nan, math.nan, math.nan)
    peaks = [max(-low, high) for low, high in zip(lows, highs, strict=True)]
    return InputRange(min(lows), max(highs), min(filter(None, peaks), default=0))


def measure_ranges(samples: Iterable[Feeds]) -> dict[str, InputRange]:
    """Of each float input, over all the samples."""
    seen: dict[str, list[InputRange]] = {}
    for feeds in samples:
        for name, array in feeds.items():
            if array.dtype.kind == "f" and array.size and np.isfinite(array).all():
                seen.setdefault(name, []).append(_range_of(array))
    return {
        name: InputRange(
            min(each.low for each in ranges),
            max(each.high for each in ranges),
            min((each.least_peak for each in ranges if each.least_peak), default=0),
        )
        for name, ranges in seen.items()
    }


def representable_ranges(model: Model) -> dict[str, InputRange]:
    """What each input's own QuantizeLinear can hold, for an entry that has no measured ranges."""
    from onnx.numpy_helper import to_array

    graph, ranges = model.proto().graph, {}
    stored = {tensor.name: tensor for tensor in graph.initializer if not tensor.external_data}
    origins = {spec.name: spec.name for spec in model.description.inputs}
    for node in graph.node:
        if not (node.input and (name := origins.get(node.input[0]))):
            continue
        if node.op_type in ("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"):
            origins[node.output[0]] = name
        elif node.op_type == "QuantizeLinear" and len(stored.keys() & node.input[1:]) == 2:
            scale, zero = (to_array(stored[operand]) for operand in node.input[1:])
            if zero.dtype.kind in "iu":
                steps, offset = np.iinfo(zero.dtype), zero.astype(float)
                low, high = ((end - offset) * scale for end in (steps.min, steps.max))
                ranges[name] = InputRange(float(low.min()), float(high.max()), 0)
    return ranges


def out_of_range(feeds: Feeds, ranges: Mapping[str, InputRange]) -> str:
    """Which input is far outside its range, or "". NaN is left for the model's own guard."""
    for name, (low, high, least_peak) in ranges.items():
        array = feeds.get(name)
        if not (isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size):
            continue
        found, margin = _range_of(array), _MARGIN * (high - low)
        if found.low < low - margin or found.high > high + margin:
            spans = f"spans {found.low:.3g} to {found.high:.3g}"
        elif 0 < found.least_peak < _FAINTEST * least_peak:
            spans = f"has a row within ±{found.least_peak:.3g}"
        else:
            continue
        return f"input {name!r} {spans}, and int8 was calibrated on {low:.3g} to {high:.3g}"
    return ""
