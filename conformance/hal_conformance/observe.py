"""What the operating system sees of a session: which threads work, where, and what they print."""

import contextlib
import os
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import psutil

# The kernel counts in hundredths of a second, so a measurement takes this much processor time.
_WORK_SECONDS = 0.6
# A thread that has less of the time only hands the work on.
_WORKING_SHARE = 0.15
_SAMPLE_SECONDS = 0.02
_ATTEMPTS = 6


@dataclass(frozen=True)
class BusyThread:
    """A thread that did a real part of the work."""

    process: int
    cores: frozenset[int] | None
    """Where it was allowed to run most of the time, if that could be seen."""


def workers() -> list[psutil.Process]:
    """The processes that this one has started."""
    children = psutil.Process().children(recursive=True)
    return [child for child in children if child.status() != psutil.STATUS_ZOMBIE]


def _seconds(processes: Sequence[psutil.Process]) -> Counter[tuple[int, int]]:
    """Processor time by process and thread. Thread 0 stands for all those that have ended."""
    seconds: dict[tuple[int, int], float] = {}
    for process in processes:
        with contextlib.suppress(psutil.Error):
            living = {(process.pid, t.id): t.user_time + t.system_time for t in process.threads()}
            seconds |= living
            seconds[process.pid, 0] = sum(process.cpu_times()[:2]) - sum(living.values())
    return Counter(seconds)  # type: ignore[arg-type, unused-ignore]


def busy_threads(run: Callable[[], object], at_least: int = 1) -> list[BusyThread]:
    """Call `run` for a while, and see which threads of this process and its workers compute.

    On a crowded machine a thread can be kept waiting while another does its share, so it looks
    again if it sees fewer than `at_least`.
    """
    run()
    for _ in range(_ATTEMPTS):
        busy = _sample_threads(run)
        if len(busy) >= at_least:
            break
    return busy


def _sample_threads(run: Callable[[], object]) -> list[BusyThread]:
    processes = [psutil.Process(), *workers()]
    masks: dict[int, Counter[frozenset[int]]] = defaultdict(Counter)
    spent: Counter[tuple[int, int]] = Counter()
    enough = threading.Event()

    def sample() -> None:
        nonlocal spent
        before = _seconds(processes)
        while spent.total() < _WORK_SECONDS:
            time.sleep(_SAMPLE_SECONDS)
            spent = _seconds(processes) - before
            del spent[os.getpid(), threading.get_native_id()]
            for _, thread in spent:
                with contextlib.suppress(OSError, AttributeError):
                    if thread:
                        masks[thread][frozenset(os.sched_getaffinity(thread))] += 1
        enough.set()

    threading.Thread(target=sample, daemon=True).start()
    while not enough.is_set():
        run()
    return [
        BusyThread(process, masks[thread].most_common(1)[0][0] if masks[thread] else None)
        for (process, thread), seconds in spent.items()
        if seconds >= _WORKING_SHARE * spent.total()
    ]


def printed_by(action: Callable[[], object]) -> str:
    """What reaches the standard output and error, from Python or from native code."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with tempfile.TemporaryFile() as capture:
        try:
            for descriptor in saved:
                os.dup2(capture.fileno(), descriptor)
            action()
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            for descriptor, original in saved.items():
                os.dup2(original, descriptor)
                os.close(original)
        capture.seek(0)
        return capture.read().decode(errors="replace").strip()


@contextlib.contextmanager
def suspended(processes: Sequence[psutil.Process]) -> Iterator[None]:
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.resume()
