"""From a mismatch to the node that causes it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hal.comparing import verdicts
from hal.comparing.cuts import Attempt, Cuts, largest_magnitude
from hal.comparing.flow import Flow
from hal.comparing.results import Divergence, Tolerance
from hal.comparing.sides import Result
from hal.comparing.survey import Survey, first_beyond
from hal.comparing.tensors import Tensors
from hal.difference import FP16_TOLERANCE, FP32_TOLERANCE, QUANTISED_TOLERANCE, Difference
from hal.errors import Error

# The most that rounding adds in one node, by the tolerance that a whole model has.
_ONE_NODE = {FP32_TOLERANCE: 5e-5, FP16_TOLERANCE: 1e-2, QUANTISED_TOLERANCE: 2e-2}
# An error has survived exposure if this much of it is left, since rounding falls differently.
_SURVIVING_SHARE = 0.25
_MOST_SUSPECTS = 3


@dataclass(frozen=True)
class Found:
    divergence: Divergence
    attempt: Attempt | None
    """The smallest failing cut, if there was cause to look for one."""


class Search:
    def __init__(
        self,
        flow: Flow,
        trusted: Result,
        suspect: Result,
        wrong: Mapping[str, Difference],
        tolerance: Tolerance,
    ) -> None:
        """`wrong` has the outputs that differ. With none, each node is checked on its own."""
        self._flow, self._tolerance, self._error = flow, tolerance, suspect.error
        self._wrong = {name: found for name, found in wrong.items() if name in flow.makers}
        self._lowered = trusted.lowers_precision or suspect.lowers_precision
        self._rounding = Tolerance(_ONE_NODE[max(trusted.tolerance, suspect.tolerance)])
        self._ours, self._theirs = Tensors(flow, trusted.side), Tensors(flow, suspect.side)
        self._survey = Survey(flow, self._ours, self._theirs)
        non_finite = any(found.adds_non_finite for found in wrong.values())
        self._cuts = Cuts(
            flow, trusted.side, suspect.side, self._ours, tolerance, suspect.error, non_finite
        )
        self.obstacle: Error | None = None
        """What kept every tensor from being exposed."""
        self.unconfirmed: Divergence | None = None
        """The first node that differs with every tensor exposed, and in no cut."""

    def run(self, shrink: bool) -> Found | None:
        """With `shrink`, a failing cut is looked for even where the verdict needs none."""
        if self._error:
            return self._likely_overflow() or self._by_cutting()
        steps = self._flow.upstream(self._wrong or self._flow.makers, stop=lambda _: False)
        try:
            if found := self._faulty_node(steps):
                return found
        except Error as error:
            self.obstacle = error
        if not self._wrong:
            return None
        if not self.obstacle and (output := self._survivor(self._wrong)):
            if self.unconfirmed:
                return Found(self.unconfirmed, None)
            return self._built_up(output, shrink)
        return self._by_cutting()

    def _found(self, attempt: Attempt, others: Sequence[str] = ()) -> Found:
        exposed = not (self.obstacle or self._error)
        verdict = verdicts.of_cut(self._flow, attempt, self._lowered, exposed)
        names = dict.fromkeys(self._flow.steps[self._flow.makers[name]].name for name in others)
        later = tuple(name for name in names if name not in verdict.nodes)
        return Found(dataclasses.replace(verdict, others=later), attempt)

    def _faulty_node(self, steps: Sequence[int]) -> Found | None:
        limit = Tolerance(max(self._tolerance.value, self._rounding.value))
        cuts = dataclasses.replace(
            self._cuts, inputs=self._theirs, tolerance=limit, non_finite=False
        )
        chances = iter(range(_MOST_SUSPECTS))
        for names in self._survey.suspects(steps, limit, carry=bool(self._wrong)):
            if self._lowered and self._cuts.non_finite:
                names.sort(key=lambda name: not self._survey.own[name].adds_non_finite)
            for (place, name), _ in zip(enumerate(names), chances, strict=False):
                if attempt := cuts.smallest(name):
                    return self._found(attempt, names[place + 1 :])
                verdict = verdicts.of_exposure(self._flow, name, self._survey.own[name])
                self.unconfirmed = self.unconfirmed or verdict
        return None

    def _survivor(self, wrong: Mapping[str, Difference]) -> str | None:
        """The worst output, if exposing every tensor left its error as it was."""
        output = max(wrong, key=lambda name: wrong[name].needs)
        left = self._survey.carried[output].needs
        return output if left >= _SURVIVING_SHARE * wrong[output].needs else None

    def _built_up(self, output: str, shrink: bool) -> Found:
        """No node passes the tolerance alone. One may still add more than rounding does."""
        flow, survey = self._flow, self._survey
        crossing = first_beyond(flow, survey.carried, output, self._tolerance)
        leading = flow.made_by(flow.upstream([crossing], stop=lambda _: False))
        errors = {name: survey.unmasked[name] for name in leading if name in survey.unmasked}
        odd = {
            name: error
            for name, error in errors.items()
            if error > self._rounding.allowed(survey.own[name])
        }
        attempt = self._cuts.smallest(crossing) if odd or shrink else None
        # The smallest failing cut shows which errors it takes to pass the tolerance.
        if attempt and (guilty := [n for n in odd if flow.makers[n] in attempt.piece.steps]):
            name = max(guilty, key=odd.__getitem__)
            return Found(verdicts.of_small_fault(flow, attempt, name, odd[name]), attempt)
        own = {name: survey.own[name].needs for name in errors}
        return Found(verdicts.of_rounding(flow, crossing, own, self._lowered), attempt)

    def _near_the_limit(self) -> Iterator[str]:
        """The tensors of nodes that read or write more than fp16 holds."""
        flow, large = self._flow, set[str]()
        for window in flow.windows(range(len(flow.steps))):
            values = self._ours.get([*flow.read_by(window), *flow.made_by(window)])
            large |= {n for n, v in values.items() if largest_magnitude([v]) > verdicts.FP16_MAX}
            for at in window:
                if large.intersection(flow.steps[at].reads + flow.steps[at].writes):
                    yield from flow.made_by([at])[:1]

    def _likely_overflow(self) -> Found | None:
        """The trusted side's values say where to look first, which spares the other most loads."""
        with contextlib.suppress(Error):
            for name in itertools.islice(self._near_the_limit(), _MOST_SUSPECTS * self._lowered):
                attempt = self._cuts.attempt([], [name])
                if attempt and attempt.fails:
                    return self._found(attempt)
        return None

    def _by_cutting(self) -> Found | None:
        cuts = keen = self._cuts
        if self._wrong and not self.obstacle:
            # More than the rounding that the survey saw is no rounding, whatever the tolerance.
            noise = 2 * max(found.needs for found in self._survey.carried.values())
            if noise < max(found.needs for found in self._wrong.values()):
                cuts = cuts.within(
                    Tolerance(max(noise, cuts.tolerance.value), cuts.tolerance.stated)
                )
                keen = cuts.within(Tolerance(max(noise, self._rounding.value)))
        if (earliest := cuts.earliest()) is None:
            return None
        attempt = cuts.smallest(earliest.worst, earliest.piece.steps) or earliest
        head = keen.head_of(attempt)
        if head.error or not all(map(self._tolerance.passes, head.wrong.values())):
            attempt = head
        slight = all(map(self._rounding.passes, head.wrong.values()))
        if self.obstacle and head.wrong and (slight or len(head.piece.steps) > 1):
            with contextlib.suppress(Error):
                return self._surveyed(attempt)
        return Found(self._found(head).divergence, attempt)

    def _surveyed(self, attempt: Attempt) -> Found:
        """A cut may be small enough to expose where the whole model wasn't."""
        flow, piece = self._flow, attempt.piece
        both = (Tensors(flow, each.side, piece.feeds) for each in (self._ours, self._theirs))
        self._survey = Survey(flow, *both)
        for _ in self._survey.suspects(piece.steps, self._tolerance):
            pass
        self.obstacle = None
        if output := self._survivor(attempt.wrong):
            return Found(self._built_up(output, shrink=False).divergence, attempt)
        return self._found(attempt)
