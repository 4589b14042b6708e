"""How well each backend supports each operator, which the scoreboard and the docs both show."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from hal_conformance.results import Result, Run


@dataclass
class Support:
    """One operator on one backend. Each number counts node cases, whatever their form."""

    results: list[Result] = field(default_factory=list)

    def _names(self, *outcomes: str) -> set[str]:
        return {result.name for result in self.results if result.outcome in outcomes}

    @property
    def total(self) -> int:
        return len({result.name for result in self.results})

    @property
    def failing(self) -> int:
        return len({result.name for result in self.results if result.failed})

    @property
    def passing(self) -> int:
        """In at least one form, and failing in neither."""
        return len(self._names("pass") - {r.name for r in self.results if r.failed})

    @property
    def permitted(self) -> int:
        return len(self._names("permitted") - self._names("pass"))

    @property
    def needs_constants(self) -> bool:
        """Some case passes only once its later inputs are constants."""
        shipped = {r.name for r in self.results if r.form == "shipped" and r.outcome == "refused"}
        return bool(shipped & self._names("pass"))


def by_operator(runs: Sequence[Run]) -> dict[str, list[Support]]:
    """For each operator in alphabetical order, its support in each run."""
    table: dict[str, list[Support]] = defaultdict(lambda: [Support() for _ in runs])
    for column, run in enumerate(runs):
        for result in run.results:
            if result.form:
                table[result.operator][column].results.append(result)
    return {operator: table[operator] for operator in sorted(table, key=str.lower)}


def caveats(run: Run) -> str:
    """What makes a run less than a whole one."""
    notes = {"some cases only": not run.whole, "verification off": not run.verify}
    return ", ".join(note for note, holds in notes.items() if holds)
