"""One way of running the model, and what the search found out about it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self


@dataclass(frozen=True)
class Candidate:
    backend: str
    traits: Mapping[str, str] = field(default_factory=dict)
    """What sets it apart from the backend's defaults, in words, by the knob that was turned."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    derived: Path | None = None
    lossy: bool = False

    @property
    def name(self) -> str:
        return ", ".join([self.backend, *filter(None, self.traits.values())])

    def changed(
        self,
        knob: str,
        trait: str,
        fields: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        lossy: bool = False,
    ) -> Self:
        return dataclasses.replace(
            self,
            traits={**self.traits, knob: trait},
            fields={**self.fields, **(fields or {})},
            options={**self.options, **(options or {})},
            lossy=self.lossy or lossy,
        )


@dataclass
class Attempt:
    """One line of the table of candidates."""

    candidate: str
    speedup: float | None = None
    """Over the first line, where it could be timed."""
    accuracy: str = ""
    verdict: str = ""
    """"chosen", or why it lost."""
