"""The accuracy that tuning may trade for speed, and how sure the samples make us of it."""

import math
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from pydantic import Field

from hal.config.options import Number, Options
from hal.errors import ContextError, suggest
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
_LEAST_COSINE_OF_STATE = 0.9
_Share = Annotated[Number, Field(gt=0, lt=1)]


class Budget(Options):
    min_agreement: _Share | None = None
    """The least share of samples whose top classes are all the same as in fp32."""

    min_position_agreement: _Share | None = None
    """For sequences: the least share of positions whose top class is the same as in fp32."""

    min_cosine: _Share | None = None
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

    def is_implied_by(self, limits: Mapping[str, float]) -> bool:
        """Whether whatever met those limits meets these."""
        return all(
            name in limits and _CRITERIA[name].meets(limits[name], limit)
            for name, limit in self.limits.items()
        )


def _is_float(array: Array) -> bool:
    return array.dtype.kind == "f"


def _has_classes(array: Array) -> bool:
    """Scores along the last axis, or labels."""
    return bool(array.size) and (not _is_float(array) or array.shape[-1:] > (1,))


def _position_agreement(actual: Array, expected: Array) -> float:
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


def _chance_of_share(hits: Sequence[float], least: float) -> float:
    """That the true share is at least `least`, from a flat prior."""
    trials = len(hits) + 1
    return 1 - sum(
        math.exp(
            math.log(math.comb(trials, count))
            + count * math.log(least)
            + (trials - count) * math.log1p(-least)
        )
        for count in range(int(sum(hits)) + 1, trials + 1)
    )


def _chance_of_mean(values: Sequence[float], least: float) -> float:
    mean, spread = statistics.fmean(values), float(np.std(values, ddof=1 if values[1:] else 0))
    if not spread:
        return float(mean >= least)
    return statistics.NormalDist().cdf((mean - least) / spread * math.sqrt(len(values)))


def _chance_of_positions(shares: Sequence[float], least: float) -> float:
    """A sample's positions aren't independent, so it is the samples that count."""
    whole = all(share in (0, 1) for share in shares)
    return (_chance_of_share if whole else _chance_of_mean)(shares, least)


def _chance_of_drop(drops: Sequence[float], most: float) -> float:
    """A right-or-wrong score seldom changes, so a few samples show too little spread.

    It gets one more loss and one more gain, as in Bonett and Price's interval for paired shares.
    """
    unseen = [-1, 1] if most and all(drop in (-1, 0, 1) for drop in drops) else []
    return _chance_of_mean([-drop for drop in (*drops, *unseen)], -most)


def _chance_of_bound(errors: Sequence[float], most: float) -> float:
    """That a new sample stays within the bound: it is as likely as any other to be the worst."""
    return len(errors) / (len(errors) + 1) if max(errors) <= most else 0.0


@dataclass(frozen=True)
class _Criterion:
    label: str
    judges: Callable[[Array], bool]
    measure: Callable[[Array, Array], float]
    chance: Callable[[Sequence[float], float], float]
    worst: Callable[[Sequence[float]], float] = min
    summary: Callable[[Sequence[float]], float] = statistics.fmean
    by_class: bool = False
    """It reads classes from an output, which a decoder's cache doesn't hold."""

    def meets(self, value: float, limit: float) -> bool:
        return self.worst([value, limit]) == limit

    def score(self, actual: Array, expected: Array) -> float:
        if actual.shape != expected.shape:
            return 0 if self.worst is min else math.inf
        return self.measure(actual, expected)


_CRITERIA = {
    "min_agreement": _Criterion(
        "agreement",
        _has_classes,
        lambda actual, expected: _position_agreement(actual, expected) == 1,
        _chance_of_share,
        by_class=True,
    ),
    "min_position_agreement": _Criterion(
        "position agreement", _has_classes, _position_agreement, _chance_of_positions, by_class=True
    ),
    "min_cosine": _Criterion(
        "cosine", lambda a: _is_float(a) and a.size > 1, _cosine, _chance_of_mean
    ),
    "max_error": _Criterion(
        "largest error", lambda a: a.dtype.kind in "fiu", _error, _chance_of_bound, max, max
    ),
    "max_drop": _Criterion(
        "metric drop",
        lambda a: True,
        lambda actual, expected: 0,  # The caller's metric measures it, over all outputs at once.
        _chance_of_drop,
        max,
    ),
}


