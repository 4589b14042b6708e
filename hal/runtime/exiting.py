"""Python waits for background work before it exits, which is unwelcome after Ctrl-C."""

import concurrent.futures.thread  # noqa: F401 - its hook, which waits, then runs after this one
import sys
import threading
import weakref
from typing import Protocol


class Closable(Protocol):
    def close(self) -> None: ...


_busy: weakref.WeakSet[Closable] = weakref.WeakSet()


def close_if_ctrl_c_ends_python(item: Closable) -> None:
    _busy.add(item)


def _before_waiting() -> None:
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        for item in list(_busy):
            item.close()


# The hooks of `atexit` come only after the wait.
threading._register_atexit(_before_waiting)  # type: ignore[attr-defined]
