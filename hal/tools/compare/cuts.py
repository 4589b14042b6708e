"""Cutting the graph, which leaves fusions as they are, down to the nodes that go wrong."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from hal.errors import Error, RunTimeoutError, WorkerError
from hal.session.difference import Difference
from hal.tensors import Feeds
from hal.tools.compare.flow import Cut, Flow
from hal.tools.compare.results import TensorTolerance
from hal.tools.compare.sides import Side
from hal.tools.compare.survey import Tensors

OVERLAP = 16
"""Nodes already found sound that a cut still includes, since a fusion may reach back to them."""
_MOST_REFUSALS = 6
_T = TypeVar("_T")


@dataclass(frozen=True)
class CutRun:
    """Both sides ran one cut on the same inputs."""

    piece: Cut
    largest: float
    """The largest magnitude among its inputs and the trusted side's outputs."""
    wrong: Mapping[str, Difference] = field(default_factory=dict)
    error: Error | None = None
    expected: Feeds = field(default_factory=dict)
    actual: Feeds = field(default_factory=dict)

    @property
    def fails(self) -> bool:
        return bool(self.wrong or self.error)

    @property
    def worst(self) -> str:
        """The output to follow up. After an error, it is the one that is made last."""
        return max(self.wrong, key=lambda n: self.wrong[n].needs, default=self.piece.outputs[-1])


def largest_magnitude(values: Iterable[object]) -> float:
    floats = (v for v in values if isinstance(v, np.ndarray) and v.dtype.kind == "f")
    return max((float(np.abs(v).max(initial=0, where=np.isfinite(v))) for v in floats), default=0)


def fewest(most: int, trial: Callable[[int], _T]) -> _T | None:
    """What `trial` gives for the least count that it is true for. Small counts are tried first."""
    found, too_few, count = None, 0, min(1, most)
    while count > too_few:
        if result := trial(count):
            found, most = result, count
        else:
            too_few = count
        count = (too_few + most) // 2 if found else min(max(2, 2 * count - 1), most)
    return found


@dataclass(frozen=True)
class Cuts:
    flow: Flow
    trusted: Side
    suspect: Side
    inputs: Tensors
    """Where a cut gets the tensors that it reads."""
    tolerance: TensorTolerance
    error: Error | None = None
    """What the suspect side raised for the whole model. Then that is the fault to look for."""
    non_finite: bool = False
    """The fault is a NaN or an infinity, and rounding on the way there is no concern."""

    def _is_wrong(self, found: Difference) -> bool:
        if self.error or self.non_finite:
            crashed = isinstance(self.error, WorkerError | RunTimeoutError)
            return found.adds_non_finite and not crashed
        return not self.tolerance.passes(found)

    def attempt(self, steps: Collection[int], outputs: Sequence[str]) -> CutRun | None:
        """None if a side can't take this cut, which says nothing of the fault."""
        needed = self.flow.needed(outputs, within=self.flow.repeatable.intersection(steps))
        try:
            piece = self.flow.cut(needed, outputs, self.inputs.get(self.flow.inputs_of(needed)))
            expected = self.trusted.run(piece)
        except Error:
            return None
        largest = largest_magnitude([*piece.feeds.values(), *expected.values()])
        try:
            actual = self.suspect.run(piece)
        except Error as error:
            return CutRun(piece, largest, error=error) if type(error) is type(self.error) else None
        found = {name: self.tolerance.measure(actual[name], expected[name]) for name in outputs}
        wrong = {name: each for name, each in found.items() if self._is_wrong(each)}
        return CutRun(piece, largest, wrong, expected=expected, actual=actual)

    def failing(self, steps: Collection[int], output: str) -> CutRun | None:
        attempt = self.attempt(steps, [output])
        return attempt if attempt and attempt.fails else None

    def earliest(self) -> CutRun | None:
        """The failing cut that ends soonest."""
        count = len(self.flow.steps)
        return self._bisect(OVERLAP) or (self._bisect(count) if count > OVERLAP else None)

    def _bisect(self, overlap: int) -> CutRun | None:
        flow, failing, sound, refusals = self.flow, None, 0, 0
        ends = list(range(1, len(flow.steps) + 1))
        while ends and refusals < _MOST_REFUSALS:
            # After a refusal, not its neighbour, which is likely to be refused for the same cause.
            end = ends.pop((len(ends) - 1) // (2 + refusals % 2))
            span = range(max(0, sound - overlap), end)
            outputs = [n for n in flow.leaving(span) if flow.makers[n] in flow.repeatable]
            attempt = self.attempt(span, outputs) if outputs else None
            if attempt is None:
                refusals += bool(outputs)
            elif attempt.fails:
                failing, ends = attempt, [other for other in ends if other < end]
            else:
                sound, ends = end, [other for other in ends if other > end]
        return failing

    def smallest(
        self, output: str, among: Collection[int] | None = None, most: int | None = None
    ) -> CutRun | None:
        """The failing cut with the fewest of the nodes that lead to this tensor."""
        among = self.flow.repeatable if among is None else among
        nearest = self.flow.needed([output], within=among)[::-1][:most]
        failing = fewest(len(nearest), lambda size: self.failing(nearest[:size], output))
        if failing and len(path := self.flow.between(failing.piece.steps)) < len(
            failing.piece.steps
        ):
            return self.failing(path, output) or failing
        return failing
