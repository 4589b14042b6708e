"""Cutting the graph, which leaves fusions as they are, down to the nodes that go wrong."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from hal.comparing.flow import Flow, Piece
from hal.comparing.results import Tolerance
from hal.comparing.sides import Side
from hal.comparing.tensors import Tensors
from hal.difference import Difference, difference
from hal.errors import Error, RunTimeoutError, WorkerError

_OVERLAP = 16
"""Nodes already found sound that a cut still includes, since a fusion may reach back to them."""
_MOST_REFUSALS = 6
_HEADS = (2, 3, 4, 8)


@dataclass(frozen=True)
class Attempt:
    """Both sides ran one cut on the same inputs."""

    piece: Piece
    largest: float
    """The largest magnitude among its inputs and the trusted side's outputs."""
    wrong: Mapping[str, Difference] = field(default_factory=dict)
    error: Error | None = None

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


@dataclass(frozen=True)
class Cuts:
    flow: Flow
    trusted: Side
    suspect: Side
    inputs: Tensors
    """Where a cut gets the tensors that it reads."""
    tolerance: Tolerance
    error: Error | None = None
    """What the suspect side raised for the whole model. Then that is the fault to look for."""
    non_finite: bool = False
    """The fault is a NaN or an infinity, and rounding on the way there is no concern."""

    def within(self, tolerance: Tolerance) -> Self:
        return replace(self, tolerance=tolerance)

    def _is_wrong(self, found: Difference) -> bool:
        if self.error or self.non_finite:
            crashed = isinstance(self.error, WorkerError | RunTimeoutError)
            return found.adds_non_finite and not crashed
        return not self.tolerance.passes(found)

    def attempt(self, steps: Collection[int], outputs: Sequence[str]) -> Attempt | None:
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
            return Attempt(piece, largest, error=error) if type(error) is type(self.error) else None
        found = {name: difference(actual[name], expected[name]) for name in outputs}
        return Attempt(piece, largest, {n: d for n, d in found.items() if self._is_wrong(d)})

    def earliest(self) -> Attempt | None:
        """The failing cut that ends soonest."""
        count = len(self.flow.steps)
        return self._bisect(_OVERLAP) or (self._bisect(count) if count > _OVERLAP else None)

    def _bisect(self, overlap: int) -> Attempt | None:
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

    def smallest(self, output: str, among: Collection[int] | None = None) -> Attempt | None:
        """The failing cut with the fewest of the nodes that lead to this tensor."""
        among = self.flow.repeatable if among is None else among
        nearest_first = self.flow.needed([output], within=among)[::-1]
        failing, too_few, size = None, 0, 1
        while size > too_few:
            attempt = self.attempt(nearest_first[:size], [output])
            if attempt and attempt.fails:
                failing, nearest_first = attempt, nearest_first[:size]
            else:
                too_few = size
            enough = len(nearest_first)
            size = (too_few + enough) // 2 if failing else min(2 * size, enough)
        return failing and self._without_branches(failing, output)

    def head_of(self, failing: Attempt) -> Attempt:
        """Its first few nodes, if they fail too. The rest may only have made the error larger."""
        steps = failing.piece.steps
        for size in _HEADS:
            outputs = self.flow.made_by(steps[size - 1 : size]) if size < len(steps) else None
            attempt = self.attempt(steps[:size], outputs) if outputs else None
            if attempt and attempt.fails:
                return attempt
        return failing

    def _without_branches(self, failing: Attempt, output: str) -> Attempt:
        """Its first node is needed, and those that don't lie between it and the last may not be."""
        path = self.flow.downstream(failing.piece.steps)
        attempt = self.attempt(path, [output]) if len(path) < len(failing.piece.steps) else None
        return attempt if attempt and attempt.fails else failing
