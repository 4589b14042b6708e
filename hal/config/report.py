"""What became of each option, and where each node runs."""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hal.errors import printable


class Status(enum.StrEnum):
    APPLIED = "applied"
    """The runtime did it."""
    EMULATED = "emulated"
    """hal did it for the runtime."""
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class Outcome:
    """What became of one option. `value` is the one in effect, and `source` says who chose it."""

    value: Any
    status: Status
    reason: str
    source: str


@dataclass(frozen=True)
class Placement:
    """Where one node of the model runs."""

    name: str
    op_type: str
    backend: str
    device: str
    reason: str = ""


class Report(Mapping[str, Outcome]):
    """Outcomes by option name. A backend's own options are named like `onnxruntime.spinning`."""

    def __init__(self, outcomes: Mapping[str, Outcome]) -> None:
        self._outcomes = outcomes

    def __getitem__(self, name: str) -> Outcome:
        return self._outcomes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._outcomes))  # A run on another thread may add to them.

    def __len__(self) -> int:
        return len(self._outcomes)

    def __repr__(self) -> str:
        lines = "\n".join(
            f"{name} = {outcome.value} ({outcome.source}): {outcome.status}"
            + (f", {outcome.reason}" if outcome.reason else "")
            for name, outcome in self.items()
        )
        return printable(lines)
