"""`submit`, `map` and `run_async`: from the caller's requests to work for the streams."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hal.errors import InputError
from hal.plugin.request import Request
from hal.runtime.base import Call
from hal.session.dumps import Dumper
from hal.session.plan import Plan
from hal.session.scheduling.batching import Batcher, Outputs, Results
from hal.session.scheduling.pool import StreamPool, WorkItem
from hal.system import forking, greenlets
from hal.tensors import Feeds

if TYPE_CHECKING:
    from concurrent.futures import Future

Stream = Callable[[Feeds, Call | None], Outputs]
Select = Callable[[Outputs], Outputs]


def stream_plans(plan: Plan, request: Request) -> list[Plan]:
    """A network for each stream, with its share of threads and cores. None for just one stream."""
    count = plan.context.streams
    if count == 1:
        return []
    plans = []
    for index in range(count):
        threads = len(range(index, request.threads, count)) or 1
        cores = request.cores and request.cores[index % len(request.cores) :: count]
        plans.append(plan.for_copy(threads=threads, cores=cores))
    shares = ", ".join(str(stream.context.threads) for stream in plans)
    request.emulated("streams", f"each has its own copy of the network, with {shares} threads")
    return plans


class Scheduler:
    def __init__(
        self,
        check: Callable[[Any], Feeds],
        streams: Sequence[Stream],
        batcher: Batcher,
        dumper: Dumper | None,
        abort: Callable[[], None],
    ) -> None:
        self._check = check
        self._streams = streams
        self._batcher = batcher
        self._dumper = dumper
        self._abort = abort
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
        self, inputs: Any, select: Select, call: Call | None, block: bool = True
    ) -> Future[Outputs]:
        try:
            feeds = self._snapshot(inputs)
        except InputError as error:
            failed = _new_future()
            failed.set_exception(error)
            return failed
        return self._enqueue([feeds], lambda results: select(_unwrap(results[0])), call, block)

    async def run_async(self, inputs: Any, select: Select, call: Call | None) -> Outputs:
        import asyncio

        # Each waiting task has one request, so the application's own concurrency is the bound.
        return await asyncio.wrap_future(self.submit(inputs, select, call, block=False))

    def _enqueue(
        self,
        requests: list[Feeds],
        finish: Callable[[Results], Any],
        call: Call | None,
        block: bool,
    ) -> Future[Any]:
        if greenlets.in_thread_pool():
            done = _new_future()
            try:
                done.set_result(finish(self._run_all(0, requests, call)))
            except Exception as error:
                done.set_exception(error)
            return done
        with self._lock:
            if self._pool is None:
                streams, size = len(self._streams), self._batcher.size
                self._pool = StreamPool(streams, size, self._run_all, self._abort)
            pool = self._pool
        item = WorkItem(requests, call, finish, _new_future())
        pool.put(item, block)
        return item.future

    def _run_all(self, stream: int, requests: list[Feeds], call: Call | None) -> Results:
        run, dumper = self._streams[stream], self._dumper
        prefixes = [dumper.save_inputs(feeds, call) for feeds in requests] if dumper else []
        results = self._batcher.run_all(lambda feeds: run(feeds, call), requests)
        for prefix, result in zip(prefixes, results, strict=False):
            if dumper and not isinstance(result, Exception):
                dumper.save_outputs(prefix, result)
        return results

    def map(self, requests: Iterable[Any], select: Select, call: Call | None) -> Iterator[Outputs]:
        # Unlike a generator, the built-in map can be resumed after it has raised.
        return map(select, map(_unwrap, self._results(iter(requests), call)))

    def _results(self, requests: Iterator[Any], call: Call | None) -> Iterator[Outputs | Exception]:
        # A work item is a whole batch, since a future costs more than a small request does.
        started: collections.deque[tuple[list[Any], Future[Any]]] = collections.deque()
        try:
            while chunk := self._read(requests):
                good = [item for item in chunk if not isinstance(item, Exception)]
                if len(self._streams) == 1:
                    yield from _merged(chunk, self._run_all(0, good, call))
                    continue
                started.append((chunk, self._enqueue(good, list, call, block=False)))
                if len(started) > 2 * len(self._streams):
                    chunk, future = started.popleft()
                    yield from _merged(chunk, future.result())
            for chunk, future in started:
                yield from _merged(chunk, future.result())
        finally:
            for _, future in started:  # After Ctrl-C, or when the iterator is dropped.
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


def _unwrap(result: Outputs | Exception) -> Outputs:
    if isinstance(result, Exception):
        raise result
    return result


def _merged(chunk: list[Any], results: Results) -> Results:
    if len(results) == len(chunk):
        return results
    computed = iter(results)
    return [item if isinstance(item, Exception) else next(computed) for item in chunk]
