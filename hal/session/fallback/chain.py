"""A split model's open pieces, and running them in turn."""

import contextlib
import copy
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from hal.config.report import Placement
from hal.errors import InputError, RunTimeoutError, UnsupportedError
from hal.model import Description
from hal.runtime.base import Call, closed_error
from hal.session.engine import Engine
from hal.session.inputs import InputChecker
from hal.storage.cache import CacheEntry
from hal.system import forking
from hal.tensors import Feeds


class Link:
    """One piece. If its backend declines particular values, the fallback computes those."""

    def __init__(
        self, description: Description, engine: Engine, open_spare: Callable[[], Engine] | None
    ) -> None:
        self.description = description
        self.engine = engine
        self.declined = ""
        """Why the fallback computed the last run, if it did."""
        self._open_spare = open_spare
        self._spare: Engine | None = None
        self._lock = forking.Lock()
        self._closed = False

    def run(self, feeds: Feeds, call: Callable[[], Call | None]) -> Sequence[Any]:
        try:
            results, self.declined = self.engine.run(feeds, call()), ""
        except (InputError, UnsupportedError) as error:
            if self._open_spare is None:
                raise
            # If the input really is bad, the fallback raises in its turn.
            results = self._opened(self._open_spare).run(feeds, call())
            self.declined = f"the last run's values were declined: {error}"
        return results

    def _opened(self, open_spare: Callable[[], Engine]) -> Engine:
        with self._lock:
            if self._closed:
                raise closed_error()
            if self._spare is None:
                self._spare = open_spare()
            return self._spare

    def placement(self) -> Sequence[Placement]:
        if not (self.declined and self._spare):
            return self.engine.placement()
        return [dataclasses.replace(at, reason=self.declined) for at in self._spare.placement()]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.engine.close()
            if self._spare:
                self._spare.close()


class Chain:
    def __init__(
        self,
        whole: Description,
        links: Sequence[Link],
        entry: CacheEntry,
        timeout: float | None,
        place: Callable[[Sequence[Sequence[Placement]]], Sequence[Placement]],
    ) -> None:
        """`place` merges the links' placements into the whole model's."""
        self.entry: CacheEntry | None = entry
        self._links = links
        self._timeout = timeout
        self._place = place
        self._outputs = [spec.name for spec in whole.outputs]
        self._stages: list[tuple[Link, list[str], list[str], Any, set[str]]] = []
        needed_later = set(self._outputs)
        for link in reversed(links):
            reads = [spec.name for spec in link.description.inputs]
            writes = [spec.name for spec in link.description.outputs]
            # A runtime trusts the shapes that it is given, and these are only inferred.
            check = InputChecker(link.description.inputs, relaxed=False).check
            self._stages.insert(0, (link, reads, writes, check, set(reads) - needed_later))
            needed_later.update(reads)

    def _calls(self, call: Call | None) -> Callable[[], Call | None]:
        """Gives each piece the time that those before it have left."""
        timeout = (call and call.timeout) or self._timeout
        if not timeout:
            return lambda: call
        return functools.partial(_remaining, call or Call(), timeout, time.monotonic())

    def run(self, feeds: Feeds, call: Call | None = None) -> Sequence[Any]:
        if len(self._links) == 1:
            return self._links[0].run(feeds, lambda: call)
        values, calls = dict(feeds), self._calls(call)
        for link, reads, writes, check, spent in self._stages:
            results = link.run(check({name: values[name] for name in reads}), calls)
            values.update(zip(writes, results, strict=True))
            for name in spent:
                del values[name]
        return [
            copy.deepcopy(feeds[name]) if name in feeds else values[name] for name in self._outputs
        ]

    def ask(self, method: str) -> list[Any]:
        return [item for link in self._links for item in link.engine.ask(method)]

    def placement(self) -> Sequence[Placement]:
        return self._place([link.placement() for link in self._links])

    def close(self) -> None:
        with contextlib.ExitStack() as everything:
            if self.entry:
                everything.callback(self.entry.release)
            for link in self._links:
                everything.callback(link.close)


def _remaining(call: Call, timeout: float, start: float) -> Call:
    left = timeout - (time.monotonic() - start)
    if left <= 0:
        raise RunTimeoutError(f"the run took longer than timeout={timeout:g} s")
    return dataclasses.replace(call, timeout=left)
