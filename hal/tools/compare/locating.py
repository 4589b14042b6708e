"""Choosing what to search for a mismatch, and saying what couldn't be searched."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hal.errors import Error
from hal.session.difference import Difference
from hal.tensors import Feeds
from hal.tools.compare import saving
from hal.tools.compare.derived import where_the_loss_passes
from hal.tools.compare.flow import Flow, Piece
from hal.tools.compare.results import Divergence, Reproduction, Tolerance
from hal.tools.compare.search import Search
from hal.tools.compare.sides import Result, Side

_NOT_IN_A_CUT = (
    "No node can be named: no cut of the model shows the mismatch. It may need free dimensions, "
    "which a cut fixes, or it may not happen on every run."
)


@dataclass
class Locator:
    feeds: Feeds
    tolerance: Tolerance
    folder: Path | None
    """Where to save the smallest failing cut."""
    divergence: Divergence | None = None
    saved: Reproduction | None = None
    checked_each_node: bool = False
    notes: list[str] = field(default_factory=list)

    def locate(self, expected: Result, actual: Result, wrong: Mapping[str, Difference]) -> None:
        """`wrong` has the outputs that differ. With none and no error, each node is checked."""
        if expected.error or (not actual.error and _has_more_non_finite(expected, actual)):
            expected, actual = actual, expected
            wrong = {
                k: v
                for k, v in actual.differences(expected, self.tolerance.measure).items()
                if k in wrong
            }
        if expected.side.plan.runs.digest == actual.side.plan.runs.digest:
            self._search(expected, actual, wrong)
        else:
            self._between_graphs(expected, actual, wrong)

    def _search(self, trusted: Result, suspect: Result, wrong: Mapping[str, Difference]) -> None:
        plan, mismatch = suspect.side.plan, bool(wrong or suspect.error)
        if plan.runs is not plan.model:
            self.notes.append(f"The nodes are those of {plan.runs.name}, which tuning derived.")
        # What is folded away can be at fault too, but runtimes refuse more cuts that keep it.
        folded = None
        for verbatim in (False, True)[: 1 + mismatch]:
            flow = Flow(plan.runs, self.feeds, verbatim)
            if flow.steps == folded:
                break
            folded, search = flow.steps, Search(flow, trusted, suspect, wrong, self.tolerance)
            if found := search.run(shrink=self.folder is not None):
                self.divergence = found.divergence
                if self.folder and found.attempt:
                    sides, tolerance = (trusted.side, suspect.side), found.tolerance
                    self._save(self.folder, found.attempt.piece, sides, tolerance or self.tolerance)
                return
        if mismatch:
            self.notes.append(_NOT_IN_A_CUT)
        elif search.obstacle:
            self.notes.append(f"The nodes couldn't be checked one by one: {search.obstacle}")
        elif doubt := search.unconfirmed:
            self.notes.append(f"Node {doubt.node!r} is in doubt. {doubt.explanation}")
        else:
            self.checked_each_node = True
            self.notes.append("Each node agrees too, on the same inputs.")

    def _save(
        self, folder: Path, piece: Piece, sides: tuple[Side, Side], tolerance: Tolerance
    ) -> None:
        try:
            self.saved = saving.save(folder, piece, *sides, tolerance)
        except (Error, OSError) as error:  # The finding is worth having without it.
            self.notes.append(f"The failing cut can't be written to {folder}: {error}")

    def _between_graphs(
        self, expected: Result, actual: Result, wrong: Mapping[str, Difference]
    ) -> None:
        """First, whether each side computes its own graph as the reference does."""
        for result in (actual, expected):
            side = result.side
            if side.is_reference and not result.error:
                continue
            reference = Side.reference(side.plan.runs, side.plan.context, side.progress)
            own = reference.run_whole(self.feeds)
            if own.error:
                self.notes.append(f"The reference fails on {side.plan.runs.name}: {own.error}")
                return
            differences = result.differences(own).items()
            its_wrong = {
                k: v for k, v in differences if k in wrong and not self.tolerance.passes(v)
            }
            if its_wrong or not wrong:
                self._search(own, result, its_wrong)
                return
        # The caller's own model first, so that the node named is one that they know.
        sides = sorted((expected.side, actual.side), key=lambda s: s.plan.runs is not s.plan.model)
        first, second = (Flow(side.plan.runs, self.feeds) for side in sides)
        output = max(wrong, key=lambda name: wrong[name].needs)
        self.divergence = where_the_loss_passes(
            (first, second), (sides[0], sides[1]), output, self.tolerance
        )


def _has_more_non_finite(one: Result, other: Result) -> bool:
    return any(found.adds_non_finite for found in one.differences(other).values())
