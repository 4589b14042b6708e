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

from hal.errors import BackendUnavailableError, RunTimeoutError, WorkerError, printable
from hal.runtime.worker.channel import Channel, Garbled
from hal.system import cpu, forking
from hal.system.interpreter import Interpreter

_LOOP = Path(__file__).with_name("loop.py")
_LAST_WORDS = 2000
_LONGEST_POLL = 2**31 - 1  # In milliseconds, which is 24 days.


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
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        return os.memfd_create("hal")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _kill(process: subprocess.Popen[bytes]) -> None:
    # Asked anew, as a server that reaps every child may have freed the number for another process.
    if process.poll() is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)


def _end(owner: int, processes: Sequence[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        if os.getpid() == owner:
            _kill(process)
            process.wait()
        else:
            process.returncode = 0  # A forked child has no such process to wait for.


def _close(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _parts_of(reply: list[Any]) -> tuple[list[str] | None, Any]:
    """The kinds of the driver's exception, if it raised one, and the result or the message."""
    if len(reply) == 2:
        kinds, result = reply
        if kinds is None or (kinds and type(kinds) is list and {*map(type, kinds)} == {str}):
            return kinds, result
    raise Garbled("a message that is no reply")


class Worker:
    """Not thread-safe, except for `kill`. Once dead, it stays dead."""

    def __init__(self, launch: Launch) -> None:
        if os.name != "posix":
            raise BackendUnavailableError(
                f"{launch.backend} under {launch.interpreter} needs a worker, "
                "and workers need a POSIX system"
            )
        self.launch = launch
        self.sessions_served = 0
        self._asking = self._unanswered = False
        self._processes: list[subprocess.Popen[bytes]] = []
        ours: list[int] = []
        theirs: list[int] = []
        with forking.postponed:
            self._end = weakref.finalize(self, _end, os.getpid(), self._processes)
            self._close = weakref.finalize(self, _close, ours)
            self._close.atexit = False  # A daemon thread may still be using them.
            forking.watch(self)
            try:
                self._connect(ours, theirs)
            except BaseException as error:
                self.stop()
                if not isinstance(error, OSError):
                    raise
                raise BackendUnavailableError(
                    f"can't start {launch.interpreter} for {launch.backend}: {error.strerror}"
                ) from None
            finally:
                _close(theirs)

    def _connect(self, ours: list[int], theirs: list[int]) -> None:
        """Each descriptor is listed as it is made, as the next may be one too many."""
        import fcntl

        for reader, writer in ((theirs, ours), (theirs, ours), (ours, theirs)):
            reading, writing = os.pipe()
            reader.append(reading)
            writer.append(writing)
        ours.extend(_anonymous_file() for _ in range(3))
        _lifeline, requests, replies, inputs, outputs, self._log = ours
        fcntl.fcntl(self._log, fcntl.F_SETFL, os.O_APPEND)
        self._process = self._start((*theirs, inputs, outputs))
        self._processes.append(self._process)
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
        # After an interrupted request, its late reply would be taken for the next one's. Between
        # requests, the reply pipe stirs only if the worker has gone.
        return self._end.alive and not self._unanswered and not self._replies.poll(0)

    def request(self, message: list[Any], timeout: float | None, limit: str) -> Any:
        """Send one request and wait for its reply. `limit` names the option behind `timeout`."""
        try:
            self._asking = self._unanswered = True
            kinds, result = self._exchange(message, timeout, limit)
            self._unanswered = False
        finally:
            self._asking = False
            if self._unanswered:
                self.stop()
        if self.launch.verbose:
            sys.stderr.write(self._read_log(sys.maxsize))
        if kinds is not None:
            raise DriverFailure(kinds, f"{result}{self._last_words()}")
        return result

    def _exchange(self, message: list[Any], timeout: float | None, limit: str) -> tuple[Any, Any]:
        try:
            self._channel.send(message)
        except BrokenPipeError as error:
            raise self._obituary(error) from None
        except (OSError, TypeError, ValueError) as error:
            raise WorkerError(f"can't send to the {self.launch.backend} worker: {error}") from None
        if timeout is not None and not self._replies.poll(min(timeout * 1000, _LONGEST_POLL)):
            raise RunTimeoutError(
                f"{self.launch.backend} didn't answer within {limit}={timeout:g} s, "
                f"so its worker was stopped{self._last_words()}"
            )
        try:
            return _parts_of(self._channel.receive(copy=True))
        except (EOFError, RecursionError) as error:
            raise self._obituary(error) from None

    def free_memory(self) -> None:
        self._channel.free_memory()

    def _obituary(self, error: Exception) -> WorkerError:
        ending = f"stopped answering properly ({printable(repr(error))})"
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = self._process.wait(0 if isinstance(error, Garbled) else 1)
            ending = f"exited with status {code}"
            if code < 0:
                ending = f"was ended by signal {-code} ({signal.strsignal(-code)})"
        words = self._last_words()
        obituary = WorkerError(f"the {self.launch.backend} worker {ending}{words}")
        obituary.starved = self._process.returncode == -signal.SIGKILL or "bad_alloc" in words
        return obituary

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
        if self._asking:  # From a signal handler. The request needs its descriptors to the end.
            self.kill()
            return
        self._end()
        self._close()
        self.__dict__.pop("_channel", None)  # Unmaps the shared memory.

    def after_fork(self) -> None:
        self._asking = False
        self.stop()
