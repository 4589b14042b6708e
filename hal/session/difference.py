"""How far one result is from another."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hal.tensors import Array, dtype_kind

FP32_TOLERANCE = 1e-3
FP16_TOLERANCE = 2e-2
# Runtimes round int8 activations differently, and each tipped step carries on through the model.
QUANTISED_TOLERANCE = 1e-1
# An output that should be zero has no scale, and rounding still leaves something there.
SMALLEST_SCALE = 1e-3
# Rounding may tip a near tie in an ArgMax or a comparison, but only now and then.
_TIPPED_SHARE = 1e-3
_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Difference:
    """How one value differs from the one expected. Its errors cover the places where both are
    finite, and are None where there are no numbers to subtract."""

    needs: float
    """The least tolerance that passes. It is infinite if none does."""
    absolute: float | None = None
    relative: float | None = None
    """The largest difference, as a share of the largest expected magnitude."""
    cosine: float | None = None
    nans: tuple[int, int] = (0, 0)
    """How many the expected value has, and how many the other."""
    infinities: tuple[int, int] = (0, 0)
    unequal: int = 0
    size: int = 0
    flaw: str = ""
    """What is wrong, where that is more than an amount."""
    half: bool = False
    """Its own type holds no more than fp16 does."""

    @property
    def adds_non_finite(self) -> bool:
        return self.nans[1] + self.infinities[1] > self.nans[0] + self.infinities[0]

    def beyond(self, tolerance: float) -> bool:
        return self.needs > (max(tolerance, FP16_TOLERANCE) if self.half else tolerance)

    def __str__(self) -> str:
        return self.flaw or f"differs by {self.relative or 0:.2g} of its scale"


def widened(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def in_parts(*arrays: Array) -> Iterator[list[Array]]:
    """A part at a time, since float64 copies of a whole tensor would take many times its memory."""
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, _AT_ONCE):
        yield [array[start : start + _AT_ONCE] for array in flat]


def _amounts(actual: Array, expected: Array) -> tuple[dict[str, Any], bool]:
    """The errors and counts, and whether NaNs and infinities are in the same places."""
    absolute, scale, same_places = 0.0, SMALLEST_SCALE, True
    products, counts = np.zeros(3), np.zeros((2, 2), int)
    for part in in_parts(actual, expected):
        a, e = map(widened, part)
        finite = np.isfinite(a) & np.isfinite(e)
        if not finite.all():
            counts += [[np.count_nonzero(is_(x)) for x in (e, a)] for is_ in (np.isnan, np.isinf)]
            same_places &= np.array_equal(a[~finite], e[~finite], equal_nan=True)
            a, e = a[finite], e[finite]
        absolute, scale = np.abs(a - e).max(initial=absolute), np.abs(e).max(initial=scale)
        products += [(x * y.conj()).real.sum() for x, y in ((a, e), (a, a), (e, e))]
    lengths = math.sqrt(products[1]) * math.sqrt(products[2])
    return {
        "absolute": float(absolute),
        "relative": float(absolute / scale),
        "cosine": float(np.clip(products[0] / lengths, -1, 1)) if 0 < lengths < math.inf else None,
        "nans": tuple(counts[0].tolist()),
        "infinities": tuple(counts[1].tolist()),
    }, same_places


def _of_arrays(actual: Array, expected: Array) -> Difference:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        flaw = f"is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
        return Difference(math.inf, flaw=flaw)
    kind, size = dtype_kind(expected.dtype), expected.size
    with np.errstate(all="ignore"):
        unequal = int(np.count_nonzero(actual != expected))
        numbers = kind in ("float", "complex", "int")
        amounts, same_places = _amounts(actual, expected) if numbers else ({}, True)
    if kind in ("float", "complex"):
        needs = amounts["relative"] if same_places else math.inf
        flaw = "" if same_places else "has NaNs or infinities in other places"
        half = expected.itemsize < 4
        return Difference(needs, **amounts, unequal=unequal, size=size, flaw=flaw, half=half)
    needs = math.inf
    if unequal <= _TIPPED_SHARE * size:
        needs = 0
    elif kind == "int" and expected.itemsize <= 2:  # Steps of a quantised tensor, perhaps.
        needs = max(amounts["relative"], QUANTISED_TOLERANCE)
    flaw = f"differs in {unequal} of {size} values" if unequal else ""
    return Difference(needs, **amounts, unequal=unequal, size=size, flaw=flaw)


def difference(actual: Any, expected: Any) -> Difference:
    """Of tensors, or of the items of sequences or maps that differ most."""
    if isinstance(expected, dict) and isinstance(actual, dict) and set(actual) == set(expected):
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        items = map(difference, actual, expected)
        return max(items, key=lambda item: item.needs, default=Difference(0))
    if actual is None and expected is None:
        return Difference(0)
    if any(value is None or isinstance(value, dict | list) for value in (actual, expected)):
        return Difference(math.inf, flaw="has another structure")
    return _of_arrays(np.asarray(actual), np.asarray(expected))


def disagreement(actual: Any, expected: Any, tolerance: float) -> str | None:
    """How `actual` differs from `expected` by more than rounding, or None if it doesn't."""
    found = difference(actual, expected)
    if not found.beyond(tolerance):
        return None
    allowed = max(tolerance, FP16_TOLERANCE) if found.half else tolerance
    return found.flaw or f"{found}, and {allowed:g} is allowed"
