"""Whether a result is the one expected, or differs from it in a way that ONNX permits."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from hal.model.onnx_format import all_nodes, describe
from hal.tensors import Array, dtype_kind

# What honest rounding can add up to, as a share of a typical value: by the float's size in bytes,
# the number of its epsilons. Smaller floats are only ever stored, so they have to be exact.
_EPSILONS = {2: 4, 4: 128, 8: 1024}
Rule = Callable[[Array, Array, Mapping[str, Any]], bool]
"""From an output, the one expected and the inputs to whether ONNX allows that output too."""


@dataclass(frozen=True)
class Tolerance:
    rtol: float = 1e-3
    atol: float = 1e-7
    rounding: float = 0.0
    """A share of the value or of the output's typical size, whichever is larger."""


def rounding_of(values: Iterable[Any]) -> float:
    """The rounding to expect from a computation on these tensors: that of the least precise."""
    shares = [0.0]
    for value in values:
        if isinstance(value, list):
            shares.append(rounding_of(value))
        elif value is not None and dtype_kind(value.dtype) == "float":
            epsilon = float(ml_dtypes.finfo(value.dtype).eps)
            shares.append(epsilon * _EPSILONS.get(value.dtype.itemsize, 0))
    return max(shares)


def _close(actual: Array, expected: Array, tolerance: Tolerance) -> Array:
    # The largest floats stand in for infinity in masks, and say nothing of an output's size.
    huge = float(ml_dtypes.finfo(expected.dtype).max) / 2
    rounding = tolerance.rounding if expected.itemsize > 1 else 0
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    actual, expected = actual.astype(wide), expected.astype(wide)
    with np.errstate(all="ignore"):
        size = np.abs(expected)
        ordinary = size[size < huge]
        typical = ordinary.mean() if ordinary.size else 0.0
        allowed = tolerance.atol + tolerance.rtol * size + rounding * np.maximum(size, typical)
        near = np.isfinite(expected) & (np.abs(actual - expected) <= allowed)
    return np.asarray(near | (actual == expected) | (np.isnan(actual) & np.isnan(expected)))


def _described(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return f"a list of {len(value)}" if isinstance(value, list) else f"a {type(value).__name__}"


def misshapen(actual: Any, expected: Any) -> str | None:
    """How the type, dtype or shape differs, if one does."""
    came, wanted = _described(actual), _described(expected)
    return None if came == wanted else f"is {came}, expected {wanted}"


def difference(actual: Any, expected: Any, tolerance: Tolerance) -> str | None:
    if (how := misshapen(actual, expected)) or expected is None:
        return how
    if isinstance(expected, list):
        found = (difference(*pair, tolerance) for pair in zip(actual, expected, strict=True))
        return next(filter(None, found), None)
    inexact = dtype_kind(expected.dtype) in ("float", "complex")
    right = _close(actual, expected, tolerance) if inexact else np.asarray(actual == expected)
    if right.all():
        return None
    first = tuple(map(int, np.argwhere(~right)[0]))
    return (
        f"differs in {np.count_nonzero(~right)} of {right.size} values: "
        f"at {list(first)} it is {actual[first]!s}, expected {expected[first]!s}"
    )


def outputs_difference(
    outputs: Mapping[str, Any], expected: Sequence[Any], tolerance: Tolerance
) -> str | None:
    if len(outputs) != len(expected):
        return f"there are {len(outputs)} outputs, expected {len(expected)}"
    for (name, actual), wanted in zip(outputs.items(), expected, strict=True):
        if how := difference(actual, wanted, tolerance):
            return f"output {name!r} {how}"
    return None


def _one_step_apart(actual: Array, expected: Array, feeds: Mapping[str, Any]) -> bool:
    """Rounding in the float that gets quantised can tip a tie, but ties are the exception."""
    if expected.dtype.kind not in "iu":
        return False
    steps = np.abs(actual.astype(np.int64) - expected.astype(np.int64))
    return bool(steps.max() <= 1 and np.count_nonzero(steps) <= (steps.size + 1) // 2)


def _same_items(actual: Array, expected: Array, feeds: Mapping[str, Any]) -> bool:
    return bool(np.array_equal(np.sort(actual, None), np.sort(expected, None)))


def _out_of_range(actual: Array, expected: Array, feeds: Mapping[str, Any]) -> bool:
    """The cast of a float to an integer type that can't hold it is undefined."""
    source = next(iter(feeds.values()))
    if "int" not in expected.dtype.name or "float" not in source.dtype.name:
        return False
    limits, numbers = ml_dtypes.iinfo(expected.dtype), source.astype(np.float64)
    defined = (numbers >= limits.min) & (numbers <= limits.max)
    return bool((actual == expected)[defined].all())


def _zero_or_one(actual: Array, expected: Array, feeds: Mapping[str, Any]) -> bool:
    return bool(np.isin(actual, (0, 1)).all())


def _any_draw(actual: Array, expected: Array, feeds: Mapping[str, Any]) -> bool:
    return bool(np.isfinite(actual.astype(np.float64)).all())


def _dropped_or_scaled(actual: Array, expected: Array, feeds: Mapping[str, Any]) -> bool:
    """Any items may be dropped, but the rest are scaled as those that `expected` keeps."""
    if expected.dtype == bool:  # The mask.
        return True
    x, kept = next(iter(feeds.values())), expected != 0
    scale = np.median(expected[kept] / x[kept]) if kept.any() else 0
    return bool(((actual == 0) | np.isclose(actual, x * scale, rtol=1e-3)).all())


def _rule(model: onnx.ModelProto, operator: str) -> Rule | None:
    if describe(model.SerializeToString(), operator).random:
        return {"Bernoulli": _zero_or_one, "Dropout": _dropped_or_scaled}.get(operator, _any_draw)
    attributes = [attribute for node in all_nodes(model) for attribute in node.attribute]
    if operator == "TopK" and any(a.name == "sorted" and not a.i for a in attributes):
        return _same_items
    return _BY_OPERATOR.get(operator)


_BY_OPERATOR: dict[str, Rule] = {
    "Cast": _out_of_range,
    "CastLike": _out_of_range,
    "DynamicQuantizeLinear": _one_step_apart,
    "QLinearConv": _one_step_apart,
    "QLinearMatMul": _one_step_apart,
    "QuantizeLinear": _one_step_apart,
}


def leaves_room(
    model: onnx.ModelProto, operator: str, feeds: Mapping[str, Any], expected: Sequence[Any]
) -> bool:
    """Whether ONNX permits another result at all. A rule rejects the types that it isn't for."""
    rule = _rule(model, operator)
    return rule is not None and any(rule(wanted, wanted, feeds) for wanted in expected)


def is_permitted(
    model: onnx.ModelProto,
    operator: str,
    feeds: Mapping[str, Any],
    outputs: Sequence[Any],
    expected: Sequence[Any],
    tolerance: Tolerance,
) -> bool:
    """A plugin's `known_differences` can excuse no other difference."""
    rule = _rule(model, operator)
    return rule is not None and all(
        not difference(actual, wanted, tolerance)
        or (not misshapen(actual, wanted) and rule(actual, wanted, feeds))
        for actual, wanted in zip(outputs, expected, strict=True)
    )
