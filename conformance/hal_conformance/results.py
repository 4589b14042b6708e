"""What a run of the suite found, and its JSON form."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from hal.errors import printable

DEFAULT_TIMEOUT = 60

Group = Literal["contract", "options", "operators", "graphs"]
Form = Literal["shipped", "constant"]
Outcome = Literal["pass", "refused", "permitted", "wrong", "crash", "hang"]

GROUPS: tuple[Group, ...] = get_args(Group)
FORMS: tuple[Form, ...] = get_args(Form)
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
FAILURES = ("wrong", "crash", "hang")
_LABELS = {
    "contract": "contract",
    "options": "options",
    "shipped": "nodes, as shipped",
    "constant": "nodes, constant",
    "operators": "declared operators",
    "graphs": "graphs",
}


@dataclass(frozen=True)
class Result:
    id: str
    group: Group
    outcome: Outcome
    reason: str = ""
    form: Literal["", Form] = ""
    operator: str = ""
    seconds: float = 0.0

    @property
    def name(self) -> str:
        """What the two forms of an operator case share."""
        return self.id.removesuffix(":constant")

    @property
    def failed(self) -> bool:
        return self.outcome in FAILURES

    def __str__(self) -> str:
        reason = self.reason.strip().replace("\n", "\n    ")
        return printable(f"{self.outcome.upper()} {self.id}: {reason}")


def count(results: Iterable[Result]) -> dict[str, int]:
    found = Counter(result.outcome for result in results)
    return {outcome: found[outcome] for outcome in OUTCOMES}


@dataclass(frozen=True)
class Run:
    """The results of one backend."""

    backend: str
    version: str
    onnx: str
    verify: bool
    whole: bool
    """No case was left out."""
    seconds: float
    results: tuple[Result, ...]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.failed]

    def by(self, trait: str, values: Iterable[str]) -> dict[str, dict[str, int]]:
        """The counts for each group or form that has any results."""
        parts = {v: [r for r in self.results if getattr(r, trait) == v] for v in values}
        return {value: count(part) for value, part in parts.items() if part}

    def breakdown(self) -> dict[str, dict[str, int]]:
        """The rows of a summary for people."""
        parts: dict[str, list[Result]] = {label: [] for label in _LABELS.values()}
        for result in self.results:
            parts[_LABELS[result.form or result.group]].append(result)
        rows = {label: count(part) for label, part in parts.items() if part}
        return rows | {"total": count(self.results)}

    @property
    def pass_in_either_form(self) -> int:
        return len({r.name for r in self.results if r.form and r.outcome == "pass"})

    @property
    def caveats(self) -> str:
        """What makes it less than a whole run."""
        notes = {"some cases only": not self.whole, "verification off": not self.verify}
        return ", ".join(note for note, holds in notes.items() if holds)

    def to_json(self) -> dict[str, Any]:
        return {
            **count(self.results),
            "groups": self.by("group", GROUPS),
            "forms": self.by("form", FORMS),
            "pass_in_either_form": self.pass_in_either_form,
            **vars(self),
            "results": [vars(result) for result in self.results],
        }


def runs_to_json(runs: list[Run]) -> dict[str, Any]:
    """The counts are at the top level, whether there is one backend or several."""
    if len(runs) == 1:
        return runs[0].to_json()
    totals = count(result for run in runs for result in run.results)
    return {**totals, "runs": [run.to_json() for run in runs]}


def read_runs(path: Path) -> list[Run]:
    """What `runs_to_json` gave, from a file. Raises ValueError for anything else."""
    from pydantic import TypeAdapter

    saved = json.loads(path.read_bytes())
    runs = (isinstance(saved, dict) and saved.get("runs")) or [saved]
    return TypeAdapter(list[Run]).validate_python(runs)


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
