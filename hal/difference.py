"""How far one result is from another."""

import math
from typing import Any

import numpy as np

from hal.inputs import dtype_kind
from hal.tensors import Array

FP32_TOLERANCE = 1e-3
FP16_TOLERANCE = 2e-2
# Runtimes round int8 activations differently, and each tipped step carries on through the model.
QUANTISED_TOLERANCE = 1e-1
# An output that should be zero has no scale, and rounding still leaves something there.
_SMALLEST_SCALE = 1e-3
# Rounding may tip a near tie in an ArgMax or a comparison, but only now and then.
_TIPPED_SHARE = 1e-3


def relative_error(actual: Array, expected: Array) -> float:
    """The largest difference, as a share of the expected output's scale."""
    wide = np.complex128 if actual.dtype.kind == "c" else np.float64
    actual, expected = actual.astype(wide), expected.astype(wide)
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return math.inf
        actual, expected = actual[finite], expected[finite]
    if not np.isfinite(actual).all():
        return math.inf
    scale = np.abs(expected).max(initial=_SMALLEST_SCALE)
    return float(np.abs(actual - expected).max(initial=0) / scale)


def disagreement(actual: Any, expected: Any, tolerance: float) -> str | None:
    """How `actual` differs from `expected` by more than rounding, or None if it doesn't."""
    if isinstance(expected, dict) and isinstance(actual, dict) and set(actual) == set(expected):
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        found = (disagreement(*pair, tolerance) for pair in zip(actual, expected, strict=True))
        return next(filter(None, found), None)
    if actual is None and expected is None:
        return None
    if any(value is None or isinstance(value, dict | list) for value in (actual, expected)):
        return "has another structure"
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    kind = dtype_kind(expected.dtype)
    quantised = kind == "int" and expected.itemsize <= 2 and tolerance >= QUANTISED_TOLERANCE
    if kind not in ("float", "complex") and not quantised:
        unequal = np.count_nonzero(actual != expected)
        if unequal > _TIPPED_SHARE * expected.size:
            return f"differs in {unequal} of {expected.size} values"
        return None
    if expected.itemsize < 4:
        tolerance = max(tolerance, FP16_TOLERANCE)
    error = relative_error(actual, expected)
    if math.isinf(error):
        return "has NaNs or infinities in other places"
    if error > tolerance:
        return f"differs by {error:.2g} of its scale, and {tolerance:g} is allowed"
    return None
