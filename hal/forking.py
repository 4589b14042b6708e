"""Telling objects that they now live in a forked child, where threads and workers are gone."""

import os
import threading
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def after_fork(self) -> None: ...


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()

postponed = threading.RLock()
"""While this is held, other threads wait to fork, so that no child inherits half an object."""


def watch(item: ForkAware) -> None:
    with postponed:
        _watched.add(item)


class Lock:
    """A re-entrant lock that is free in a forked child, whichever thread held it in the parent."""

    def __init__(self) -> None:
        self.after_fork()
        watch(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def acquire(self, timeout: float) -> bool:
        return self._lock.acquire(timeout=timeout)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


def _in_child() -> None:
    postponed.release()
    for item in list(_watched):
        item.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=postponed.acquire, after_in_parent=postponed.release, after_in_child=_in_child
    )
