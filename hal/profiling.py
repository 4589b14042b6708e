"""`Profile`: where the time of a session's runs went."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Event:
    """Times are in seconds, and `start` counts from the start of the run."""

    kind: Literal["piece", "node"]
    """A piece is one network: the whole model, unless a fallback splits it. It holds its nodes."""
    name: str
    op_type: str
    backend: str
    device: str
    start: float
    duration: float


@dataclass(frozen=True)
class Run:
    tag: str | None
    thread: int
    start: float
    """In seconds since the session was loaded."""
    duration: float
    events: tuple[Event, ...]


@dataclass(frozen=True)
class Profile:
    name: str
    runs: tuple[Run, ...]
