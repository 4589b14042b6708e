"""Whether rounding explains a result that is beyond the tolerance.

A discontinuous node is judged by what enters it, and the reference then goes on from the backend's
own decision. The tolerance widens, value by value, by how far noise of the size of rounding moves
the reference on the same inputs. That covers cancellation, and the decisions inside subgraphs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hal.errors import InputError
from hal.session.difference import widened
from hal.session.verification.probes import COMPARISONS, SELECTIONS, STEPS, Decision, given, own
from hal.session.verification.tolerance import (
    FP32,
    Precision,
    Tensors,
    ValueTolerance,
    beyond,
    distance,
    is_continuous,
)
from hal.tensors import Array, Feeds

_SAMPLES = 16
_SAFETY = 4
_STEP = {"Cast": np.trunc, "Ceil": np.ceil, "Floor": np.floor, "Round": np.rint, "Sign": np.sign}

# Each judge gets the decision, the backend's results and the reference's own, and then each
# operand followed by how far rounding may have moved it.
Results = Sequence[Array]


def _step(decision: Decision, made: Results, right: Results, x: Array, leeway: Array) -> Any:
    (y,), x = made, widened(x)
    if y.dtype == bool:
        return (y == right[0]) | (abs(x) < leeway)
    low, high = (_STEP[decision.op_type](x + sign * leeway) for sign in (-1, 1))
    plausible = (distance(y, right[0]) == 0) | ((low <= y) & (y <= high))
    if y.dtype.kind in "iu":  # ONNX leaves open what a number beyond the type becomes.
        plausible |= (low < np.iinfo(y.dtype).min) | (high > np.iinfo(y.dtype).max)
    return plausible


def _comparison(decision: Decision, made: Results, right: Results, *operands: Array) -> Any:
    a, leeway_of_a, b, leeway_of_b = operands
    return (made[0] == right[0]) | (distance(a, b) <= leeway_of_a + leeway_of_b)


def _selection(decision: Decision, made: Results, right: Results, x: Array, leeway: Array) -> Any:
    """What it picked must score as well as what the reference did, in any order that is open."""
    axis = decision.attributes.get("axis", -1 if decision.op_type == "TopK" else 0)
    picks = [
        indices if indices.ndim == x.ndim else np.expand_dims(indices, axis)
        for indices in (made[-1], right[-1])
    ]
    repeats = np.diff(np.sort(picks[0], axis), axis=axis) == 0
    if repeats.any() or not ((picks[0] >= 0) & (picks[0] < x.shape[axis])).all():
        return False

    def at(values: Array, indices: Array) -> Array:
        return np.take_along_axis(values, indices, axis)

    if len(made) > 1 and (distance(made[0], at(x, picks[0])) > at(leeway, picks[0])).any():
        return False
    if not decision.attributes.get("sorted", 1):
        picks = [at(indices, np.argsort(at(x, indices), axis)) for indices in picks]
    mine, theirs = picks
    return distance(at(x, mine), at(x, theirs)) <= at(leeway, mine) + at(leeway, theirs)


_JUDGES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(STEPS, _step),
    **dict.fromkeys(COMPARISONS, _comparison),
    **dict.fromkeys(SELECTIONS, _selection),
}


class _Evidence:
    """What the reference gave without noise, and how far noise has moved each value so far."""

    def __init__(self, exact: Tensors, precision: Precision) -> None:
        self._exact = exact
        self._precision = precision
        self._slack = {name: np.zeros(array.shape, np.float32) for name, array in exact.items()}
        self._outputs = {name: x for name, x in exact.items() if not name.startswith("hal:")}
        self._reshaped: set[str] = set()
        self._surprises = dict.fromkeys(self._outputs, 0)

    def _beyond(self, name: str, array: Array) -> int:
        return beyond(array, self._exact[name], self._precision, self._slack[name])[0]

    @np.errstate(over="ignore")
    def add(self, noisy: Tensors, late: bool) -> None:
        """Among many ties, each sample picks some that no earlier one did, and so may the backend.

        The `late` samples show how many such surprises to expect.
        """
        for name, exact in self._exact.items():
            if name not in noisy or noisy[name].shape != exact.shape:
                self._reshaped.add(name)
                continue
            if late and name in self._outputs:
                self._surprises[name] = max(self._surprises[name], self._beyond(name, noisy[name]))
            moved = distance(noisy[name], exact)
            slack = _SAFETY * moved if is_continuous(exact.dtype) else np.where(moved, np.inf, 0)
            np.maximum(self._slack[name], slack, out=self._slack[name])

    @np.errstate(all="ignore")
    def allows_decision(self, decision: Decision, actual: Tensors) -> bool:
        made = [actual[name] for name in decision.outputs]
        right = [self._exact[own(name)] for name in decision.outputs]
        if decision.op_type not in _JUDGES:  # Boxes, of which one tie can change all that follow.
            name = own(decision.outputs[0])
            unstable = name in self._reshaped or bool(self._slack[name].any())
            return unstable or sorted(made[0].tolist()) == sorted(right[0].tolist())
        if [array.shape for array in made] != [array.shape for array in right]:
            return False
        exact, operands = decision.exact and self._precision is FP32, []
        # On exact values ONNX settles a tie too, unless it leaves the order open.
        if exact and decision.op_type not in STEPS and decision.attributes.get("sorted", 1):
            return not any(distance(a, b).any() for a, b in zip(made, right, strict=True))
        for name in decision.operands:
            x = self._exact[name]
            leeway = ValueTolerance(x, self._precision).at(x) + self._slack[name]
            operands += [x, np.zeros(x.shape) if exact else np.asarray(leeway)]
        return bool(np.all(_JUDGES[decision.op_type](decision, made, right, *operands)))

    def _allows_output(self, name: str, actual: Array) -> bool:
        expected = self._exact[name]
        if actual.dtype != expected.dtype:
            return False
        if actual.shape != expected.shape:  # Where noise changes a shape, so may rounding.
            return name in self._reshaped
        if not (surprises := self._beyond(name, actual)):
            return True
        # Nor may a surprise go further than noise has moved any of the values.
        furthest = np.broadcast_to(self._slack[name].max(), expected.shape)
        too_far, _ = beyond(actual, expected, self._precision, furthest)
        return surprises <= 2 * self._surprises[name] and not too_far

    def allows_outputs(self, actual: Tensors) -> bool:
        return actual.keys() == self._outputs.keys() and all(
            self._allows_output(name, array) for name, array in actual.items()
        )


def rounding_explains(
    run: Callable[[Feeds, float], Tensors],
    feeds: Feeds,
    outputs: Tensors,
    decisions: Sequence[Decision],
    decided: Tensors,
    precision: Precision,
) -> bool:
    """`run` computes the probe that forces these decisions, with so much noise.

    `decided` has the backend's result for each of them.
    """
    feeds = {given(name): value for name, value in (*feeds.items(), *decided.items())}
    try:
        evidence = _Evidence(run(feeds, 0), precision)
    except InputError:
        if not decisions:
            raise
        return False  # The model can't go on from what the backend decided.
    for sample in range(_SAMPLES + 1):
        try:
            if sample:
                evidence.add(run(feeds, precision.noise), late=sample > _SAMPLES // 2)
        except InputError:  # Noise took a value out of its operator's domain.
            continue
        if evidence.allows_outputs(outputs) and all(
            evidence.allows_decision(decision, decided) for decision in decisions
        ):
            return True
    return False