def _shown(figure: float) -> str:
    return f"{figure:.7g}" if 0.9999 < figure < 1 else f"{figure:.4g}"


def find_state(inputs: Outputs, outputs: Outputs) -> frozenset[str]:
    """The outputs that are fed back as inputs, such as a decoder's KV cache."""

    def continues(new: Array, old: Array) -> bool:
        if new.ndim != old.ndim or new.ndim < 3 or new.shape[-1] != old.shape[-1]:
            return False
        return _is_float(old) and sum(map(int.__ne__, new.shape, old.shape)) <= 1

    floats = {name: array for name, array in outputs.items() if _is_float(array)}
    shapes = [array.shape for array in floats.values()]
    state = frozenset(
        name
        for name, array in floats.items()
        if (len(inputs) > 1 and any(continues(array, old) for old in inputs.values()))
        # A decoder's first step takes no cache, and gives pairs of keys and values.
        or (array.ndim == 4 and shapes.count(array.shape) % 2 == 0)
    )
    return state if len(state) < len(outputs) else frozenset()


def _new_non_finite(actual: Array, expected: Array) -> bool:
    if not _is_float(expected):
        return False
    if actual.shape != expected.shape:
        return bool(np.isfinite(expected).all() and not np.isfinite(actual).all())
    odd = ~np.isfinite(actual) | ~np.isfinite(expected)
    return not np.array_equal(actual[odd], expected[odd], equal_nan=True)


def _by_position(real: Array) -> Array:
    """Without the last axis if padding isn't along it, so that indexing keeps the classes."""
    return real[..., 0] if real.ndim > 2 and (real == real[..., :1]).all() else real


