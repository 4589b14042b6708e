"""What became of each option, and where each node runs."""

import enum
import inspect
import os
import traceback
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hal.errors import BackendWarning, OptionWarning, UnsupportedError, printable

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
APPLICATION = "application"
"""The source of what a program chose for plain ONNX Runtime. Its user can't change that."""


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


@dataclass(frozen=True)
class LiveReport:
    """The outcomes that a `Report` shows, as they are written, and the warnings about them."""

    backend: str = ""
    service: str | None = None
    """The Context's `name`."""
    strict: bool = False
    quiet: bool = False
    """It is for a further network of a session, which has given its warnings already."""
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    def in_effect(self, name: str) -> Any:
        """The option's value as it is reported, if it is."""
        outcome = self.outcomes.get(name)
        return outcome and outcome.value

    def warn(self, message: str) -> None:
        if not self.quiet:
            self._warn(message, BackendWarning)

    def warn_or_raise_unsupported(self, *names: str) -> None:
        """Warn once or, under `strict`, raise. Without names, it covers all the options."""
        unasked = ("default",) if self.strict else ("default", APPLICATION)
        problems = "; ".join(
            f"{name} ({outcome.reason})"
            for name, outcome in self.outcomes.items()
            if outcome.status is Status.UNSUPPORTED
            and outcome.source not in unasked
            and (name in names or not names)
        )
        if not problems:
            return
        message = f"unsupported on {self.backend}: {problems}"
        if self.strict:
            raise UnsupportedError(printable(message))
        self._warn(message, OptionWarning)

    def _warn(self, message: str, category: type[Warning]) -> None:
        """It points at the nearest code outside hal and its plugins' hooks."""
        files = [
            frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe())
        ]
        outermost = max(level for level, file in enumerate(files, 1) if file.startswith(_PACKAGE))
        named = f"{self.service}: {message}" if self.service else message
        warnings.warn(printable(named), category, stacklevel=outermost + 1)
