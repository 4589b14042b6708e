"""Reading Arm NN's profiler."""

import json
import re
from collections.abc import Iterator
from typing import Any

from .runtime import Record


def wall_times(profiler: Any) -> Iterator[tuple[str, float, float]]:
    """The label, start and duration of the last run's events, in microseconds."""
    table = profiler.event_log().partition("Event Stats")[0]
    last_run = table[table.rindex("EnqueueWorkload") :]
    # Its columns run together once the machine has been up for some days.
    for label, duration, start in re.findall(r"(\S+) +(\d+\.\d{6}) *(\d+\.\d{6})", last_run):
        yield label, float(start), float(duration)


def kernel_times(profiler: Any) -> Iterator[tuple[str, float, float]]:
    """The same from the GPU's own clock, which only the much slower JSON report has."""

    def children(event: Record, prefix: str) -> list[Any]:
        return [child for label, child in event.items() if label.startswith(prefix)]

    def last(event: Record, prefix: str) -> float:
        return float(sum(measured["raw"][-1] for measured in children(event, prefix)))

    (run,) = children(json.loads(profiler.as_json())["ArmNN"], "inference_measurements")
    for label, event in [("", run), *children(run, "Execute")[0].items()]:
        if isinstance(event, dict) and event["type"] == "Event":
            duration = last(event, "OpenClKernelTimer") or last(event, "Wall clock time_")
            yield label, last(event, "Wall clock time (Start)"), duration
