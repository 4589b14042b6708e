"""Forking safely: not in the middle of what a child couldn't finish, and telling objects after.

A child has only the thread that forked. Whatever the others had locked or half done stays so.
"""

import _imp
import _thread
import concurrent.futures.thread  # noqa: F401 - see the end of this file
import contextlib
import gc
import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Protocol

_LONGEST_WAIT = 120
# hal leaves work until it is needed, and these functions of importlib, pydantic and tempfile do it
# under locks that a child would wait on for ever.
_FIRST_USES = {"_find_and_load", "model_rebuild", "_gettempdir", "_get_candidate_names"}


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


def stacks() -> dict[int, list[FrameType]]:
    """Where each other thread is, innermost call first."""
    collecting = gc.isenabled()
    gc.disable()  # Early releases of Python 3.11 can deadlock if they collect within this call.
    innermost = sys._current_frames()
    if collecting:
        gc.enable()
    innermost.pop(threading.get_ident(), None)
    return {thread: list(_outwards(frame)) for thread, frame in innermost.items()}


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _setting_up_for_hal(stack: list[FrameType]) -> bool:
    callers = itertools.dropwhile(lambda frame: frame.f_code.co_name not in _FIRST_USES, stack)
    modules = (str(frame.f_globals.get("__name__")) for frame in callers)
    return any(module == "hal" or module.startswith(("hal.", "hal_")) for module in modules)


def _others_are_busy() -> bool:
    return any(
        thread not in _forking and (thread in _awaited or _setting_up_for_hal(stack))
        for thread, stack in stacks().items()
    )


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


# The hooks of `logging` and `concurrent.futures` must be there already: they take locks, so they
# have to run after the wait, and one that came during it would release a lock that it never took.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
