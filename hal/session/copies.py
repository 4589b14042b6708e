"""A session's further networks: for streams, timeouts, and requests that need another model."""

import contextlib
import weakref
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

from hal.runtime.base import closed_error
from hal.session.plan import Plan
from hal.system import forking


class Closable(Protocol):
    def close(self) -> None: ...


Copy = TypeVar("Copy", bound=Closable)
MakePlan = Callable[[Plan, contextlib.ExitStack], Plan]
"""From the session's plan to a copy's. What it puts on the stack lasts as long as the copy."""
_RECENT = 4


class Copies(Generic[Copy]):
    """Each is opened on first use. None may refer to its session, which could then not be freed."""

    def __init__(self, plan: Plan, open_plan: Callable[[Plan, contextlib.ExitStack], Copy]) -> None:
        """`open_plan` gives a copy that keeps all its resources on the stack, and closes that."""
        self._plan, self._open_plan = plan, open_plan
        self._open: dict[Hashable, Copy] = {}
        self._resources: dict[Hashable, contextlib.ExitStack] = {}
        self.recent: list[Hashable] = []
        """The keys of `get_recent`, from the least recently used."""
        self._lock = forking.Lock()
        self._closed = False

    def get(self, key: Hashable, make_plan: MakePlan) -> Copy:
        """It doesn't wait if that copy is open."""
        if copy := self._open.get(key):
            return copy
        with self._lock, forking.postponed(), contextlib.ExitStack() as on_failure:
            if self._closed:
                raise closed_error()
            if key not in self._open:
                resources = on_failure.enter_context(contextlib.ExitStack())
                self._open[key] = self._open_plan(make_plan(self._plan, resources), resources)
                self._resources[key] = resources
                on_failure.pop_all()
            return self._open[key]

    def get_recent(self, key: Hashable, make_plan: MakePlan) -> Copy:
        """Only a few of these stay open. One that is evicted is closed after its last run."""
        with self._lock:
            copy = self.get(key, make_plan)
            self.recent = [*(other for other in self.recent if other != key), key]
            if len(self.recent) > _RECENT:
                oldest = self.recent.pop(0)
                close = self._resources.pop(oldest).close
                weakref.finalize(self._open.pop(oldest), close).atexit = False
            return copy

    def close(self) -> None:
        with self._lock, contextlib.ExitStack() as everything:
            self._closed = True
            while self._open:
                everything.callback(self._open.popitem()[1].close)
