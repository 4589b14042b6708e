"""From a mismatch to the node that causes it."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hal.errors import Error
from hal.session.difference import Difference
from hal.session.verification.tolerance import FP16, FP32, QUANTISED
from hal.tools.compare import verdicts
from hal.tools.compare.cuts import OVERLAP, CutRun, Cuts, largest_magnitude
from hal.tools.compare.flow import Flow
from hal.tools.compare.results import Divergence, TensorTolerance, sharp_difference
from hal.tools.compare.sides import SideRun
from hal.tools.compare.splicing import Splice, SpliceSearch
from hal.tools.compare.survey import Survey, Tensors, first_beyond

# The most that rounding adds in one node, as a share of its output's scale.
_ONE_NODE = {FP32: 5e-5, FP16: 1e-2, QUANTISED: 2e-2}
# An error has survived exposure if this much of it is left, since rounding falls differently.
_SURVIVING_SHARE = 0.25
# An output that is off by this many times what a change of the last bit does isn't just rounded.
_BEYOND_ROUNDING = 10
_MOST_SUSPECTS = 3


@dataclass(frozen=True)
class Found:
    divergence: Divergence
    attempt: CutRun | None
    """The smallest failing cut, if there was cause to look for one."""
    tolerance: TensorTolerance | None = None
    """What that cut fails at, if it passes the comparison's own."""


