"""A bounded queue in front of a session's streams.

A stream has a thread only while there is work. These threads aren't daemons, so Python finishes
the queue before it exits. A ThreadPoolExecutor would refuse work once the main thread has ended.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hal.errors import InputError, RunError
from hal.runtime.base import Call, closed_error
from hal.session.dumps import Dumper
from hal.session.scheduling.batching import Batcher, Outputs
from hal.system import forking
from hal.tensors import Feeds

if TYPE_CHECKING:
    from concurrent.futures import Future

_QUEUED_BATCHES_PER_STREAM = 4
_IDLE_SECONDS = 0.1
"""How long a thread waits for more work, and so the most that it delays the process's exit."""
_THREAD_NAME = "hal-stream"

Stream = Callable[[Feeds, Call | None], Outputs]
Select = Callable[[Outputs], Outputs]
Results = list[Outputs | Exception]


class _WorkItem(NamedTuple):
    requests: list[Feeds]
    finish: Callable[[Results], Any]
    """Turns the requests' results into the future's."""
    call: Call | None
    future: Future[Any]


class Scheduler:
    def __init__(
        self,
        check: Callable[[Any], Feeds],
        streams: Sequence[Stream],
        batcher: Batcher,
        dumper: Dumper | None,
    ) -> None:
        self._check = check
        self._streams = streams
        self._batcher = batcher
        self._dumper = dumper
        self._closed = False
        self.after_fork()
        forking.watch(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # Re-entrant, since a signal handler may close the session.
        self._has_work = threading.Condition(self._lock)
        self._has_room = threading.Condition(self._lock)
        self._queue: collections.deque[_WorkItem] = collections.deque()
        self._dequeued = 0
        self._idle_threads = 0
        self._free_streams = list(reversed(self._streams))

    def _snapshot(self, inputs: Any) -> Feeds:
        """A copy, because the caller may reuse its arrays before the request's turn comes."""
        return {name: _copy(value) for name, value in self._check(inputs).items()}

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
        if _only_daemons_remain():  # Or a daemon could keep the process from ever ending.
            raise RunError("Python is exiting, so a daemon thread can't queue requests")
        future = _new_future()
        capacity = _QUEUED_BATCHES_PER_STREAM * len(self._streams) * self._batcher.size
        with self._lock:
            if self._closed:
                raise closed_error()
            self._queue.append(_WorkItem(requests, finish, call, future))
            queued = len(self._queue)
            admitted_at = self._dequeued + queued - capacity
            needs_thread = queued > self._idle_threads and bool(self._free_streams)
            self._has_work.notify()
        try:
            if needs_thread:
                self._start_thread()
            # A future's callback runs on a stream's thread, which would wait for itself.
            if block and queued > capacity and threading.current_thread().name != _THREAD_NAME:
                with self._lock:
                    self._has_room.wait_for(lambda: self._closed or self._dequeued >= admitted_at)
        except BaseException:
            future.cancel()
            raise
        return future

    def _start_thread(self) -> None:
        """Where Python wouldn't wait for a new thread, or can't start one, the caller's serves."""
        main = threading.main_thread()
        in_atexit = threading.current_thread() is main and not main.is_alive()
        if not in_atexit:
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._serve, name=_THREAD_NAME, daemon=False).start()
                return
        self._serve(idle_seconds=0)

    def _serve(self, idle_seconds: float = _IDLE_SECONDS) -> None:
        with self._lock:
            if not self._free_streams:
                return
            stream = self._free_streams.pop()
        while True:
            with self._lock:
                if not (self._queue or self._closed):
                    self._idle_threads += 1
                    self._has_work.wait(idle_seconds)
                    self._idle_threads -= 1
                if not self._queue:
                    self._free_streams.append(stream)
                    return
                batch = self._dequeue_batch()
            try:
                self._complete(stream, batch)
            except BaseException:
                self._free_streams.append(stream)
                raise

    def _dequeue_batch(self) -> list[_WorkItem]:
        """What is queued now, up to one batch. Nothing waits for a batch to fill."""
        batch: list[_WorkItem] = []
        room = self._batcher.size
        while self._queue:
            item = self._queue[0]
            if batch and (len(item.requests) > room or item.call != batch[0].call):
                break
            self._queue.popleft()
            self._dequeued += 1
            if item.future.set_running_or_notify_cancel():
                batch.append(item)
                room -= len(item.requests)
        self._has_room.notify_all()
        return batch

    def _complete(self, stream: Stream, batch: list[_WorkItem]) -> None:
        if not batch:
            return
        requests = [feeds for item in batch for feeds in item.requests]
        try:
            results = self._run_all(stream, requests, batch[0].call)
        except Exception as error:
            results = [error] * len(requests)
        start = 0
        for item in batch:
            end = start + len(item.requests)
            try:
                item.future.set_result(item.finish(results[start:end]))
            except Exception as error:
                item.future.set_exception(error)
            start = end

    def _run_all(self, stream: Stream, requests: list[Feeds], call: Call | None) -> Results:
        dumper = self._dumper
        prefixes = [dumper.save_inputs(feeds, call) for feeds in requests] if dumper else []
        results = self._batcher.run_all(lambda feeds: stream(feeds, call), requests)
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
                    yield from _merged(chunk, self._run_all(self._streams[0], good, call))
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
        """Requests that are still queued then fail, as their session is closed."""
        with self._lock:
            self._closed = True
            self._has_work.notify_all()
            self._has_room.notify_all()


def _new_future() -> Future[Any]:
    import concurrent.futures  # It imports logging, which a program that only calls `run` can skip.

    return concurrent.futures.Future()


def _only_daemons_remain() -> bool:
    """Whether the caller is a daemon thread, and Python waits for nothing but hal's own."""
    if not threading.current_thread().daemon or threading.main_thread().is_alive():
        return False
    return not any(
        not thread.daemon and thread.is_alive() and not thread.name.startswith("hal-")
        for thread in threading.enumerate()
    )


def _copy(value: Any) -> Any:
    if type(value) is list:
        return [_copy(item) for item in value]
    return None if value is None else value.copy()


def _unwrap(result: Outputs | Exception) -> Outputs:
    if isinstance(result, Exception):
        raise result
    return result


def _merged(chunk: list[Any], results: Results) -> Results:
    if len(results) == len(chunk):
        return results
    computed = iter(results)
    return [item if isinstance(item, Exception) else next(computed) for item in chunk]