@dataclass
class Judge:
    """Follows one candidate through the samples, and knows when the rest can't save it."""

    budget: Budget
    metric: Metric | None
    outputs: Collection[str] = ()
    """The only ones to judge, if any are named."""
    state: Collection[str] = ()
    """Outputs that agreement leaves out."""
    count: int = 0
    fault: str = ""
    """What disqualifies the candidate, whatever the budget."""
    exact: bool = True
    """Every result so far equals fp32 within rounding, padding aside."""
    zeroes_padding: bool = False
    reshapes: bool = False
    """Some output had another shape than in fp32."""
    _values: dict[str, list[float]] = field(default_factory=dict)

    def _is_named(self, name: str) -> bool:
        """The items of a sequence or a map are named `output/key`."""
        return not self.outputs or any(f"{name}/".startswith(f"{x}/") for x in self.outputs)

    def _judges(self, limit: str, name: str, array: Array) -> bool:
        criterion = _CRITERIA[limit]
        left_out = criterion.by_class and name in self.state and not self.outputs
        return self._is_named(name) and not left_out and criterion.judges(array)

    def check_applies(self, sample: Outputs) -> None:
        """A criterion that judged no output could never fail."""
        for limit in self.budget.limits:
            if not any(self._judges(limit, *output) for output in sample.items()):
                shapes = {name: list(a.shape) for name, a in sample.items() if self._is_named(name)}
                raise ContextError(
                    f"{limit} can judge none of the outputs, {shapes}: use max_error"
                )

    def add(
        self,
        position: int,
        actual: Outputs,
        expected: Outputs,
        rows: Sequence[int] | None = None,
        real: Outputs | None = None,
    ) -> None:
        """One request. With `rows`, each of those is a sample.

        `real` has a mask of the values that aren't padding, for each output that was trimmed.
        """
        if actual.keys() != expected.keys():
            self.fault = self.fault or "it gives other outputs"
            return
        trimmed = {
            n: _by_position(x) for n, x in (real or {}).items() if actual[n].shape == x.shape
        }
        self.zeroes_padding |= bool(trimmed)
        self.reshapes |= any(actual[name].shape != x.shape for name, x in expected.items())

        def parts(row: int | None) -> Iterator[tuple[str, Array, Array]]:
            span = ... if row is None else slice(row, row + 1)
            for name in expected:
                kept = trimmed[name][span] if name in trimmed else ...
                yield name, actual[name][span][kept], expected[name][span][kept]

        reshaped = any(
            actual[n].shape[:1] != x.shape[:1] or not x.ndim for n, x in expected.items()
        )
        samples = [list(parts(row)) for row in ([None] if rows is None or reshaped else rows)]
        self.count += len(samples)
        for index, (name, got, wanted) in enumerate(parts(None)):
            covered = any(
                self._judges(limit, name, sample[index][2])
                for limit in self.budget.limits
                for sample in samples
            )
            self.fault = self.fault or self._fault(name, got, wanted, covered or not samples)
        if self.fault:
            return
        for limit in self.budget.limits:
            criterion = _CRITERIA[limit]
            for sample in samples:
                if limit == "max_drop" and self.metric:
                    scores = [self._metric(position, expected) - self._metric(position, actual)]
                else:
                    judged = [(a, e) for name, a, e in sample if self._judges(limit, name, e)]
                    scores = [criterion.score(*pair) for pair in judged]
                if scores:
                    self._values.setdefault(limit, []).append(float(criterion.worst(scores)))

    def _metric(self, position: int, outputs: Outputs) -> float:
        assert self.metric
        score = float(self.metric(position, outputs))
        if not math.isfinite(score):
            self.fault = f"the metric gave {score} for sample {position}"
        return score

    def _fault(self, name: str, actual: Array, expected: Array, covered: bool) -> str:
        if _new_non_finite(actual, expected):
            return f"output {name!r} has NaNs or infinities where fp32 has none"
        if not (difference := disagreement(actual, expected, ROUNDING)):
            return ""
        self.exact = False
        if not self.budget.limits:
            return f"output {name!r} {difference}"
        if covered or not self._is_named(name):
            return ""
        if name in self.state and actual.shape == expected.shape:
            cosine = _cosine(actual, expected)
            close = cosine >= _LEAST_COSINE_OF_STATE
            return "" if close else f"output {name!r}, which is fed back, has cosine {cosine:.2f}"
        difference = disagreement(actual, expected, FP16_TOLERANCE)
        return f"output {name!r}, which the budget can't judge, {difference}" if difference else ""

    def _chance(self, repeats: int) -> float:
        limits, values = self.budget.limits, self._values.items()
        chances = (
            _CRITERIA[name].chance(scores * repeats, limits[name]) for name, scores in values
        )
        return 0.0 if self.fault else min(chances, default=1.0)

    @property
    def chance(self) -> float:
        """That the budget holds on new data like the samples."""
        return self._chance(1)

    @property
    def hopeless(self) -> bool:
        return bool(self.fault) or (self.count >= _FEWEST and self.chance < _HOPELESS)

    @property
    def missed(self) -> bool:
        """Whether the figures themselves are outside the budget, however sure they are."""
        return bool(self.fault) or not all(
            _CRITERIA[name].meets(_CRITERIA[name].summary(scores), self.budget.limits[name])
            for name, scores in self._values.items()
        )

    @property
    def excess(self) -> float:
        """How many times the error is what the budget allows, where that can be said."""
        ratios = [1.0]
        for name, scores in self._values.items():
            criterion, limit = _CRITERIA[name], self.budget.limits[name]
            perfect = float(criterion.worst is min)
            if limit != perfect:
                ratios.append((criterion.summary(scores) - perfect) / (limit - perfect))
        return max(filter(math.isfinite, ratios))

    def samples_needed(self) -> int | None:
        """About how many like these would make us sure, unless that is out of reach."""
        return next((self.count * n for n in (2, 3, 4, 6, 10) if self._chance(n) >= SURE), None)

    def _figure(self, name: str, scores: Sequence[float]) -> str:
        criterion = _CRITERIA[name]
        figure = f"{criterion.label} {_shown(criterion.summary(scores))}"
        if name in ("min_agreement", "max_error"):
            return figure
        return f"{figure} (worst {_shown(criterion.worst(scores))})"

    def summary(self, within_rounding: bool = False) -> str:
        samples = f"{self.count} sample{'s' * (self.count != 1)}"
        where = " at the real positions" * self.zeroes_padding
        if self.fault:
            return self.fault
        if within_rounding:
            return f"equal to fp32 within rounding{where} on {samples}"
        figures = ", ".join(self._figure(*each) for each in self._values.items())
        if self.reshapes and not self.metric:
            figures += ", counting outputs of another shape as misses,"
        sure = f"{min(self.chance, 0.99):.0%} sure of the budget"
        return f"{figures}{where} on {samples} unseen by calibration ({sure})"


def check_outputs(names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise ContextError(f"unknown output {name!r} to judge: {suggest(name, known)}")
