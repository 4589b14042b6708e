"""`Profile`: where the time of a session's runs went."""

import dataclasses
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from hal.storage import files

_MICROSECONDS = 1e6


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

    @property
    def end(self) -> float:
        return self.start + self.duration


@dataclass(frozen=True)
class Run:
    tag: str | None
    thread: int
    start: float
    """In seconds since the session was loaded."""
    duration: float
    events: tuple[Event, ...]
    """Each piece, followed by its nodes."""

    def pieces(self) -> list[tuple[Event, list[Event]]]:
        found: list[tuple[Event, list[Event]]] = []
        for event in self.events:
            if event.kind == "piece":
                found.append((event, []))
            else:
                found[-1][1].append(event)
        return found

    def leaves(self) -> Iterator[Event]:
        """The nodes, and the pieces whose backend doesn't time its nodes."""
        for piece, nodes in self.pieces():
            yield from nodes or [piece]


@dataclass(frozen=True)
class Total:
    """The events of one node, operator type or piece, as a mean over the runs."""

    kind: Literal["piece", "node", "operator"]
    name: str
    op_type: str
    backend: str
    device: str
    calls: float
    seconds: float
    share: float
    """Of the whole run. Shares add up to more than 1 where nodes overlap."""


def _covered(events: Iterable[Event]) -> float:
    """The time during which at least one of the events was under way."""
    total, reached = 0.0, float("-inf")
    for event in sorted(events, key=lambda event: event.start):
        total += max(0, event.end - max(event.start, reached))
        reached = max(reached, event.end)
    return total


@dataclass(frozen=True, repr=False)
class Profile:
    """Made by `session.profile()`. Its figures are means over `runs`, in seconds."""

    name: str
    runs: tuple[Run, ...]
    groups: int = 1
    """Where a trimmed request took several runs, the figures are sums over so many."""

    def after(self, warm_up: int) -> Self:
        """Without the first runs."""
        return dataclasses.replace(self, runs=self.runs[warm_up:])

    def _mean(self, of_run: Callable[[Run], float]) -> float:
        return sum(map(of_run, self.runs)) * self.groups / (len(self.runs) or 1)

    @property
    def seconds(self) -> float:
        return self._mean(lambda run: run.duration)

    @property
    def outside_nodes(self) -> float:
        """Inside the pieces that time their nodes, and in none of those nodes."""
        return self._mean(
            lambda run: sum(
                max(0, piece.duration - _covered(nodes)) for piece, nodes in run.pieces() if nodes
            )
        )

    @property
    def outside_pieces(self) -> float:
        """hal's own work before, between and after the pieces."""
        return self._mean(lambda run: max(0, run.duration - _covered(p for p, _ in run.pieces())))

    def _totals(self, keyed: Iterable[tuple[Any, str, Event]]) -> list[Total]:
        groups: defaultdict[tuple[Any, str, str, str, str], list[float]] = defaultdict(list)
        for kind, name, event in keyed:
            groups[kind, name, event.op_type, event.backend, event.device].append(event.duration)
        count, whole = len(self.runs) / self.groups, sum(run.duration for run in self.runs) or 1
        return [
            Total(*key, len(times) / count, sum(times) / count, sum(times) / whole)
            for key, times in groups.items()
        ]

    def _leaves(self) -> Iterator[Event]:
        return (event for run in self.runs for event in run.leaves())

    @property
    def pieces(self) -> list[Total]:
        """In running order."""
        return self._totals((p.kind, p.name, p) for run in self.runs for p, _ in run.pieces())

    @property
    def nodes(self) -> list[Total]:
        """Slowest first. A piece stands in for its nodes where its backend doesn't time them."""
        totals = self._totals((event.kind, event.name, event) for event in self._leaves())
        return sorted(totals, key=lambda total: -total.seconds)

    @property
    def operators(self) -> list[Total]:
        """Like `nodes`, with those of one type, backend and device added up."""
        totals = self._totals(
            ("operator", e.op_type, e) if e.kind == "node" else (e.kind, e.name, e)
            for e in self._leaves()
        )
        return sorted(totals, key=lambda total: -total.seconds)

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "runs": len(self.runs) // self.groups,
            "seconds": self.seconds,
            "outside_nodes": self.outside_nodes,
            "outside_pieces": self.outside_pieces,
            **{
                table: [dataclasses.asdict(total) for total in getattr(self, table)]
                for table in ("pieces", "operators", "nodes")
            },
        }

    def trace(self) -> dict[str, Any]:
        """In Chrome's trace event format, with a track for each calling thread."""
        events = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": self.name}}]
        tracks: dict[str, int] = {}

        def add(
            track: str, name: str, kind: str, start: float, seconds: float, **more: Any
        ) -> None:
            if track not in tracks:
                tracks[track] = len(tracks) + 1
                label = {"name": "thread_name", "args": {"name": track}}
                events.append({"ph": "M", "pid": 1, "tid": tracks[track], **label})
            times = {"ts": start * _MICROSECONDS, "dur": seconds * _MICROSECONDS}
            place = {"ph": "X", "pid": 1, "tid": tracks[track]}
            events.append({**place, "name": name, "cat": kind, **times, "args": more})

        for run in self.runs:
            track = f"thread {run.thread}"
            add(track, run.tag or "run", "run", run.start, run.duration, tag=run.tag)
            for lane, event in _in_lanes(run):
                add(
                    f"{track}, in parallel ({lane})" if lane else track,
                    *(event.name, event.kind, run.start + event.start, event.duration),
                    op_type=event.op_type,
                    backend=event.backend,
                    device=event.device,
                    tag=run.tag,
                )
        return {"traceEvents": events, "displayTimeUnit": "ms"}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a file that Perfetto and chrome://tracing open."""
        with files.replacing(Path(path)) as file:
            file.write(json.dumps(self.trace()).encode())

    def __repr__(self) -> str:
        return f"<hal.Profile {self.name!r}: {len(self.runs)} runs of {self.seconds * 1e3:.4g} ms>"


def _in_lanes(run: Run) -> Iterator[tuple[int, Event]]:
    """Viewers drop events that partly overlap on one track, so such nodes get further lanes."""
    for piece, nodes in run.pieces():
        yield 0, piece
        free_from: list[float] = []
        for node in sorted(nodes, key=lambda node: node.start):
            start = node.start + 1e-9  # Back to back, but for the rounding of a sum.
            lane = next((i for i, end in enumerate(free_from) if end <= start), len(free_from))
            free_from[lane : lane + 1] = [node.end]
            yield lane, node
