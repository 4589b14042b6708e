"""The accuracy that tuning may trade for speed, and how sure the samples make us of it."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from pydantic import Field

from hal.config.options import Number, Options
from hal.errors import ContextError
from hal.session.difference import FP16_TOLERANCE, disagreement
from hal.tensors import Array

Outputs = Mapping[str, Array]
Metric = Callable[[int, Outputs], float]
"""A sample's score, higher being better, from its position among the samples and its outputs."""

ROUNDING = 1e-4
"""Results within this share of an output's scale count as equal to fp32."""
SURE = 0.8
"""A candidate passes when it is this likely to meet the budget on new data, not just on these."""
_HOPELESS = 0.02
_FEWEST = 8


class Budget(Options):
    min_agreement: Annotated[Number, Field(gt=0, lt=1)] | None = None
    """The least share of samples whose top class is the same as in fp32."""

    min_cosine: Annotated[Number, Field(gt=0, lt=1)] | None = None
    """The least mean cosine between a sample's outputs and its fp32 ones."""

    max_error: Annotated[Number, Field(gt=0)] | None = None
    """The largest absolute difference from fp32, in any value."""

    max_drop: Annotated[Number, Field(ge=0)] | None = None
    """The most that the mean of the metric function may fall."""

    @property
    def limits(self) -> dict[str, float]:
        return {name: limit for name, limit in self if limit is not None}

    @property
    def fewest_samples(self) -> int:
        """With fewer, not even a perfect score would make us sure."""
        if self.min_agreement is None:
            return _FEWEST if self.limits else 1
        return max(_FEWEST, math.ceil(math.log(1 - SURE) / math.log(self.min_agreement)) - 1)


def _is_float(array: Array) -> bool:
    return array.dtype.kind == "f"


def _has_classes(array: Array) -> bool:
    """Scores along the last axis, or labels."""
    return bool(array.size) and (not _is_float(array) or array.shape[-1:] > (1,))


def _agreement(actual: Array, expected: Array) -> float:
    if _is_float(expected):
        actual, expected = actual.argmax(axis=-1), expected.argmax(axis=-1)
    return float(np.mean(actual == expected))


def _cosine(actual: Array, expected: Array) -> float:
    finite = np.isfinite(expected)
    a, b = actual[finite].astype(np.float64), expected[finite].astype(np.float64)
    norms = math.sqrt(np.square(a).sum() * np.square(b).sum())
    return float((a * b).sum() / norms) if norms else float(np.array_equal(a, b))


def _error(actual: Array, expected: Array) -> float:
    finite = np.isfinite(expected)
    return float(np.abs(actual[finite].astype(np.float64) - expected[finite]).max(initial=0))


def _chance_of_share(shares: Sequence[float], least: float) -> float:
    """That the true share is at least `least`, from a flat prior."""
    if any(0 < share < 1 for share in shares):
        # Each sample has many rows. A perfect score on as many samples is still the most it proves.
        return min(_chance_of_mean(shares, least), _chance_of_share([1.0] * len(shares), least))
    trials = len(shares) + 1
    return 1 - sum(
        math.exp(
            math.log(math.comb(trials, hits))
            + hits * math.log(least)
            + (trials - hits) * math.log1p(-least)
        )
        for hits in range(int(sum(shares)) + 1, trials + 1)
    )


def _chance_of_mean(values: Sequence[float], least: float) -> float:
    mean, spread = statistics.fmean(values), float(np.std(values, ddof=1 if values[1:] else 0))
    if not spread:
        return float(mean >= least)
    return statistics.NormalDist().cdf((mean - least) / spread * math.sqrt(len(values)))


def _chance_of_bound(errors: Sequence[float], most: float) -> float:
    """That a new sample stays within the bound: it is as likely as any other to be the worst."""
    return len(errors) / (len(errors) + 1) if max(errors) <= most else 0.0


@dataclass(frozen=True)
class _Criterion:
    label: str
    judges: Callable[[Array], bool]
    measure: Callable[[Array, Array], float]
    worst: Callable[[Sequence[float]], float]
    summary: Callable[[Sequence[float]], float]
    chance: Callable[[Sequence[float], float], float]


