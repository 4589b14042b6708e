"""The host's end of one worker process."""

import contextlib
import inspect
import os
import select
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hal.errors import BackendUnavailableError, RunTimeoutError, WorkerError, printable
from hal.runtime.worker.channel import Channel, Garbled
from hal.storage import files
from hal.system import cpu, forking
from hal.system.interpreter import Interpreter

_LOOP = Path(__file__).with_name("loop.py")
_LOG_TAIL = 2000
_LONGEST_POLL = 2**31 - 1  # In milliseconds, which is 24 days.
_starting = forking.Lock()  # Under gevent, greenlets share their thread's affinity and signal mask.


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


def _end(owner: int, process: subprocess.Popen[bytes]) -> None:
    if os.getpid() == owner:
        _kill(process)
        process.wait()
    else:
        process.returncode = 0  # A forked child has no such process to wait for.


def _close(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


def _parse_reply(reply: list[Any]) -> tuple[list[str] | None, Any]:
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
        self._end: Callable[[], object] = lambda: None
        self._descriptors: list[int] = []
        theirs: list[int] = []
        weakref.finalize(self, _close, self._descriptors).atexit = False  # Daemons may use them.
        forking.watch(self)
        with _starting, forking.postponed():
            try:
                self._start(self._descriptors, theirs)
            except BaseException as error:
                self.stop()
                if not isinstance(error, OSError):
                    raise
                raise BackendUnavailableError(
                    f"can't start {launch.interpreter} for {launch.backend}: {error.strerror}"
                ) from None
            finally:
                _close(theirs)

    def _start(self, ours: list[int], theirs: list[int]) -> None:
        """Each descriptor is listed as it is made, as the next may be one too many."""
        import fcntl

        files.reserve_standard_descriptors()
        for reader, writer in ((theirs, ours), (theirs, ours), (ours, theirs)):
            reading, writing = os.pipe()
            reader.append(reading)
            writer.append(writing)
        for _ in range(3):
            ours.append(_anonymous_file())
            # So that no stray write, as to a standard output closed later, lands in a tensor.
            fcntl.fcntl(ours[-1], fcntl.F_SETFL, os.O_APPEND)
            theirs.append(os.dup(ours[-1]))  # gevent's Popen runs the fork hooks, which close ours.
        _lifeline, requests, replies, inputs, outputs, self._log = ours
        *passed, log = theirs
        interpreter = self.launch.interpreter
        # The worker inherits the mask, which covers it until it can ignore the signal.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            with cpu.confined(self.launch.cores):
                self._process = subprocess.Popen(
                    [*interpreter.command, _LOOP, self.launch.driver, *map(str, passed)],
                    env=interpreter.full_environment()
                    | {"HAL_VERBOSE": f"{self.launch.verbose:d}"},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=passed,
                    start_new_session=True,  # Ctrl-C is for the host to act on.
                )
            self._end = weakref.finalize(self, _end, os.getpid(), self._process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        self._channel = Channel(replies, requests, outputs, inputs)
        self._replies = select.poll()
        self._replies.register(replies, select.POLLIN)
        # gevent's own `poll` lets other greenlets run during a request, which `read` wouldn't.
        self._always_polls = not inspect.isbuiltin(select.poll)

    @property
    def alive(self) -> bool:
        # After an interrupted request, its late reply would be taken for the next one's. Between
        # requests, the reply pipe stirs only if the worker has gone.
        return bool(self._descriptors) and not self._unanswered and not self._replies.poll(0)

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
        if self.launch.verbose and sys.stderr:
            with contextlib.suppress(OSError, ValueError):  # It is closed.
                sys.stderr.write(self._read_log(sys.maxsize))
        if kinds is not None:
            raise DriverFailure(kinds, f"{result}{self._log_tail()}")
        return result

    def _exchange(self, message: list[Any], timeout: float | None, limit: str) -> tuple[Any, Any]:
        try:
            self._channel.send(message)
        except BrokenPipeError as error:
            raise self._exit_error(error) from None
        except (OSError, TypeError, ValueError) as error:
            raise WorkerError(f"can't send to the {self.launch.backend} worker: {error}") from None
        wait = None if timeout is None else min(timeout * 1000, _LONGEST_POLL)
        if (wait is not None or self._always_polls) and not self._replies.poll(wait):
            raise RunTimeoutError(
                f"{self.launch.backend} didn't answer within {limit}={timeout:g} s, "
                f"so its worker was stopped{self._log_tail()}"
            )
        try:
            return _parse_reply(self._channel.receive(copy=True))
        except (EOFError, RecursionError) as error:
            raise self._exit_error(error) from None

    def free_memory(self) -> None:
        self._channel.free_memory()

    def _exit_error(self, error: Exception) -> WorkerError:
        ending = f"stopped answering properly ({printable(repr(error))})"
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = self._process.wait(0 if isinstance(error, Garbled) else 1)
            ending = f"exited with status {code}"
            if code < 0:
                ending = f"was ended by signal {-code} ({signal.strsignal(-code)})"
        words = self._log_tail()
        failure = WorkerError(f"the {self.launch.backend} worker {ending}{words}")
        failure.starved = self._process.returncode == -signal.SIGKILL or "bad_alloc" in words
        return failure

    def _read_log(self, most: int) -> str:
        size = os.fstat(self._log).st_size
        tail = os.pread(self._log, min(size, most), max(0, size - most))
        return printable(tail.decode(errors="replace"))

    def _log_tail(self) -> str:
        words = self._read_log(_LOG_TAIL).strip()
        return f"\nIts last words:\n{words}" if words else ""

    def kill(self) -> None:
        """End the process, from any thread. A request under way then raises WorkerError."""
        _kill(self._process)

    def stop(self) -> None:
        if self._asking:  # From a signal handler. The request needs its descriptors to the end.
            self.kill()
            return
        self._end()
        _close(self._descriptors)
        self.__dict__.pop("_channel", None)  # Unmaps the shared memory.

    def after_fork(self) -> None:
        self._asking = False
        self.stop()