class NodeSearch:
    def __init__(
        self,
        flow: Flow,
        trusted: SideRun,
        suspect: SideRun,
        wrong: Mapping[str, Difference],
        tolerance: TensorTolerance,
    ) -> None:
        """`wrong` has the outputs that differ. With none, each node is checked on its own."""
        self._flow, self._tolerance, self._error = flow, tolerance, suspect.error
        self._wrong = {name: found for name, found in wrong.items() if name in flow.makers}
        self._lowered = trusted.lowers_precision or suspect.lowers_precision
        self._precision = max(trusted.precision, suspect.precision)
        self._rounding = TensorTolerance(_ONE_NODE[self._precision])
        self._ours, self._theirs = Tensors(flow, trusted.side), Tensors(flow, suspect.side)
        self._survey = Survey(flow, self._ours, self._theirs, tolerance, self._precision)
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
        steps = self._flow.upstream(self._wrong or self._flow.makers)
        try:
            if found := self._faulty_node(steps):
                return found
        except Error as error:
            self.obstacle = error
        if not self._wrong:
            return None
        output = max(self._wrong, key=lambda name: self._wrong[name].needs)
        survives = not self.obstacle and self._survives_exposure(output)
        if not self._cuts.non_finite:
            with contextlib.suppress(Error):
                if found := self._by_splicing(output, survives, shrink):
                    return found
        if survives:
            return (
                Found(self.unconfirmed, None)
                if self.unconfirmed
                else self._built_up(output, shrink)
            )
        return self._by_cutting()

    def _found(self, attempt: CutRun, others: Sequence[str] = ()) -> Found:
        exposed = not self._error and (not self.obstacle or self._is_right_exposed(attempt))
        verdict = verdicts.of_cut(self._flow, attempt, self._lowered, exposed)
        names = dict.fromkeys(self._flow.steps[self._flow.makers[name]].name for name in others)
        later = tuple(name for name in names if name not in verdict.nodes)
        return Found(dataclasses.replace(verdict, others=later), attempt)

    def _is_right_exposed(self, attempt: CutRun) -> bool:
        """A cut may be small enough to expose where the whole model wasn't."""
        steps = attempt.piece.steps
        exposed = self._cuts.attempt(steps, self._flow.made_by(steps)) if steps[1:] else None
        return exposed is not None and not exposed.fails

    def _faulty_node(self, steps: Sequence[int]) -> Found | None:
        limit = TensorTolerance(
            max(self._tolerance.value, self._rounding.value), sharp=self._tolerance.sharp
        )
        cuts = dataclasses.replace(
            self._cuts, inputs=self._theirs, tolerance=limit, non_finite=False
        )
        # Splicing is the quicker way to faults that take several nodes, where it can be used.
        most = 1 if self._wrong and not self._cuts.non_finite else OVERLAP
        chances = iter(range(_MOST_SUSPECTS))
        for names in self._survey.suspects(steps, limit, carry=bool(self._wrong)):
            if self._lowered and self._cuts.non_finite:
                names.sort(key=lambda name: not self._survey.own[name].adds_non_finite)
            for (place, name), _ in zip(enumerate(names), chances, strict=False):
                if attempt := cuts.smallest(name, most=most):
                    return self._found(attempt, names[place + 1 :])
                verdict = verdicts.of_exposure(self._flow, name, self._survey.own[name])
                self.unconfirmed = self.unconfirmed or verdict
        return None

    def _survives_exposure(self, output: str) -> bool:
        return self._survey.carried[output].needs >= _SURVIVING_SHARE * self._wrong[output].needs

    def _is_only_rounding(self, splicer: SpliceSearch, output: str) -> bool:
        """Given that no node errs by more than rounding can. In fp32, most round far less."""
        found = self._wrong[output]
        if self._precision is not FP32 or found.half or found.needs == math.inf:
            return True
        return found.needs <= _BEYOND_ROUNDING * splicer.rounding_effect()

    def _by_splicing(self, output: str, survives: bool, shrink: bool) -> Found | None:
        splicer, error = SpliceSearch(self._cuts, output), self._wrong[output].needs
        rounding = self._is_only_rounding(splicer, output)
        if (
            survives
            and rounding
            and all(map(self._rounding.passes, self._survey.unmasked.values()))
        ):
            return None
        splice = splicer.culprit(error)
        if splice is None or (survives and len(splice.attempt.piece.steps) > OVERLAP):
            return None
        cut = splice.attempt
        unmasked = (
            sharp_difference(cut.actual[n], cut.expected[n], self._precision) for n in cut.wrong
        )
        slight = all(map(self._rounding.passes, unmasked))
        if not (slight or all(map(self._tolerance.passes, cut.wrong.values()))):
            return self._found(cut)
        crossing = first_beyond(self._flow, splicer.carried(splice), output, self._tolerance)
        if not (slight and rounding):
            return self._amplified(splice, crossing, error)
        own = {cut.worst: cut.wrong[cut.worst].needs}
        verdict = verdicts.of_rounding(self._flow, crossing, own, self._lowered)
        return Found(verdict, self._cuts.smallest(crossing) if shrink else None)

    def _amplified(self, splice: Splice, crossing: str, error: float) -> Found:
        flow, cut, growth = self._flow, splice.attempt, None
        if splice.effect > self._tolerance.value:
            onward = flow.between(range(cut.piece.steps[0], flow.makers[crossing] + 1))
            growth = self._cuts.failing({*cut.piece.steps, *onward}, crossing)
        verdict = verdicts.of_small_fault(flow, splice, error, growth)
        if growth:
            return Found(verdict, growth)
        failing = float(f"{cut.wrong[cut.worst].needs / 2:.1g}")
        return Found(verdict, cut, TensorTolerance(failing, True))

    def _built_up(self, output: str, shrink: bool) -> Found:
        flow, survey = self._flow, self._survey
        crossing = first_beyond(flow, survey.carried, output, self._tolerance)
        leading = flow.made_by(flow.upstream([crossing]))
        own = {name: survey.own[name].needs for name in leading if name in survey.own}
        verdict = verdicts.of_rounding(flow, crossing, own, self._lowered)
        return Found(verdict, self._cuts.smallest(crossing) if shrink else None)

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
        if (earliest := self._cuts.earliest()) is None:
            return None
        return self._found(self._cuts.smallest(earliest.worst, earliest.piece.steps) or earliest)
