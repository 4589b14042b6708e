"""Forking safely: not in the middle of what a child couldn't finish, and telling objects after.

A child has only the thread that forked. Whatever the others had locked or half done stays so.
"""

import _imp
import _thread
import contextlib
import gc
import logging  # noqa: F401 - so that its hook, which takes a lock that imports need, runs after ours
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Protocol

_LONGEST_WAIT = 120


class ForkAware(Protocol):
    def after_fork(self) -> None: ...


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_awaited: list[int] = []
_forking: set[int] = set()

postponed = threading.RLock()
"""While this is held, other threads wait to fork, so that no child inherits half an object."""


@contextlib.contextmanager
def awaited() -> Iterator[None]:
    """Like `postponed`, for long work that several threads may do at once."""
    thread = threading.get_ident()
    with contextlib.nullcontext() if thread in _awaited else postponed:
        _awaited.append(thread)
    try:
        yield
    finally:
        _awaited.remove(thread)


def watch(item: ForkAware) -> None:
    _watched.add(item)


class Lock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock that is free in a forked child, whichever thread held it in the parent.

    Taking and releasing it run no Python, so Ctrl-C can't come between them and their block.
    """

    def __init__(self) -> None:
        watch(self)

    def after_fork(self) -> None:
        if not self._is_owned():  # type: ignore[attr-defined]
            self._at_fork_reinit()  # type: ignore[attr-defined]


def _importing_for_hal(innermost: FrameType) -> bool:
    """hal imports lazily, and a child would wait for ever for a module that was half imported."""
    importing = False
    for frame, _ in traceback.walk_stack(innermost):
        module = str(frame.f_globals.get("__name__"))
        importing |= module.startswith(("importlib._bootstrap", "_frozen_importlib"))
        if importing and (module == "hal" or module.startswith(("hal.", "hal_"))):
            return True
    return False


def _others_are_busy() -> bool:
    collecting = gc.isenabled()
    gc.disable()  # Early releases of Python 3.11 can deadlock if they collect within this call.
    frames = sys._current_frames()
    if collecting:
        gc.enable()
    for thread in list(_forking):
        frames.pop(thread, None)
    return any(thread in _awaited or _importing_for_hal(frames[thread]) for thread in frames)


def _before() -> None:
    _forking.add(threading.get_ident())
    postponed.acquire()
    deadline = time.monotonic() + _LONGEST_WAIT
    _imp.acquire_lock()  # No import can begin while this is held.
    while _others_are_busy() and time.monotonic() < deadline:
        _imp.release_lock()
        time.sleep(0.005)
        _imp.acquire_lock()


def _in_parent() -> None:
    _forking.discard(threading.get_ident())
    postponed.release()
    _imp.release_lock()


def _in_child() -> None:
    _in_parent()
    _forking.clear()
    for item in list(_watched):
        item.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
