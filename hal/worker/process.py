"""The host's end of one worker process."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hal import cpu, forking
from hal.errors import BackendUnavailableError, RunTimeoutError, WorkerError, printable
from hal.runtime.interpreter import Interpreter
from hal.worker.channel import Channel

_LOOP = Path(__file__).with_name("loop.py")
_LAST_WORDS = 2000


@dataclass(frozen=True)
class Launch:
    """How to start a worker. Workers started alike can stand in for each other."""

    backend: str
    interpreter: Interpreter
    driver: Path
    cores: tuple[int, ...] | None = None
    verbose: bool = False


class DriverFailure(Exception):
    """The driver raised an exception, and the worker lives on."""

    def __init__(self, kinds: Sequence[str], message: str) -> None:
        super().__init__(message)
        self.kinds = kinds


def _anonymous_file() -> int:
    # A memfd isn't limited by the size of /dev/shm, and neither kind outlives its processes.
    if hasattr(os, "memfd_create"):
        return os.memfd_create("hal")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)


def _release(owner: int, process: subprocess.Popen[bytes], descriptors: Sequence[int]) -> None:
    if os.getpid() == owner:
        _kill(process)
        process.wait()
    else:
        process.returncode = 0  # A forked child has no such process to wait for.
    for descriptor in descriptors:
        os.close(descriptor)


class Worker:
    """Not thread-safe, except for `kill`. Once dead, it stays dead."""

    def __init__(self, launch: Launch) -> None:
        import fcntl

        self.launch = launch
        self.sessions_served = 0
        with forking.postponed:
            their_lifeline, lifeline = os.pipe()
            their_requests, requests = os.pipe()
            replies, their_replies = os.pipe()
            inputs, outputs, self._log = _anonymous_file(), _anonymous_file(), _anonymous_file()
            fcntl.fcntl(self._log, fcntl.F_SETFL, os.O_APPEND)
            ours = (lifeline, requests, replies, inputs, outputs, self._log)
            theirs = (their_lifeline, their_requests, their_replies)
            try:
                self._process = self._start((*theirs, inputs, outputs))
            except OSError as error:
                theirs += ours  # type: ignore[assignment]
                raise BackendUnavailableError(
                    f"can't start {launch.interpreter} for {launch.backend}: {error.strerror}"
                ) from None
            finally:
                for descriptor in theirs:
                    os.close(descriptor)
            self._release = weakref.finalize(self, _release, os.getpid(), self._process, ours)
            forking.watch(self)
        self._channel = Channel(replies, requests, outputs, inputs)
        self._replies = select.poll()
        self._replies.register(replies, select.POLLIN)

    def _start(self, descriptors: Sequence[int]) -> subprocess.Popen[bytes]:
        interpreter = self.launch.interpreter
        with cpu.confined(self.launch.cores):
            return subprocess.Popen(
                [*interpreter.command, _LOOP, self.launch.driver, *map(str, descriptors)],
                env=interpreter.full_environment() | {"HAL_VERBOSE": str(int(self.launch.verbose))},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the host to act on.
            )

    @property
    def alive(self) -> bool:
        # Between requests, the reply pipe stirs only if the worker has gone.
        return self._release.alive and not self._replies.poll(0)

    def request(self, message: list[Any], timeout: float | None, limit: str) -> Any:
        """Send one request and wait for its reply. `limit` names the option behind `timeout`."""
        try:
            self._channel.send(message)
            if timeout is not None and not self._replies.poll(timeout * 1000):
                raise RunTimeoutError(
                    f"{self.launch.backend} didn't answer within {limit}={timeout:g} s, "
                    f"so its worker was stopped{self._last_words()}"
                )
            kinds, result = self._channel.receive(copy=True)
        except (EOFError, OSError, ValueError, TypeError, AttributeError) as error:
            obituary = self._obituary(error)
            self.stop()
            raise WorkerError(obituary) from None
        except BaseException:
            self.stop()  # Or its late reply would be taken for the next request's.
            raise
        if self.launch.verbose:
            sys.stderr.write(self._read_log(sys.maxsize))
        if kinds is not None:
            raise DriverFailure(kinds, f"{result}{self._last_words()}")
        return result

    def _obituary(self, error: Exception) -> str:
        ending = f"stopped answering properly ({error!r})"
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = self._process.wait(1)
            ending = f"exited with status {code}"
            if code < 0:
                ending = f"was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"the {self.launch.backend} worker {ending}{self._last_words()}"

    def _read_log(self, most: int) -> str:
        size = os.fstat(self._log).st_size
        tail = os.pread(self._log, min(size, most), max(0, size - most))
        return printable(tail.decode(errors="replace"))

    def _last_words(self) -> str:
        words = self._read_log(_LAST_WORDS).strip()
        return f"\nIts last words:\n{words}" if words else ""

    def kill(self) -> None:
        """End the process, from any thread. A request under way then raises WorkerError."""
        _kill(self._process)

    def stop(self) -> None:
        self._release()
        self.__dict__.pop("_channel", None)  # Unmaps the shared memory.

    def after_fork(self) -> None:
        self.stop()
