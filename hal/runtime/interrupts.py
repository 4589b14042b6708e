"""Ctrl-C for runs in this process.

Python calls no signal handler while the main thread is in native code, but it does write the
signal's number to its wake-up descriptor. So a run on the main thread borrows that descriptor, and
a lookout thread reads it and has the driver end the run. The handler, which is still the
application's own, is then called. If it raises nothing, the run starts again.

Borrowing takes microseconds, which a network whose runs are quick doesn't spend. Should one of its
runs go on and on, the lookout ends it unasked, so that it starts again with the descriptor.
"""

import contextlib
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from hal.system import cpu, forking
from hal.tensors import Feeds

_LOOK_EVERY = 0.2
_QUICK = 0.002
# By then, borrowing has cost about as much as starting one run again.
_QUICK_RUNS_TO_REGAIN_TRUST = 20_000
_NONE = -1


class _Post:
    """What the lookout thread sees."""

    def __init__(self) -> None:
        self.reading, self.writing = os.pipe()
        if sys.platform != "win32":
            os.set_blocking(self.reading, False)
            os.set_blocking(self.writing, False)
        self.watches: list[weakref.ref[Watch]] = []
        self.lender: list[int] = []
        """The application's own wake-up descriptor, while it is borrowed."""
        self.ctrl_c = False
        self._owner = os.getpid()
        self._on_duty = threading.Lock()
        self._on_duty.acquire()
        self._thread = threading.Thread(target=self._look_out, name="hal-ctrl-c", daemon=True)
        with contextlib.suppress(RuntimeError):  # No thread can start once Python is exiting.
            self._thread.start()

    def _look_out(self) -> None:
        while not self._on_duty.acquire(timeout=_LOOK_EVERY):
            self._look()

    def _look(self) -> None:
        if lender := self.lender:
            self.pass_signals_on(lender[0])
        for reference in self.watches:
            if watch := reference():
                watch.look(self.ctrl_c)

    def pass_signals_on(self, lender: int) -> None:
        """asyncio, for one, learns of signals from nothing but its descriptor."""
        with contextlib.suppress(OSError):
            numbers = os.read(self.reading, 4096)
            self.ctrl_c |= signal.SIGINT in numbers
            if lender != _NONE:
                os.write(lender, numbers)

    def close(self) -> None:
        if os.getpid() == self._owner:
            self._on_duty.release()
            if self._thread.is_alive() and self._thread is not threading.current_thread():
                self._thread.join()
        elif self.lender:
            signal.set_wakeup_fd(self.lender[0])
        os.close(self.reading)
        os.close(self.writing)


class _Lookout:
    """One for the process. Its thread ends with the last network that needs it."""

    _current: "Callable[[], _Lookout | None]" = staticmethod(lambda: None)

    def __init__(self) -> None:
        self.post = _Post()
        self._close = weakref.finalize(self, self.post.close)
        self._close.atexit = False
        forking.watch(self)

    @classmethod
    def over(cls, watch: "Watch") -> "_Lookout":
        with forking.postponed:
            lookout = cls._current() or cls()
            cls._current = weakref.ref(lookout)
        post = lookout.post
        post.watches = [*(other for other in post.watches if other()), weakref.ref(watch)]
        return lookout

    def after_fork(self) -> None:
        _Lookout._current = staticmethod(lambda: None)
        self._close()


class Watch:
    """Over one network."""

    def __init__(self, interrupt: Callable[[], None] | None, cores: Sequence[int] | None) -> None:
        self.thread = threading.main_thread().ident if interrupt and os.name == "posix" else None
        """The one whose runs are watched."""
        self.trusted = self.thread is None
        """Runs needn't borrow. This lasts until the next look, and a quick run renews it."""
        self.has_interrupted = False
        self._interrupt = interrupt
        self._cores = cores
        self._borrowing = self._unrenewed = False
        self._quick_runs_owed = 0
        self._lookout: _Lookout | None = None

    def interrupt(self) -> None:
        if self._interrupt:
            self.has_interrupted = True
            self._interrupt()

    def look(self, ctrl_c: bool) -> None:
        if self._borrowing:
            if ctrl_c:
                self.interrupt()
        elif self.trusted:
            self._unrenewed, self.trusted = True, False
        elif self._unrenewed:  # No run has begun since the last look. Is one still going?
            if not self._is_in_a_run():
                self._unrenewed = False
            elif self._unrenewed:
                self._quick_runs_owed = _QUICK_RUNS_TO_REGAIN_TRUST
                self.interrupt()

    def _is_in_a_run(self) -> bool:
        """Read from the stack, so that a trusted run has nothing to note."""
        return any(
            frame.f_code.co_qualname == "LocalNetwork.run" and frame.f_locals.get("watch") is self
            for frame in forking.stacks().get(self.thread or 0, ())
        )

    def borrowing(self, run: Callable[[Feeds], Sequence[Any]], feeds: Feeds) -> Sequence[Any]:
        if self._lookout is None:
            with cpu.confined(self._cores):  # A session's threads all stay on its cores.
                self._lookout = _Lookout.over(self)
        post = self._lookout.post
        if post.lender:  # This run was made by a signal handler, within another.
            return run(feeds)
        post.ctrl_c = self._unrenewed = False
        began = time.perf_counter()
        try:
            self._borrowing = True
            # In one step, so that Ctrl-C can't come between taking it and noting whose it was.
            post.lender.extend(map(signal.set_wakeup_fd, (post.writing,)))
            results = run(feeds)
        finally:
            self._borrowing = False
            lender, post.lender = post.lender, []
            if lender:
                signal.set_wakeup_fd(lender[0])
                post.pass_signals_on(lender[0])
        if time.perf_counter() - began < _QUICK:
            self._quick_runs_owed -= 1
            self.trusted = self._quick_runs_owed <= 0
        return results