_CRITERIA = {
    "min_agreement": _Criterion(
        "agreement", _has_classes, _agreement, min, statistics.fmean, _chance_of_share
    ),
    "min_cosine": _Criterion(
        "cosine",
        lambda a: _is_float(a) and a.size > 1,
        _cosine,
        min,
        statistics.fmean,
        _chance_of_mean,
    ),
    "max_error": _Criterion(
        "largest error", lambda a: a.dtype.kind in "fiu", _error, max, max, _chance_of_bound
    ),
    "max_drop": _Criterion(
        "metric drop",
        lambda a: True,
        lambda actual, expected: 0,  # The caller's metric measures it, over all outputs at once.
        max,
        statistics.fmean,
        lambda drops, most: _chance_of_mean([-drop for drop in drops], -most),
    ),
}


def check_applies(budget: Budget, outputs: Outputs) -> None:
    """A criterion that judged no output could never fail."""
    for name in budget.limits:
        if not any(map(_CRITERIA[name].judges, outputs.values())):
            shapes = {key: list(array.shape) for key, array in outputs.items()}
            raise ContextError(f"{name} can judge none of the outputs, {shapes}: use max_error")


def _new_non_finite(actual: Array, expected: Array) -> bool:
    if not _is_float(expected):
        return False
    odd = ~np.isfinite(actual) | ~np.isfinite(expected)
    return not np.array_equal(actual[odd], expected[odd], equal_nan=True)


@dataclass
class Judge:
    """Follows one candidate through the samples, and knows when the rest can't save it."""

    budget: Budget
    metric: Metric | None
    count: int = 0
    fault: str = ""
    """What disqualifies the candidate, whatever the budget."""
    exact: bool = True
    """Every result so far equals fp32 within rounding."""
    _values: dict[str, list[float]] = field(default_factory=dict)

    def add(self, position: int, actual: Outputs, expected: Outputs) -> None:
        self.count += 1
        self.fault = self.fault or self._fault(actual, expected)
        if self.fault:
            return
        for name in self.budget.limits:
            criterion = _CRITERIA[name]
            if name == "max_drop" and self.metric:
                values = [float(self.metric(position, expected)) - self.metric(position, actual)]
            else:
                judged = [key for key, array in expected.items() if criterion.judges(array)]
                values = [criterion.measure(actual[key], expected[key]) for key in judged]
            if values:
                self._values.setdefault(name, []).append(float(criterion.worst(values)))

    def _fault(self, actual: Outputs, expected: Outputs) -> str:
        if {k: v.shape for k, v in actual.items()} != {k: v.shape for k, v in expected.items()}:
            return "its outputs have other shapes"
        for name, array in expected.items():
            if _new_non_finite(actual[name], array):
                return f"output {name!r} has NaNs or infinities where fp32 has none"
            if not (difference := disagreement(actual[name], array, ROUNDING)):
                continue
            self.exact = False
            if not self.budget.limits:
                return f"output {name!r} {difference}"
            covered = any(_CRITERIA[limit].judges(array) for limit in self.budget.limits)
            if not covered and (difference := disagreement(actual[name], array, FP16_TOLERANCE)):
                return f"output {name!r}, which the budget can't judge, {difference}"
        return ""

    @property
    def chance(self) -> float:
        """That the budget holds on new data like the samples."""
        limits = self.budget.limits
        chances = [_CRITERIA[name].chance(v, limits[name]) for name, v in self._values.items()]
        return 0.0 if self.fault else min(chances, default=1.0)

    @property
    def hopeless(self) -> bool:
        return bool(self.fault) or (self.count >= _FEWEST and self.chance < _HOPELESS)

    def summary(self, within_rounding: bool = False) -> str:
        samples = f"{self.count} sample{'s' * (self.count != 1)}"
        if self.fault:
            return self.fault
        if within_rounding:
            return f"equal to fp32 within rounding on {samples}"
        figures = (
            f"{_CRITERIA[n].label} {_CRITERIA[n].summary(v):.4g}" for n, v in self._values.items()
        )
        sure = f"{min(self.chance, 0.99):.0%} sure of the budget"
        return f"{', '.join(figures)} on {samples} unseen by calibration ({sure})"
