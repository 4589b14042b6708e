"""What a run of the suite found, and its JSON form."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

GROUPS = ("contract", "options", "operators", "graphs")
FORMS = ("shipped", "constant")
FAILURES = ("wrong", "crash", "hang")
OUTCOMES = ("pass", "refused", "permitted", *FAILURES)
_LABELS = {
    "contract": "contract",
    "options": "options",
    "shipped": "node cases, as shipped",
    "constant": "node cases, constant inputs",
    "operators": "declared operators",
    "graphs": "graphs",
}


@dataclass(frozen=True)
class Result:
    id: str
    group: str
    outcome: str
    reason: str = ""
    form: str = ""
    operator: str = ""
    seconds: float = 0.0

    def __post_init__(self) -> None:
        if (
            self.outcome not in OUTCOMES
            or self.group not in GROUPS
            or self.form not in ("", *FORMS)
        ):
            raise ValueError(f"{self.id} has an unknown outcome, group or form")

    @property
    def name(self) -> str:
        """What the two forms of an operator case share."""
        return self.id.removesuffix(":constant")

    @property
    def failed(self) -> bool:
        return self.outcome in FAILURES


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

    def to_json(self) -> dict[str, Any]:
        return {
            **count(self.results),
            "groups": self.by("group", GROUPS),
            "forms": self.by("form", FORMS),
            "pass_in_either_form": self.pass_in_either_form,
            **vars(self),
            "results": [vars(result) for result in self.results],
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        fields = {name: saved[name] for name in cls.__dataclass_fields__}
        return cls(**fields | {"results": tuple(Result(**item) for item in saved["results"])})


def runs_to_json(runs: list[Run]) -> dict[str, Any]:
    """The counts are at the top level, whether there is one backend or several."""
    if len(runs) == 1:
        return runs[0].to_json()
    totals = count(result for run in runs for result in run.results)
    return {**totals, "runs": [run.to_json() for run in runs]}


def runs_from_json(saved: Mapping[str, Any]) -> list[Run]:
    return [Run.from_json(run) for run in saved.get("runs", [saved])]
