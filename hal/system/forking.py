"""Fork safety. A child has only the thread that forked: what the others had locked stays locked.

Importing hal changes nothing about `fork`. The first load registers the hooks, or an earlier use of
hal if there is another thread that could fork during it.
"""

import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from hal.system import greenlets

_QUIET_SECONDS = 1
_MAX_SECONDS = 10


class ForkAware(Protocol):
    def after_fork(self) -> None: ...


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_sections: dict[object, int] = {}  # By native thread, since greenlets survive a fork.
_forking: set[int] = set()  # The threads that hold the gate for a fork.
_registered = threading.Lock()


def watch(item: ForkAware) -> None:
    """Call `item.after_fork()` in each forked child."""
    register_hooks()
    _watched.add(item)


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Make other threads' forks wait briefly for this block, which may import modules."""
    if threading.active_count() > 1:
        register_hooks()
    token, thread = object(), threading.get_native_id()
    try:
        with contextlib.nullcontext() if thread in _sections.values() else _gate:
            _sections[token] = thread
        yield
    finally:
        _sections.pop(token, None)


class _LocksByIdentity(dict[object, "threading.RLock | greenlets.RLock"]):
    """Keyed by `get_ident` itself: under gunicorn's --preload, gevent patches it after a load."""

    def __missing__(self, get_ident: object) -> "threading.RLock | greenlets.RLock":
        kind = greenlets.RLock if greenlets.are_threads() else threading.RLock
        return self.setdefault(get_ident, kind())


class Lock:
    """A re-entrant lock that is free in a forked child, and that tells greenlets apart."""

    def __init__(self) -> None:
        self._locks = _LocksByIdentity()
        _watched.add(self)

    def after_fork(self) -> None:
        self._locks.clear()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        return self._locks[threading.get_ident].acquire(blocking, timeout)

    def release(self) -> None:
        self._locks[threading.get_ident].release()

    # As properties, these leave no Python code between the lock and its block for Ctrl-C to hit.
    @property
    def __enter__(self) -> Callable[[], bool]:
        return self._locks[threading.get_ident].__enter__

    @property
    def __exit__(self) -> Callable[[Any, Any, Any], None]:
        return self._locks[threading.get_ident].__exit__


_gate = Lock()


def _before() -> None:
    """A child hangs on a half-imported module, so the wait lasts while modules keep arriving."""
    if threading.get_ident() in _forking:
        return
    _gate.acquire()
    _forking.add(threading.get_ident())
    start = last_import = time.monotonic()
    modules = len(sys.modules)
    while {*_sections.values()} - {threading.get_native_id()}:
        now = time.monotonic()
        if len(sys.modules) != modules:
            modules, last_import = len(sys.modules), now
        if now > min(last_import + _QUIET_SECONDS, start + _MAX_SECONDS):
            break
        time.sleep(0.005)


def _in_parent() -> None:
    if threading.get_ident() in _forking:  # Not if the hooks were registered during this fork.
        _forking.remove(threading.get_ident())
        _gate.release()


def _in_child() -> None:
    _gate.after_fork()
    _forking.clear()
    _sections.clear()
    for item in list(_watched):
        item.after_fork()


def register_hooks() -> None:
    if hasattr(os, "register_at_fork") and _registered.acquire(blocking=False):
        os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
        with postponed(), contextlib.suppress(RuntimeError):  # Python is exiting.
            import concurrent.futures.thread  # noqa: F401
        # Its hook and that of `logging` take locks. The newest runs first, as the wait has to.
        os.register_at_fork(before=_before)
