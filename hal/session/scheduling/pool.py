"""A bounded queue in front of a session's streams.

A stream has a thread only while there is work. These threads aren't daemons, so Python finishes
the queue before it exits. A ThreadPoolExecutor would refuse work once the main thread has ended.
"""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from hal.errors import RunError
from hal.runtime.base import Call, closed_error
from hal.session.scheduling.batching import Results
from hal.tensors import Feeds

if TYPE_CHECKING:
    from concurrent.futures import Future

_QUEUED_BATCHES_PER_STREAM = 4
_IDLE_SECONDS = 0.1
"""How long a thread waits for more work, and so the most that it delays the process's exit."""
_THREAD_NAME = "hal-stream"

RunAll = Callable[[int, list[Feeds], Call | None], Results]
"""Runs requests on the stream of that index."""


class WorkItem(NamedTuple):
    run: RunAll
    """Only this keeps the session alive, so one that is dropped goes with its last request."""
    requests: list[Feeds]
    call: Call | None
    finish: Callable[[Results], Any]
    """Turns the requests' results into the future's."""
    future: Future[Any]


class StreamPool:
    def __init__(self, streams: int, max_batch: int, abort: Callable[[], None]) -> None:
        """`abort` ends all work, when Ctrl-C has ended Python."""
        self._max_batch, self._abort = max_batch, abort
        self._capacity = _QUEUED_BATCHES_PER_STREAM * streams * max_batch
        self._lock = threading.RLock()  # Re-entrant, since a signal handler may close the session.
        self._has_work = threading.Condition(self._lock)
        self._has_room = threading.Condition(self._lock)
        self._queue: collections.deque[WorkItem] = collections.deque()
        self._dequeued = 0
        self._idle_threads = 0
        self._free_streams = list(reversed(range(streams)))
        self._closed = False

    def put(self, item: WorkItem, block: bool) -> None:
        """With `block`, return only once the item is within the queue's capacity."""
        if _only_daemons_remain():  # Or a daemon could keep the process from ever ending.
            raise RunError("Python is exiting, so a daemon thread can't queue requests")
        with self._lock:
            if self._closed:
                raise closed_error()
            self._queue.append(item)
            excess = len(self._queue) - self._capacity
            admitted_at = self._dequeued + excess
            needs_thread = self._free_streams and len(self._queue) > self._idle_threads
            self._has_work.notify()
        try:
            if needs_thread and not _start(self._serve_in_background):
                self._serve(idle_seconds=0)
            # A future's callback runs on a stream's thread, which would wait for itself.
            if block and excess > 0 and threading.current_thread().name != _THREAD_NAME:
                with self._lock:
                    self._has_room.wait_for(lambda: self._closed or self._dequeued >= admitted_at)
        except BaseException:
            item.future.cancel()
            raise

    def _serve_in_background(self) -> None:
        ended = threading.Event()

        def abort_after_ctrl_c() -> None:
            while not ended.wait(_IDLE_SECONDS):
                last_error = getattr(sys, "last_value", None)
                if isinstance(last_error, KeyboardInterrupt) and not _main_is_alive():
                    self._abort()

        _start(abort_after_ctrl_c)
        try:
            self._serve(_IDLE_SECONDS)
        finally:
            ended.set()

    def _serve(self, idle_seconds: float) -> None:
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

    def _dequeue_batch(self) -> list[WorkItem]:
        """What is queued now, up to one batch. Nothing waits for a batch to fill."""
        batch: list[WorkItem] = []
        room = self._max_batch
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

    def _complete(self, stream: int, batch: list[WorkItem]) -> None:
        """It empties the batch, or an idle thread would keep the session."""
        if not batch:
            return
        requests = [feeds for item in batch for feeds in item.requests]
        try:
            results = batch[0].run(stream, requests, batch[0].call)
        except Exception as error:
            results = [error] * len(requests)
        while batch:
            item = batch.pop(0)
            try:
                item.future.set_result(item.finish([results.pop(0) for _ in item.requests]))
            except Exception as error:
                item.future.set_exception(error)
        del item  # An error's traceback has this frame, so the future would be in a cycle.

    def close(self) -> None:
        """Requests that are still queued then fail, as their session is closed."""
        with self._lock:
            self._closed = True
            self._has_work.notify_all()
            self._has_room.notify_all()


def _main_is_alive() -> bool:
    return threading.main_thread().is_alive()


def _start(target: Callable[[], None]) -> bool:
    """False if no thread can start, or in an atexit handler, where none would be waited for."""
    if _main_is_alive() or threading.current_thread() is not threading.main_thread():
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=target, name=_THREAD_NAME, daemon=False).start()
            return True
    return False


def _only_daemons_remain() -> bool:
    """Whether the caller is a daemon thread, and Python waits for nothing but hal's own."""
    if not threading.current_thread().daemon or _main_is_alive():
        return False
    return not any(
        not thread.daemon and thread.is_alive() and not thread.name.startswith("hal-")
        for thread in threading.enumerate()
    )
