"""What a comparison found, and the tolerance that it is judged by."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from hal.errors import printable
from hal.session.difference import Difference, difference
from hal.session.verification.tolerance import Precision, ValueTolerance, distance, tensors_of

Cause = Literal["node", "fusion", "nodes", "overflow", "failure", "rounding", "tuning"]


def sharp_difference(actual: Any, expected: Any, precision: Precision) -> Difference:
    """Each value is judged by its own scale, which a mask of -1e4 leaves as it was."""
    found = difference(actual, expected)
    if not (found.unequal or found.needs) or found.needs == math.inf:
        return found
    needs = found.needs
    for a, e in zip(*(tensors_of({"": v}).values() for v in (actual, expected)), strict=True):
        tolerance, apart = ValueTolerance(e, precision), distance(a, e)
        if tolerance.share:
            needs = float(np.max(apart / tolerance.at(e) * tolerance.share, initial=needs))
        elif apart.any():
            return dataclasses.replace(found, needs=math.inf)
    return dataclasses.replace(found, needs=needs, relative=needs)


@dataclass(frozen=True)
class TensorTolerance:
    """The share of a tensor's scale by which it may differ."""

    value: float
    stated: bool = False
    """The caller chose it, so it holds for fp16 tensors too."""
    sharp: Precision | None = None
    """With this, a tensor's huge values don't set the scale of the rest, as in verification."""

    def measure(self, actual: Any, expected: Any) -> Difference:
        if self.sharp:
            return sharp_difference(actual, expected, self.sharp)
        return difference(actual, expected)

    def passes(self, difference: Difference) -> bool:
        return difference.needs <= self.value if self.stated else not difference.beyond(self.value)


@dataclass(frozen=True)
class Divergence:
    """The first node that diverges, and why it does."""

    node: str
    op_type: str
    cause: Cause
    explanation: str
    nodes: tuple[str, ...] = ()
    """Those of the cut that confirmed it, which for a fusion are those that go wrong together."""
    others: tuple[str, ...] = ()
    """Later nodes that were seen to differ on the same inputs too."""


@dataclass(frozen=True)
class Reproduction:
    """The smallest failing model that was found, with its inputs."""

    model: Path
    inputs: Path
    nodes: int
    command: str


@dataclass(frozen=True, repr=False)
class Comparison:
    """Made by `hal.compare`."""

    expected: str
    """The side that the other is measured against."""
    actual: str
    tolerance: float
    outputs: Mapping[str, Difference]
    """Empty if a side gave no result."""
    mismatched: tuple[str, ...] = ()
    """The outputs that differ by more than the tolerance."""
    failure: str = ""
    """The error of the side that gave no result."""
    divergence: Divergence | None = None
    saved: Reproduction | None = None
    notes: tuple[str, ...] = ()
    """What couldn't be compared, searched or saved, and why."""

    @property
    def matches(self) -> bool:
        return not (self.mismatched or self.failure or self.divergence)

    def __bool__(self) -> bool:
        return self.matches

    def verdict(self) -> str:
        sides, within = f"{self.actual} and {self.expected}", f"a tolerance of {self.tolerance:g}"
        if self.failure:
            return f"Mismatch: {self.failure}"
        if self.mismatched:
            first, more = self.mismatched[0], self.mismatched[1:]
            counted = f" Other outputs that differ: {listed(more)}." if more else ""
            how = f"output {first!r} {self.outputs[first]}.{counted}"
            return f"Mismatch between {sides}, at {within}: {how}"
        if self.divergence:
            return f"Mismatch between {sides}, at {within}, in a node and not in the outputs."
        return f"Match: {sides} agree within {within}."

    def __str__(self) -> str:
        lines = [self.verdict()]
        if found := self.divergence:
            lines += [f"First node to diverge: {found.node!r} ({found.op_type})", found.explanation]
            if found.others:
                lines.append(f"Later nodes that differ too: {listed(found.others)}")
        lines += self.notes
        if saved := self.saved:
            size = f"{saved.nodes} node{'s' * (saved.nodes != 1)}"
            lines += [f"Saved a model of {size} and its inputs. To repeat:", f"  {saved.command}"]
        return printable("\n".join(lines))

    def __repr__(self) -> str:
        return f"<hal.Comparison: {printable(self.verdict())}>"

    def to_json(self) -> dict[str, Any]:
        """JSON has no infinity, so an error that no number describes is null."""
        saved = self.saved
        return {
            "matches": self.matches,
            "expected": self.expected,
            "actual": self.actual,
            "tolerance": self.tolerance,
            "failure": self.failure or None,
            "outputs": [self._output_json(name) for name in self.outputs],
            "divergence": self.divergence and dataclasses.asdict(self.divergence),
            "saved": saved
            and vars(saved) | {"model": str(saved.model), "inputs": str(saved.inputs)},
            "notes": list(self.notes),
        }

    def _output_json(self, name: str) -> dict[str, Any]:
        found = self.outputs[name]
        numbers = {
            "absolute_error": found.absolute,
            "relative_error": found.relative,
            "cosine": found.cosine,
            "passing_tolerance": found.needs,
        }
        return {
            "name": name,
            "matches": name not in self.mismatched,
            **{k: v if v is not None and math.isfinite(v) else None for k, v in numbers.items()},
            "nans": dict(zip(("expected", "actual"), found.nans, strict=True)),
            "infinities": dict(zip(("expected", "actual"), found.infinities, strict=True)),
            "unequal": found.unequal,
            "size": found.size,
            "flaw": found.flaw or None,
        }


def listed(names: tuple[str, ...], most: int = 6) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
