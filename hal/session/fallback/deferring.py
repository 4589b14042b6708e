"""Having the fallback answer the new input shapes that a backend would make a run wait for."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hal.config.report import Placement
from hal.errors import InputError, ModelError, UnsupportedError
from hal.model import Model
from hal.runtime.base import Call, StandIn, closed_error
from hal.session.engine import OPEN_NETWORKS_PER_SESSION, Engine, PerShape
from hal.storage.cache import CacheEntry
from hal.system import greenlets
from hal.tensors import Feeds, Shapes

_SHAPES_REMEMBERED = 1024
_NEW = "the last run's shapes were new, and the backend would have compiled kernels for them"
_NOT_READY = "the backend needs a network for each set of input shapes, and this one wasn't ready"


@dataclasses.dataclass
class _Shape:
    runs: int = 0
    """On the fallback, while the backend was idle."""
    refusal: str = ""
    fault: Exception | None = None


class Deferred(PerShape):
    """Only the first run waits for its network. Other shapes get one in the background once they
    recur, and since that occupies the backend, the fallback takes all runs meanwhile."""

    def __init__(
        self,
        model: Model,
        entry: CacheEntry,
        open_for: Callable[[Shapes], Engine],
        expected: Callable[[], Sequence[Placement]],
        fallback: Engine,
    ) -> None:
        """`fallback` has the whole model."""
        super().__init__(model, entry, open_for, expected)
        self._names = [spec.name for spec in model.description.inputs]
        self._fallback = fallback
        self._seen: dict[tuple[tuple[int, ...], ...], _Shape] = {}
        self._preparer = threading.Thread()

    def run(self, feeds: Feeds, call: Call | None = None) -> Sequence[Any]:
        key = tuple(feeds[name].shape for name in self._names)
        with self._lock:
            if self.entry is None:
                raise closed_error()
            first, shape = not self._seen, self._seen.pop(key, None) or _Shape()
            self._seen[key] = shape
            if len(self._seen) > _SHAPES_REMEMBERED:
                del self._seen[next(iter(self._seen))]
            if first:
                self._add(key, shape)
            if fault := shape.fault:
                shape.fault = None
                raise fault
            idle = not self._preparer.is_alive()
            if idle and key in self._open:
                engine = self._open[key] = self._open.pop(key)
                self._placement = engine.placement
                return engine.run(feeds, call)
            results = StandIn(self._fallback.run(feeds, call))
            self._placement = partial(_because, shape.refusal or _NOT_READY, self._fallback)
            shape.runs += idle
            # At 2, 4, 8 and so on, so that shapes that keep displacing each other do so ever less.
            if idle and shape.runs > 1 and shape.runs.bit_count() == 1 and not shape.refusal:
                if greenlets.in_thread_pool():
                    self._add(key, shape)
                    return results
                # No daemon: Python would abort the process if it ended inside the runtime.
                self._preparer = threading.Thread(
                    target=self._add, args=(key, shape), name="hal-prepare", daemon=False
                )
                with contextlib.suppress(RuntimeError):  # None can start once Python is exiting.
                    self._preparer.start()
            return results

    def _add(self, key: tuple[tuple[int, ...], ...], shape: _Shape) -> None:
        try:
            self._open[key] = self._prepare(dict(zip(self._names, key, strict=True)))
            if len(self._open) > OPEN_NETWORKS_PER_SESSION:
                self._open.pop(next(iter(self._open))).close()
        except (InputError, ModelError, UnsupportedError) as error:
            # If they really are bad, the fallback raises in its turn.
            shape.refusal = f"the last run's shapes are refused: {error}"
        except Exception as error:  # The machine's, which the next run of these shapes reports.
            shape.fault = error

    def ask(self, method: str) -> list[Any]:
        with self._lock:
            engines = [*self._open.values(), self._fallback]  # A copy, as the preparer may add one.
            return [item for engine in engines for item in engine.ask(method)]

    def close(self) -> None:
        with self._lock:
            if self._preparer.is_alive() and self._preparer is not threading.current_thread():
                self._preparer.join()
            with contextlib.closing(self._fallback):
                super().close()


class RecurringOnly:
    """For a backend that compiles kernels for each new shape, which can take ten times a run. The
    fallback answers a shape the first time, except in the session's first run."""

    def __init__(self, model: Model, split: Engine, fallback: Engine) -> None:
        self.entry: CacheEntry | None = split.entry
        self._names = [spec.name for spec in model.description.inputs]
        self._split, self._fallback = split, fallback
        self._seen: set[tuple[object, ...]] = set()
        self._was_new = False

    def run(self, feeds: Feeds, call: Call | None = None) -> Sequence[Any]:
        key = tuple(getattr(feeds.get(name), "shape", None) for name in self._names)
        self._was_new = new = bool(self._seen) and key not in self._seen
        if new and len(self._seen) >= _SHAPES_REMEMBERED:
            self._seen = set()
        self._seen.add(key)
        return StandIn(self._fallback.run(feeds, call)) if new else self._split.run(feeds, call)

    def ask(self, method: str) -> list[Any]:
        return [*self._split.ask(method), *self._fallback.ask(method)]

    def placement(self) -> Sequence[Placement]:
        return _because(_NEW, self._fallback) if self._was_new else self._split.placement()

    def close(self) -> None:
        with contextlib.closing(self._fallback):
            self._split.close()


def _because(reason: str, fallback: Engine) -> list[Placement]:
    return [dataclasses.replace(at, reason=reason) for at in fallback.placement()]
