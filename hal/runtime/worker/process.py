"""The host's end of one worker process."""

import contextlib
import os
import select
import signal
import sys
import tempfile
import time
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hal.errors import BackendUnavailableError, RunTimeoutError, WorkerError, printable
from hal.runtime.worker.channel import Channel, ProtocolError
from hal.storage import files
from hal.system import cpu, forking
from hal.system.interpreter import Interpreter

_LOOP = Path(__file__).with_name("loop.py")
_LOG_TAIL = 2000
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


class _Process:
    """Not a `Popen`: gevent's runs the fork hooks, and works only on the main native thread."""

    def __init__(self, launch: Launch, passed: Sequence[int], log: int) -> None:
        import posix

        self._waitpid = posix.waitpid
        self.status: int | None = None
        actions: list[tuple[Any, ...]] = []
        with contextlib.suppress(OSError):
            for descriptor in map(int, os.listdir("/dev/fd")):
                with contextlib.suppress(OSError):
                    if descriptor > 2 and os.get_inheritable(descriptor):
                        actions.append((os.POSIX_SPAWN_CLOSE, descriptor))
        numbers = range(first := max(*passed, log) + 1, first + len(passed))
        copies = [(log, 1), (log, 2), *zip(passed, numbers, strict=True)]
        actions += [(os.POSIX_SPAWN_DUP2, *copy) for copy in copies]
        actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
        command = launch.interpreter.command
        self._pid = posix.posix_spawnp(
            command[0],
            [*command, *map(str, (_LOOP, launch.driver, *numbers))],
            launch.interpreter.full_environment() | {"HAL_VERBOSE": str(int(launch.verbose))},
            file_actions=actions,
            setpgroup=0,  # Ctrl-C is for the host to act on.
            setsigmask=[signal.SIGTERM],  # Until the worker can ignore it.
        )

    def has_ended(self, wait: bool = False) -> bool:
        try:
            if self.status is None:
                pid, status = self._waitpid(self._pid, 0 if wait else os.WNOHANG)
                self.status = os.waitstatus_to_exitcode(status) if pid else self.status
        except ChildProcessError:  # This is a forked child, or a server that reaps every child.
            self.status = self.status or 0
        return self.status is not None

    def kill(self, wait: bool = False) -> None:
        if not self.has_ended():
            with contextlib.suppress(OSError):
                os.killpg(self._pid, signal.SIGKILL)
            self.has_ended(wait)


def _close(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


def _parse_reply(reply: list[Any]) -> tuple[list[str] | None, Any]:
    """The kinds of the driver's exception, if it raised one, and the result or the message."""
    if len(reply) == 2:
        kinds, result = reply
        if kinds is None or (kinds and type(kinds) is list and {*map(type, kinds)} == {str}):
            return kinds, result
    raise ProtocolError("a message that is no reply")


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
        weakref.finalize(self, _close, self._descriptors).atexit = False  # Daemons may use them.
        forking.watch(self)
        theirs: list[int] = []
        with forking.postponed():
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
        _lifeline, requests, self._replies, inputs, outputs, self._log = ours
        with cpu.confined(self.launch.cores):
            self._process = _Process(self.launch, [*theirs, inputs, outputs], self._log)
        self._end = weakref.finalize(self, self._process.kill, wait=True)
        self._channel = Channel(self._replies, requests, outputs, inputs)

    def _has_reply(self, seconds: float | None) -> bool:
        poller = select.poll()  # A new one, since gevent's belongs to the thread that made it.
        poller.register(self._replies, select.POLLIN)
        return bool(poller.poll(seconds and min(seconds * 1000, _LONGEST_POLL)))

    @property
    def alive(self) -> bool:
        # After an interrupted request, its late reply would be taken for the next one's. Between
        # requests, the reply pipe is ready only if the worker has gone.
        return bool(self._descriptors) and not self._unanswered and not self._has_reply(0)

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
        # gevent's `poll` lets other greenlets run meanwhile, which the channel's `read` wouldn't.
        patched = not isinstance(select.poll, types.BuiltinFunctionType)
        if (timeout is not None or patched) and not self._has_reply(timeout):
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
        deadline = time.monotonic() + (0 if isinstance(error, ProtocolError) else 1)
        while not self._process.has_ended() and time.monotonic() < deadline:
            time.sleep(0.002)
        if (code := self._process.status) is not None:
            ending = f"exited with status {code}"
            if code < 0:
                ending = f"was ended by signal {-code} ({signal.strsignal(-code)})"
        words = self._log_tail()
        failure = WorkerError(f"the {self.launch.backend} worker {ending}{words}")
        failure.starved = code == -signal.SIGKILL or "bad_alloc" in words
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
        self._process.kill()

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
