"""`submit`, `map` and `run_async`: from the caller's requests to work for the streams.

An error's traceback has the frames that it passed, and their callers'. So none of those may keep
the error once it is handed on: that cycle would hold the session until the collector next ran.
"""

from __future__ import annotations

import collections
import copy
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from hal.errors import InputError
from hal.runtime.base import Call
from hal.session.scheduling.batching import Batcher, Outputs, Results
from hal.session.scheduling.pool import RunAll, StreamPool, WorkItem
from hal.system import forking, greenlets
from hal.tensors import Feeds

if TYPE_CHECKING:
    from concurrent.futures import Future

Select = Callable[[Outputs], Outputs]


class Scheduler:
    """Its session holds it, so it is handed the session's `run` with each request."""

    def __init__(
        self,
        check: Callable[[Any], Feeds],
        streams: int,
        batcher: Batcher,
        abort: Callable[[], None],
    ) -> None:
        self._check, self._streams, self._batcher = check, streams, batcher
        method = weakref.WeakMethod(abort)
        self._abort = lambda: (alive := method()) and alive()
        self._lock = forking.Lock()
        self._pool: StreamPool | None = None
        forking.watch(self)

    def after_fork(self) -> None:
        self._pool = None  # A new one waits for its first use, since gevent may patch the child.

    def _snapshot(self, inputs: Any) -> Feeds:
        """A copy, because the caller may reuse its arrays before the request's turn comes."""
        feeds = self._check(inputs)
        copied = {} if type(feeds) is dict else copy.copy(feeds)
        for name, value in feeds.items():
            copied[name] = value.copy() if type(value) is np.ndarray else copy.deepcopy(value)
        return copied

    def submit(
        self, run: RunAll, inputs: Any, select: Select, call: Call | None, block: bool = True
    ) -> Future[Outputs]:
        try:
            feeds = self._snapshot(inputs)
        except InputError as error:
            return _failed(error)
        return self._enqueue(
            run, [feeds], lambda results: select(_unwrap(results.pop())), call, block
        )

    async def run_async(
        self, run: RunAll, inputs: Any, select: Select, call: Call | None
    ) -> Outputs:
        import asyncio

        # Each waiting task has one request, so the application's own concurrency is the bound.
        return await asyncio.wrap_future(self.submit(run, inputs, select, call, block=False))

    def _enqueue(
        self,
        run: RunAll,
        requests: list[Feeds],
        finish: Callable[[Results], Any],
        call: Call | None,
        block: bool,
    ) -> Future[Any]:
        if greenlets.in_thread_pool():
            done = _new_future()
            try:
                done.set_result(finish(run(0, requests, call)))
            except Exception as error:
                return _failed(error)
            return done
        with self._lock:
            if self._pool is None:
                self._pool = StreamPool(self._streams, self._batcher.size, self._abort)
            pool = self._pool
        item = WorkItem(run, requests, call, finish, _new_future())
        pool.put(item, block)
        return item.future

    def map(
        self, run: RunAll, requests: Iterable[Any], select: Select, call: Call | None
    ) -> Iterator[Outputs]:
        # Unlike a generator, the built-in map can be resumed after it has raised.
        return map(select, map(_unwrap, self._results(run, iter(requests), call)))

    def _results(
        self, run: RunAll, requests: Iterator[Any], call: Call | None
    ) -> Iterator[Outputs | Exception]:
        # A work item is a whole batch, since a future costs more than a small request does.
        started: collections.deque[tuple[list[Any], Future[Any]]] = collections.deque()
        try:
            while chunk := self._read(requests):
                good = [item for item in chunk if not isinstance(item, Exception)]
                if self._streams == 1:
                    yield from _merged(chunk, run(0, good, call))
                    continue
                started.append((chunk, self._enqueue(run, good, list, call, block=False)))
                if len(started) > 2 * self._streams:
                    chunk, future = started.popleft()
                    yield from _merged(chunk, future.result())
            for chunk, future in started:
                yield from _merged(chunk, future.result())
        finally:
            for chunk, future in started:  # After Ctrl-C, or when the iterator is dropped.
                chunk.clear()
                future.cancel()

    def _read(self, requests: Iterator[Any]) -> list[Feeds | Exception]:
        chunk: list[Feeds | Exception] = []
        for _ in range(self._batcher.size):
            try:
                chunk.append(self._snapshot(next(requests)))
            except StopIteration:
                break
            except Exception as error:  # The iterable's own too: earlier results still come first.
                chunk.append(error)
        return chunk

    def close(self) -> None:
        if pool := self._pool:
            pool.close()


def _new_future() -> Future[Any]:
    import concurrent.futures  # It imports logging, which a program that only calls `run` can skip.

    return concurrent.futures.Future()


def _failed(error: Exception) -> Future[Any]:
    future = _new_future()
    future.set_exception(error)
    return future


def _unwrap(result: Outputs | Exception) -> Outputs:
    if not isinstance(result, Exception):
        return result
    try:
        raise result
    finally:
        del result


def _merged(chunk: list[Any], results: Results) -> Iterator[Outputs | Exception]:
    """The results, with the chunk's errors in their places. It empties both lists."""
    merged = [item if isinstance(item, Exception) else results.pop(0) for item in chunk]
    chunk.clear()
    return iter(merged)
