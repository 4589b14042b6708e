"""The differences that ONNX permits. A plugin's `known_differences` can excuse no others."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from hal.model.onnx_format import all_nodes, describe
from hal.tensors import Array
from hal_conformance.comparison import Tolerance, difference, misshapen

Rule = Callable[[Array, Array, Mapping[str, Any]], bool]
"""From an output, the one expected and the inputs to whether ONNX allows that output too."""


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
    import ml_dtypes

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


def _rule(model: onnx.ModelProto, operator: str) -> Rule | None:
    if describe(model.SerializeToString(), operator).random:
        return _zero_or_one if operator == "Bernoulli" else _any_draw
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


def is_permitted(
    model: onnx.ModelProto,
    operator: str,
    feeds: Mapping[str, Any],
    outputs: Sequence[Any],
    expected: Sequence[Any],
    tolerance: Tolerance,
) -> bool:
    rule = _rule(model, operator)
    return rule is not None and all(
        not difference(actual, wanted, tolerance)
        or (not misshapen(actual, wanted) and rule(actual, wanted, feeds))
        for actual, wanted in zip(outputs, expected, strict=True)
    )
