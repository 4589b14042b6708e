"""Collecting the times of a session's runs, when `profiling` is on."""

import collections
import contextlib
import dataclasses
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

from hal.config.report import Status
from hal.errors import Error
from hal.plugin.preparation import Origins
from hal.plugin.request import Request
from hal.runtime.base import Call, Compute, Network
from hal.session.profile import Event, Profile, Run
from hal.system import forking
from hal.tensors import Feeds

MAX_EVENTS = 200_000
"""Past about this many, the oldest runs are forgotten."""

_Piece = list[Event]
"""A piece's own event and, once they have been fetched, those of its nodes."""


class _Current(threading.local):
    """The run that this thread is in. Its clock stands still while events are fetched."""

    def __init__(self) -> None:
        self.pieces: list[_Piece] = []
        self.size = 1
        self.origin = 0.0

    def now(self) -> float:
        return time.perf_counter() - self.origin


class TimedNetwork:
    """A network keeps the events of its last run only, unless it says that it keeps more."""

    def __init__(
        self,
        network: Network,
        name: str,
        request: Request,
        nodes: int,
        origins: Origins,
        current: _Current,
    ) -> None:
        self._network, self._name, self._request, self._current = network, name, request, current
        self._origins = origins
        outcome = request.outcomes.get("profiling")
        self._has_nodes = outcome is not None and outcome.status is Status.APPLIED
        self._size = 1 + self._has_nodes * nodes
        self._room = min(network.info.get("profiled_runs", 1), MAX_EVENTS // self._size)
        self._unfetched: list[_Piece] = []
        self._turn = forking.Lock()

    def run(self, feeds: Feeds, call: Call | None = None) -> Sequence[Any]:
        current, request = self._current, self._request
        with self._turn:
            unfetched, self._unfetched = self._unfetched, []  # A failure makes it lose count.
            start = current.now()
            results = self._network.run(feeds, call)
            end = current.now()
            piece = [
                Event("piece", self._name, "", request.backend, request.device, start, end - start)
            ]
            current.pieces.append(piece)
            current.size += self._size
            if self._has_nodes:
                self._unfetched = [*unfetched, piece]
            if len(self._unfetched) >= self._room:
                self._fetch()
        current.origin += current.now() - end
        return results

    def fetch(self, wait: bool) -> None:
        if self._turn.acquire(blocking=wait):
            try:
                with contextlib.suppress(Error):  # It is closed, and the pieces' own times stand.
                    self._fetch()
            finally:
                self._turn.release()

    def _fetch(self) -> None:
        pieces, self._unfetched = self._unfetched[::-1], []
        for node in (pieces and self._network.ask("profile")) or ():
            if (age := node.get("run", 0)) < len(pieces):
                whole = pieces[age][0]
                name, op_type = self._named(node)
                device = self._request.places.get(name, [whole.device])[0]
                last = pieces[age][-1]
                after_last = whole.start if last is whole else last.start + last.duration
                start = whole.start + node["start"] if "start" in node else after_last
                pieces[age].append(
                    Event("node", name, op_type, whole.backend, device, start, node["duration"])
                )

    def _named(self, layer: dict[str, Any]) -> tuple[str, str]:
        """Fused nodes go by their product, if they have one, and otherwise by the first."""
        fused = [self._origins[name] for name in layer.get("nodes", ()) if name in self._origins]
        name, op_type, *_ = max(
            fused, key=lambda x: x[2], default=(layer["name"], layer["op_type"])
        )
        return name, op_type


class Profiler:
    def __init__(self, name: str) -> None:
        self._name = name
        self._loaded = time.perf_counter()
        self._current = _Current()
        self._networks: list[weakref.ref[TimedNetwork]] = []
        self._runs: collections.deque[tuple[Run, list[_Piece], int]] = collections.deque()
        self._size = 0
        self._lock = forking.Lock()

    def timed(
        self, network: Network, name: str, request: Request, nodes: int, origins: Origins
    ) -> TimedNetwork:
        timed = TimedNetwork(network, name, request, nodes, origins, self._current)
        with self._lock:
            self._networks = [*(other for other in self._networks if other()), weakref.ref(timed)]
        return timed

    def fetch(self, wait: bool) -> None:
        """Without `wait`, it passes over the networks that are in a run."""
        for reference in self._networks:
            if network := reference():
                network.fetch(wait)

    def profile(self) -> Profile:
        with self._lock:
            kept = list(self._runs)
        self.fetch(wait=True)
        runs = (
            dataclasses.replace(run, events=tuple(event for piece in pieces for event in piece))
            for run, pieces, _ in kept
        )
        return Profile(self._name, tuple(runs))

    def whole_runs(self, compute: Compute) -> Compute:
        def timed(feeds: Feeds, call: Call | None = None) -> Sequence[Any]:
            current = self._current
            current.pieces, current.size, current.origin = [], 1, time.perf_counter()
            start = current.origin - self._loaded
            results = compute(feeds, call)
            run = Run(call.tag if call else None, threading.get_ident(), start, current.now(), ())
            with self._lock:
                self._runs.append((run, current.pieces, current.size))
                self._size += current.size
                while self._size > MAX_EVENTS and len(self._runs) > 1:
                    self._size -= self._runs.popleft()[2]
            return results

        return timed
