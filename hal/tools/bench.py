"""Measuring one session for `hal bench`. A trial process loads this file, as it would a driver."""

import contextlib
import itertools
import sys
import time
from typing import Any

import psutil

import hal
from hal.tensors import Feeds

_WARM_UP = 3
_sessions: list[hal.Session] = []
_feeds: Feeds = {}


def first_result(model: str, backend: str | None, context: str, inputs: Feeds) -> dict[str, Any]:
    _feeds.update({name: array.copy() for name, array in inputs.items()})
    began = time.perf_counter()
    session = hal.load(model, backend, hal.Context.from_json(context))
    session.run(_feeds)
    seconds = time.perf_counter() - began
    _sessions.append(session)
    for _ in session.map([_feeds] * _WARM_UP * _burst()):
        pass
    unsupported = {
        name: outcome.reason
        for name, outcome in session.report.items()
        if outcome.status == "unsupported" and outcome.source != "default"
    }
    return {"backend": session.backend, "seconds": seconds, "unsupported": unsupported}


def _burst() -> int:
    return _sessions[0].context.streams * _sessions[0].context.max_batch


def latencies(seconds: float) -> list[float]:
    run = _sessions[0].run
    run(_feeds)  # Its threads have slept while the others had their turn.
    stamps = [time.perf_counter()]
    while stamps[-1] - stamps[0] < seconds:
        run(_feeds)
        stamps.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(stamps)]


def requests_per_second(seconds: float) -> float:
    began = time.perf_counter()
    bursts = itertools.takewhile(lambda _: time.perf_counter() - began < seconds, itertools.count())
    requests = (_feeds for _ in bursts for _ in range(_burst()))
    return sum(1 for _ in _sessions[0].map(requests)) / (time.perf_counter() - began)


def _peak(process: psutil.Process) -> int:
    if sys.platform != "linux":
        return int(process.memory_info().rss)  # The present size is all that is on offer.
    with open(f"/proc/{process.pid}/status") as lines:
        return next((int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM")), 0)


def peak_bytes() -> int:
    """Of this process and its workers."""
    total, here = 0, psutil.Process()
    for process in (here, *here.children(recursive=True)):
        with contextlib.suppress(OSError, psutil.Error):
            total += _peak(process)
    return total
