"""How far each value of a result may be from the reference's."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hal.config import registry
from hal.config.fields import PRECISION_FIELDS
from hal.config.report import Status
from hal.plugin.request import Request
from hal.session.difference import (
    FP16_TOLERANCE,
    FP32_TOLERANCE,
    QUANTISED_TOLERANCE,
    SMALLEST_SCALE,
    in_parts,
    widened,
)
from hal.tensors import Array, dtype_kind

Tensors = Mapping[str, Array]

_LOWEST_OCTAVE, _OCTAVES = math.frexp(SMALLEST_SCALE)[1], 1040


class Precision(NamedTuple):
    tolerance: float
    """As a share of a value's scale."""
    noise: float
    """A generous bound on one node's relative error."""
    outlier_octaves: int
    """Values that are so many times doubled beyond the others don't set those others' scale."""


FP32 = Precision(FP32_TOLERANCE, 2.0**-18, 4)
FP16 = Precision(FP16_TOLERANCE, 2.0**-9, 4)
QUANTISED = Precision(QUANTISED_TOLERANCE, 2.0**-8, 8)  # One step is 2**-8 of the largest value.


def lossy_options(request: Request) -> dict[str, float]:
    """The tolerance of each `Lossy` option that is in effect, by its name in the report."""
    context = request.context
    return {
        key: mark.tolerance
        for backend in sorted(context.options.keys() & {request.backend, context.fallback})
        for name, mark in registry.plugin(backend).backend.options_in(context).lossy().items()
        if (outcome := request.outcomes.get(key := f"{backend}.{name}"))
        and outcome.status is not Status.UNSUPPORTED
    }


def _is_half(request: Request) -> bool:
    return request.device.startswith("npu") or any(map(request.report.in_effect, PRECISION_FIELDS))


def lowers_precision(request: Request) -> bool:
    """Whether by request, or by the nature of the device."""
    return _is_half(request) or bool(lossy_options(request))


def precision_of(request: Request) -> Precision:
    quantised = request.model.description.quantises
    usual = QUANTISED if quantised else FP16 if _is_half(request) else FP32
    declared = max(lossy_options(request).values(), default=0)
    if declared <= usual.tolerance:
        return usual
    return (FP16 if declared <= FP16.tolerance else QUANTISED)._replace(tolerance=declared)


def tensors_of(values: Mapping[str, Any]) -> dict[str, Array]:
    """Sequences and maps come apart, under names such as `y[0]`."""
    tensors: dict[str, Array] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            keys = sorted(value)
            value = [np.array(keys, object), np.array([value[key] for key in keys])]
        if isinstance(value, list):
            tensors |= tensors_of({f"{name}[{index}]": item for index, item in enumerate(value)})
        elif value is not None:
            tensors[name] = np.asarray(value)
    return tensors


def is_continuous(dtype: np.dtype[Any]) -> bool:
    return dtype_kind(dtype) in ("float", "complex")


@np.errstate(all="ignore")
def distance(a: Array, b: Array) -> Array:
    """NaN equals NaN, and is infinitely far from any number, as unequal text or flags are."""
    if dtype_kind(b.dtype) == "int":  # At least 1, which float64 would lose between large ones.
        return np.where(a == b, 0, np.maximum(abs(widened(a) - widened(b)), 1))
    if not is_continuous(b.dtype):
        return np.where(a == b, 0, np.inf)
    a, b = widened(a), widened(b)
    apart = np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, apart)


def _magnitudes(values: Array) -> Array:
    sizes = abs(widened(values))
    return np.where(np.isfinite(sizes), np.maximum(sizes, SMALLEST_SCALE), SMALLEST_SCALE)


def _octaves(magnitudes: Array) -> Array:
    return np.asarray(np.frexp(magnitudes)[1] - _LOWEST_OCTAVE)


def _share(expected: Array, precision: Precision) -> float:
    if is_continuous(expected.dtype):
        return max(precision.tolerance, FP16_TOLERANCE if expected.itemsize < 4 else 0)
    in_steps = dtype_kind(expected.dtype) == "int" and expected.itemsize <= 2
    return precision.tolerance if in_steps and precision.noise == QUANTISED.noise else 0


class ValueTolerance:
    """For the values of one tensor. Their scale is its largest value, outliers aside.

    So a mask of -1e4, on one logit or on nearly all, leaves the others' tolerance as it was.
    """

    def __init__(self, expected: Array, precision: Precision) -> None:
        self.share = _share(expected, precision)
        if not self.share:
            return
        counts, largest = np.zeros(_OCTAVES), np.zeros(_OCTAVES)
        for (part,) in in_parts(expected):
            octaves = _octaves(sizes := _magnitudes(part))
            counts += np.bincount(octaves, sizes > SMALLEST_SCALE, _OCTAVES)
            np.maximum.at(largest, octaves, sizes)
        used, reach = np.flatnonzero(largest), precision.outlier_octaves
        self._scales = np.zeros(_OCTAVES)
        for cluster in np.split(used, np.flatnonzero(np.diff(used) > reach) + 1):
            if cluster.size:
                below = np.cumsum(counts[cluster])
                quartile = cluster[np.searchsorted(below, below[-1] / 4)]
                self._scales[cluster] = largest[cluster[cluster <= quartile + reach][-1]]

    def at(self, expected: Array) -> Array:
        """The difference allowed from each of these, which are among the tensor's values."""
        if not self.share:
            return np.zeros(expected.shape)
        sizes = _magnitudes(expected)
        return np.asarray(self.share * np.maximum(sizes, self._scales[_octaves(sizes)]))


def beyond(
    actual: Array, expected: Array, precision: Precision, slack: Array | None = None
) -> tuple[int, float]:
    """How many values are beyond their tolerance plus `slack`, and by how much of its scale."""
    if np.array_equal(actual, expected):
        return 0, 0.0
    tolerance, count, worst = ValueTolerance(expected, precision), 0, 0.0
    for a, e, *more in in_parts(actual, expected, *([] if slack is None else [slack])):
        apart, allowed = distance(a, e), tolerance.at(e)
        outside = apart > allowed + sum(more)
        count += int(np.count_nonzero(outside))
        if tolerance.share:
            worst = (apart[outside] / allowed[outside]).max(initial=worst)
    return count, worst * tolerance.share


def _excess(actual: Array, expected: Array, precision: Precision) -> str:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    count, worst = beyond(actual, expected, precision)
    if not count:
        return ""
    if not is_continuous(expected.dtype):
        return f"differs in {count} of {expected.size} values"
    if math.isinf(worst):
        return "has NaNs or infinities in other places"
    return f"differs by {worst:.2g} of its scale, and {_share(expected, precision):g} is allowed"


def excess(actual: Tensors, expected: Tensors, precision: Precision) -> str:
    """How the first output that is beyond its tolerance differs, or nothing."""
    if odd := actual.keys() ^ expected.keys():
        return f"output {min(odd)!r} is on one side only"
    for name, wanted in expected.items():
        if how := _excess(actual[name], wanted, precision):
            return f"output {name!r} {how}"
    return ""
