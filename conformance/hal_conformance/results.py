"""What a run of the suite found, and its JSON form."""

import dataclasses
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from hal.errors import printable
from hal_conformance.causes import signature

DEFAULT_TIMEOUT = 60

Group = Literal["contract", "options", "operators", "graphs"]
Form = Literal["shipped", "constant"]
Outcome = Literal["pass", "refused", "permitted", "wrong", "crash", "hang"]

GROUPS: tuple[Group, ...] = get_args(Group)
FORMS: tuple[Form, ...] = get_args(Form)
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
FAILURES = ("wrong", "crash", "hang")
BROKEN_PROMISE = "it declares an operator and fails some of its cases"
WITHOUT_THE_RUNTIME = (
    "For a backend that converts models, a pass may come from other operators that hal rewrote the "
    "node into. hal itself computes the outputs that are constant or empty, so such cases of "
    "Shape, Size or Constant pass without the runtime."
)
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
    float32: bool | None = None
    """Whether a node case computes in float32 alone."""
    command: str = ""
    """With `--dump`, one that shows the failure again."""

    @property
    def name(self) -> str:
        """What the two forms of an operator case share."""
        return self.id.removesuffix(":constant")

    @property
    def failed(self) -> bool:
        return self.outcome in FAILURES

    @property
    def cause(self) -> str:
        """A wrong output or a dead process says little by itself, so its operator is part of it."""
        text = signature(self.reason)
        vague = re.search(r"output '…'|signal \d|no answer within", text)
        return f"{self.outcome}{f' in {self.operator}' * bool(vague and self.operator)}: {text}"

    def __str__(self) -> str:
        reason = self.reason.strip().replace("\n", "\n    ")
        return printable(f"{self.outcome.upper()} {self.id}: {reason}")


def count(results: Iterable[Result]) -> dict[str, int]:
    found = Counter(result.outcome for result in results)
    return {outcome: found[outcome] for outcome in OUTCOMES}


def by_cause(results: Iterable[Result]) -> dict[str, list[Result]]:
    """The commonest cause comes first."""
    groups: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        groups[result.cause].append(result)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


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
    flags: str = ""
    """What `--context` and `--fallback` set."""
    sizes: dict[str, int] = field(default_factory=dict)
    """How many cases each chosen group has in all, which tells when merged runs are whole."""
    removed: tuple[str, ...] = ()
    """Cases that `--failed` named and that no longer exist, such as one for a declared operator."""

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.failed]

    @property
    def causes(self) -> dict[str, list[Result]]:
        return by_cause(self.failures)

    @property
    def verdict(self) -> str:
        if not (causes := len(self.causes)):
            return "no failures"
        return f"{len(self.failures)} failed, with {causes} cause{'s' * (causes > 1)}"

    @property
    def setup(self) -> str:
        """Only runs that agree in this can be merged."""
        return f"{self.backend} {self.version}, onnx {self.onnx} {self.flags}".strip()

    def updated(self, later: "Run") -> "Run":
        """With the results of a later run in place of its own, case by case."""
        if later.whole:
            return later
        counts = Counter(result.group for result in later.results)
        redone = {group for group in GROUPS if counts[group] == later.sizes.get(group)}
        kept = [r for r in self.results if r.group not in redone and r.id not in later.removed]
        by_id = {result.id: result for result in (*kept, *later.results)}
        for failure in later.failures:  # It may contradict an earlier verdict on its operator.
            promise = by_id.get(f"declared.{failure.operator}")
            if promise and not promise.failed and failure.float32 and "_expanded" not in failure.id:
                reason = f"{BROKEN_PROMISE}\n{failure.id}"
                by_id[promise.id] = dataclasses.replace(promise, outcome="wrong", reason=reason)
        results = sorted(by_id.values(), key=lambda result: GROUPS.index(result.group))
        sizes, counts = self.sizes | later.sizes, Counter(result.group for result in results)
        complete = all(group in sizes and counts[group] >= sizes[group] for group in GROUPS)
        return dataclasses.replace(
            later,
            verify=later.verify and (self.verify or len(results) == len(later.results)),
            whole=self.whole or complete,
            seconds=round(self.seconds + later.seconds, 1),
            results=tuple(results),
            sizes=sizes,
        )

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
    def has_node_cases(self) -> bool:
        return any(result.form for result in self.results)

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
            "causes": {cause: [r.id for r in found] for cause, found in self.causes.items()},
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
    return [_with_types(run) for run in TypeAdapter(list[Run]).validate_python(runs)]


def _with_types(run: Run) -> Run:
    """Older files don't say which node cases are float32."""
    if all(result.float32 is not None for result in run.results if result.form):
        return run
    from hal_conformance.node_cases import node_cases

    names = {case.name for case in node_cases() if case.float32}
    typed = (dataclasses.replace(r, float32=r.name in names) if r.form else r for r in run.results)
    return dataclasses.replace(run, results=tuple(typed))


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
        return len(self._names(*FAILURES))

    @property
    def passing(self) -> int:
        """In at least one form, and failing in neither."""
        return len(self._names("pass") - self._names(*FAILURES))

    @property
    def permitted(self) -> int:
        return len(self._names("permitted") - self._names("pass", *FAILURES))

    @property
    def refused(self) -> int:
        """In every form."""
        return self.total - self.passing - self.permitted - self.failing

    @property
    def needs_constants(self) -> bool:
        """Some case passes only once its later inputs are constants."""
        shipped = {r.name for r in self.results if r.form == "shipped" and r.outcome == "refused"}
        return bool(shipped & self._names("pass"))


def by_operator(runs: Sequence[Run], float32: bool) -> dict[str, list[Support]]:
    """For each operator in alphabetical order, each run's support in float32 or in other types."""
    table: dict[str, list[Support]] = defaultdict(lambda: [Support() for _ in runs])
    for column, run in enumerate(runs):
        for result in run.results:
            if result.form and result.float32 == float32:
                table[result.operator][column].results.append(result)
    return {operator: table[operator] for operator in sorted(table, key=str.lower)}
