"""Collecting the times of a session's runs, when `profiling` is on."""

import collections
import threading
import time
from collections.abc import Sequence
from typing import Any

from hal import forking
from hal.profiling import Event, Profile, Run
from hal.report import Status
from hal.request import Request
from hal.runtime.base import Call, Compute, Network
from hal.tensors import Feeds

MAX_EVENTS = 200_000
"""Past this many, the oldest runs are forgotten."""


class _Current(threading.local):
    """The run that this thread is in. Its clock stands still while events are fetched."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.origin = 0.0

    def now(self) -> float:
        return time.perf_counter() - self.origin


class Recorder:
    def __init__(self, name: str) -> None:
        self._name = name
        self._loaded = time.perf_counter()
        self._current = _Current()
        self._runs: collections.deque[Run] = collections.deque()
        self._size = 0
        self._lock = forking.Lock()

    def profile(self) -> Profile:
        with self._lock:
            return Profile(self._name, tuple(self._runs))

    def whole_runs(self, compute: Compute) -> Compute:
        def timed(feeds: Feeds, call: Call | None = None) -> Sequence[Any]:
            current = self._current
            current.events, current.origin = [], time.perf_counter()
            start = current.origin - self._loaded
            results = compute(feeds, call)
            tag = call.tag if call else None
            self._keep(Run(tag, threading.get_ident(), start, current.now(), tuple(current.events)))
            return results

        return timed

    def _keep(self, run: Run) -> None:
        with self._lock:
            self._runs.append(run)
            self._size += 1 + len(run.events)
            while self._size > MAX_EVENTS and len(self._runs) > 1:
                self._size -= 1 + len(self._runs.popleft().events)

    def piece(self, network: Network, name: str, request: Request) -> Compute:
        outcome = request.outcomes.get("profiling")
        has_nodes = outcome is not None and outcome.status is Status.APPLIED
        turn = forking.Lock()  # A network keeps the events of its last run only.

        def timed(feeds: Feeds, call: Call | None = None) -> Sequence[Any]:
            current = self._current
            with turn:
                start = current.now()
                results = network.run(feeds, call)
                end = current.now()
                nodes = network.ask("profile") if has_nodes else None
            where = (request.backend, request.device)
            current.events.append(Event("piece", name, "", *where, start, end - start))
            for node in nodes or ():
                device = request.places.get(node["name"], where[1:])[0]
                named = (node["name"], node["op_type"], request.backend, device)
                current.events.append(
                    Event("node", *named, start + node["start"], node["duration"])
                )
            current.origin += current.now() - end
            return results

        return timed
