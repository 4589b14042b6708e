"""Which backend runs which nodes, as the cache keeps it."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from hal.model import Model


@dataclass(frozen=True)
class Part:
    native: bool
    """It runs on the chosen backend."""
    nodes: list[int]
    file: str | None = None
    """None stands for the model itself."""


@dataclass(frozen=True)
class Split:
    parts: list[Part]
    reasons: dict[int, str]
    """Why a node falls back, by its index."""
    per_shape: bool = False
    """Each set of input shapes has a split of its own, and this is only what to expect."""

    @classmethod
    def whole(cls, model: Model, native: bool, reasons: dict[int, str]) -> Self:
        return cls([Part(native, list(range(len(model.description.nodes))))], reasons)

    @property
    def has_native(self) -> bool:
        return any(part.native for part in self.parts)

    def for_each_shape(self) -> Self:
        return dataclasses.replace(self, per_shape=True)

    def to_json(self) -> dict[str, Any]:
        parts = [vars(part) for part in self.parts]
        return {"parts": parts, "reasons": [*self.reasons.items()], "per_shape": self.per_shape}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        parts = [Part(**part) for part in record["parts"]]
        return cls(parts, dict(record["reasons"]), record["per_shape"])
