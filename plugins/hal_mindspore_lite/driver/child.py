"""Work in a forked process, whose log says why the runtime failed."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import re
import resource
import signal
import sys
from collections.abc import Callable
from typing import NamedTuple

_PR_SET_PDEATHSIG = 1
CRASHES = (signal.SIGABRT, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGTRAP)
_EXHAUSTED = re.compile(
    r"bad_alloc|MemoryError|OSError|Cannot allocate|No space left|Resource temporarily unavailable"
)
_LOGGED_ERROR = re.compile(r"^\[(?:ERROR|CRITICAL|EXCEPTION)\] .*?\] (?:\S+\] )?(.+)", re.MULTILINE)


class _Failure(NamedTuple):
    """How a child process ended, and what it wrote."""

    status: int
    log: str

    @property
    def signal_number(self) -> int:
        """The signal that ended it, or 0."""
        return os.WTERMSIG(self.status) if os.WIFSIGNALED(self.status) else 0

    @property
    def is_environment_fault(self) -> bool:
        return self.signal_number not in (0, *CRASHES) or bool(_EXHAUSTED.search(self.log))

    def __str__(self) -> str:
        how = "ran out of memory or disk space on" if self.is_environment_fault else "refused"
        if self.signal_number:
            name = signal.Signals(self.signal_number).name
            how = f"{'crashed' if self.signal_number in CRASHES else 'was killed'} ({name}) on"
        words = list(dict.fromkeys(_LOGGED_ERROR.findall(self.log)))[:4]
        return "\n".join([f"{how} the model", *words])


def run_in_child(work: Callable[[], None]) -> _Failure | None:
    """Do the work in a process that takes crashes, state and memory with it."""
    reading, writing = os.pipe()  # Not a file, as the disk may be full.
    with open(reading, "rb") as output:
        with open(writing, "wb"):
            child = os.fork()
            if child == 0:
                _work_and_exit(work, writing)
        try:
            log = output.read().decode(errors="replace")
        except BaseException:
            os.kill(child, signal.SIGKILL)
            raise
        finally:
            status = os.waitpid(child, 0)[1]
    if os.environ.get("HAL_VERBOSE") == "1":
        sys.stderr.write(log)
    return _Failure(status, log) if status else None


def _work_and_exit(work: Callable[[], None], output: int) -> None:
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        os.dup2(output, 1)
        os.dup2(output, 2)
        work()
        os._exit(0)
    except Exception as error:
        kind = "OSError" if isinstance(error, OSError) else type(error).__name__
        os.write(2, f"\n[ERROR] [Python] {kind}: {error}\n".encode(errors="replace"))
    finally:
        os._exit(1)
