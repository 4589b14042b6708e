"""Finding the nodes that an output's error comes from, however small it is where it arises.

The suspect side computes a span of nodes, and the trusted side computes the rest. What the output
is then off by is that span's effect. Nodes that only amplify an error have none.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hal.errors import Error
from hal.session.difference import Difference
from hal.tensors import Array, Feeds
from hal.tools.compare.cuts import OVERLAP, CutRun, Cuts, fewest
from hal.tools.compare.results import TensorTolerance
from hal.tools.compare.survey import Tensors

# A little under a half, which one of two parts must have.
_TELLING_SHARE = 0.4


@dataclass(frozen=True)
class Splice:
    attempt: CutRun
    effect: float
    """The tolerance that the output needs, with only these nodes on the suspect side."""


def _has_fractions(value: Any) -> bool:
    """Whole numbers, as in a mask, are exact."""
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return is_float and bool((np.floor(value) < value).any())


def _nudged(value: Array, sign: int) -> Array:
    steps = np.random.default_rng(0).choice(np.array([-2, 2], value.dtype), value.shape)
    return np.where(np.floor(value) < value, value + sign * steps * np.spacing(value), value)


class SpliceSearch:
    def __init__(self, cuts: Cuts, output: str) -> None:
        self._cuts = replace(cuts, tolerance=TensorTolerance(0, True, cuts.tolerance.sharp))
        self._measure = cuts.tolerance.measure
        self._flow, self._ours, self._output = cuts.flow, cuts.inputs, output
        # Not only those that lead to the output: a fusion with a reader can spoil what it reads.
        steps, random = enumerate(cuts.flow.steps), cuts.flow.left_to_chance
        self._steps = [at for at, step in steps if random.isdisjoint(step.writes)]

    def _finish(self, start: Feeds) -> Any:
        return Tensors(self._flow, self._ours.side, start).get([self._output])[self._output]

    def _right(self) -> Any:
        return self._ours.get([self._output])[self._output]

    def rounding_effect(self) -> float:
        """What the output moves by when the model's first fractions move by their last bits.

        Every later node then rounds otherwise too. Both ways are tried, as a tie tips only one way.
        """
        flow = self._flow
        first = {name: value for name, value in flow.feeds.items() if _has_fractions(value)}
        inexact = set(first)
        for window in flow.windows(self._steps):
            for name, value in self._ours.get(flow.made_by(window)).items():
                if _has_fractions(value):
                    if inexact.isdisjoint(flow.steps[flow.makers[name]].reads):
                        first[name] = value
                    inexact.add(name)
        starts = ({name: _nudged(value, sign) for name, value in first.items()} for sign in (1, -1))
        try:
            return max(self._measure(self._finish(start), self._right()).needs for start in starts)
        except Error:
            return 0

    def carried(self, splice: Splice) -> dict[str, Difference]:
        """The error that these nodes cause in each tensor on the way to the output."""
        flow, errors = self._flow, dict[str, Difference]()
        steps = splice.attempt.piece.steps
        spliced = Tensors(flow, self._ours.side, splice.attempt.actual)
        for window in flow.windows(at for at in self._steps if at >= steps[-1]):
            names = flow.made_by(window)
            ours, theirs = self._ours.get(names), spliced.get(names)
            errors |= {name: self._measure(theirs[name], ours[name]) for name in names}
        return errors

    def _splice(self, span: Sequence[int], least: float = 0, closed: bool = False) -> Splice | None:
        """None if a side can't take the span, or if its effect is no more than `least`.

        If it is `closed`, what it reads itself stays inside, even where other nodes read it too.
        """
        outputs = self._flow.leaving(span)
        if closed:
            if (inner := set(self._flow.read_by(span))).isdisjoint(outputs):
                return None
            outputs = [name for name in outputs if name not in inner]
        attempt = self._cuts.attempt(span, outputs) if outputs else None
        if not (attempt and attempt.fails):
            return None
        try:
            # Any other side may have a fault of its own in the rest, which then cancels out.
            right = (
                self._right() if self._ours.side.is_reference else self._finish(attempt.expected)
            )
        except Error:
            return None
        try:
            effect = self._measure(self._finish(attempt.actual), right).needs
        except Error:
            effect = math.inf
        return Splice(attempt, effect) if effect > least or effect == math.inf else None

    def culprit(self, error: float) -> Splice | None:
        """The fewest nodes that cause a good share of the output's `error`."""
        steps, found = self._steps, None
        while shorter := self._shortest(steps, error):
            found, before = shorter, len(steps)
            steps, error = list(found.attempt.piece.steps), found.effect
            # A long span may hold two faults, neither of which had the share alone.
            if not OVERLAP // 2 < len(steps) < before:
                break
        return found

    def _shortest(self, steps: Sequence[int], error: float) -> Splice | None:
        end, error = self._likely_end(steps, error)
        least = _TELLING_SHARE * error
        found = fewest(end, lambda size: self._splice(steps[end - size : end], least))
        return found and self._trimmed(found, least)

    def _likely_end(self, steps: Sequence[int], error: float) -> tuple[int, float]:
        """Where the nodes end that have most effect, and the least that effect can be."""
        sound, end = 0, len(steps)
        while end - sound > 1:
            middle = (sound + end) // 2
            splice = self._splice(steps[max(0, sound - OVERLAP) : middle])
            effect = splice.effect if splice else 0
            if effect >= _TELLING_SHARE * error:
                end, error = middle, effect
            else:
                sound, error = middle, error - effect
        return end, error

    def _trimmed(self, found: Splice, least: float) -> Splice:
        """Without the last nodes and the side branches that it can do without."""
        steps = found.attempt.piece.steps

        def too_many(dropped: int) -> bool:
            nonlocal found
            span = steps[:-dropped]
            shorter = self._splice(span, least) or self._splice(span, least, closed=True)
            found = shorter or found
            return not shorter

        fewest(len(steps) - 1, too_many)
        steps = found.attempt.piece.steps
        path = self._flow.between(steps)
        return (len(path) < len(steps) and self._splice(path, least)) or found
