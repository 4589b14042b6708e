"""One way of running the model, and what the search found out about it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from hal.plugin.tuning import Variant


@dataclass(frozen=True)
class Candidate:
    backend: str
    traits: Mapping[str, str] = field(default_factory=dict)
    """What sets it apart from the backend's defaults, in words, by the knob that was turned."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    derived: Path | None = None
    lossy: bool = False
    while_tuning: Mapping[str, Any] = field(default_factory=dict)
    """Further options, which its trial has and its entry doesn't."""

    @classmethod
    def of(cls, backend: str, variant: Variant) -> Self:
        return cls(
            backend,
            {variant.name: variant.name},
            options=variant.options,
            lossy=variant.lossy,
            while_tuning=variant.while_tuning,
        )

    @property
    def name(self) -> str:
        return ", ".join([self.backend, *filter(None, self.traits.values())])

    def changed(
        self, knob: str, trait: str, fields: Mapping[str, Any] | None = None, lossy: bool = False
    ) -> Self:
        return self.joined(Candidate(self.backend, {knob: trait}, fields or {}, lossy=lossy))

    def joined(self, other: "Candidate") -> Self:
        """With the other's settings laid over its own."""
        return dataclasses.replace(
            self,
            traits={**self.traits, **other.traits},
            fields={**self.fields, **other.fields},
            options={**self.options, **other.options},
            lossy=self.lossy or other.lossy,
            while_tuning={**self.while_tuning, **other.while_tuning},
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
