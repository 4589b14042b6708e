"""A bounded queue in front of a session's streams."""

import collections
import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from hal.errors import InputError
from hal.runtime.base import Call, closed_error
from hal.session.dumps import Dumper
from hal.session.scheduling.batching import Batcher, Outputs
from hal.system import forking
from hal.tensors import Feeds

_BATCHES_WAITING_PER_STREAM = 4
Lane = Callable[[Feeds, Call | None], Outputs]


@dataclass
class _Job:
    requests: list[Feeds]
    finish: Callable[[list[Outputs | Exception]], Any]
    """Turns the requests' outcomes into the future's result."""
    call: Call | None
    future: Future[Any] = field(default_factory=Future)


class Scheduler:
    def __init__(
        self,
        check: Callable[[Any], Feeds],
        lanes: Sequence[Lane],
        batcher: Batcher,
        dumper: Dumper | None,
    ) -> None:
        self._check = check
        self._lanes = lanes
        self._batcher = batcher
        self._dumper = dumper
        self._closed = False
        self.after_fork()
        forking.watch(self)

    def after_fork(self) -> None:
        self._waiting: collections.deque[_Job] = collections.deque()
        self._lock = threading.Lock()
        self._room = threading.Semaphore(
            _BATCHES_WAITING_PER_STREAM * len(self._lanes) * self._batcher.size
        )
        self._idle: queue.SimpleQueue[Lane] = queue.SimpleQueue()
        for lane in self._lanes:
            self._idle.put(lane)
        self._threads = ThreadPoolExecutor(len(self._lanes), "hal-stream")

    def _snapshot(self, inputs: Any) -> Feeds:
        """A copy, because the caller may reuse its arrays before the request's turn comes."""
        return {name: _copy(value) for name, value in self._check(inputs).items()}

    def submit(
        self, inputs: Any, select: Callable[[Outputs], Outputs], call: Call | None
    ) -> Future[Outputs]:
        def finish(outcomes: list[Outputs | Exception]) -> Outputs:
            return select(_delivered(outcomes[0]))

        try:
            return self._enqueue(_Job([self._snapshot(inputs)], finish, call))
        except InputError as error:
            failed: Future[Outputs] = Future()
            failed.set_exception(error)
            return failed

    def _enqueue(self, job: _Job) -> Future[Any]:
        self._room.acquire()
        with self._lock:
            if self._closed:
                self._room.release()
                raise closed_error()
            self._waiting.append(job)
            self._threads.submit(self._serve)
        return job.future

    def _take(self) -> list[_Job]:
        """The jobs that are waiting now, up to one batch. Nothing waits for a batch to fill."""
        jobs: list[_Job] = []
        room = self._batcher.size
        with self._lock:
            while self._waiting:
                job = self._waiting[0]
                if jobs and (len(job.requests) > room or job.call != jobs[0].call):
                    break
                self._waiting.popleft()
                self._room.release()
                if job.future.set_running_or_notify_cancel():
                    jobs.append(job)
                    room -= len(job.requests)
        return jobs

    def _run_all(
        self, lane: Lane, requests: list[Feeds], call: Call | None
    ) -> list[Outputs | Exception]:
        dumper = self._dumper
        prefixes = [dumper.save_inputs(feeds, call) for feeds in requests] if dumper else []
        outcomes = self._batcher.run_all(lambda feeds: lane(feeds, call), requests)
        for prefix, outcome in zip(prefixes, outcomes, strict=False):
            if dumper and not isinstance(outcome, Exception):
                dumper.save_outputs(prefix, outcome)
        return outcomes

    def _serve(self) -> None:
        jobs, lane = self._take(), self._idle.get()
        requests = [feeds for job in jobs for feeds in job.requests]
        try:
            outcomes = iter(self._run_all(lane, requests, jobs[0].call if jobs else None))
        except Exception as error:
            outcomes = itertools.repeat(error)
        self._idle.put(lane)
        for job in jobs:
            try:
                job.future.set_result(job.finish([next(outcomes) for _ in job.requests]))
            except Exception as error:
                job.future.set_exception(error)

    def map(
        self, requests: Iterable[Any], select: Callable[[Outputs], Outputs], call: Call | None
    ) -> Iterator[Outputs]:
        # Unlike a generator, the built-in map can be carried on with after it has raised.
        return map(select, map(_delivered, self._outcomes(iter(requests), call)))

    def _outcomes(
        self, requests: Iterator[Any], call: Call | None
    ) -> Iterator[Outputs | Exception]:
        # A job is a whole batch, since a future costs more than a small request does.
        started: collections.deque[tuple[list[Any], Future[Any]]] = collections.deque()
        try:
            while chunk := self._read(requests):
                good = [item for item in chunk if not isinstance(item, Exception)]
                if len(self._lanes) == 1:
                    yield from _merged(chunk, self._run_all(self._lanes[0], good, call))
                    continue
                started.append((chunk, self._enqueue(_Job(good, list, call))))
                if len(started) > 2 * len(self._lanes):
                    chunk, future = started.popleft()
                    yield from _merged(chunk, future.result())
            for chunk, future in started:
                yield from _merged(chunk, future.result())
        finally:
            for _, future in started:  # After Ctrl-C, or when the iterator is dropped.
                future.cancel()

    def _read(self, requests: Iterator[Any]) -> list[Feeds | Exception]:
        chunk: list[Feeds | Exception] = []
        while len(chunk) < self._batcher.size:
            try:
                chunk.append(self._snapshot(next(requests)))
            except StopIteration:
                break
            except Exception as error:  # The iterable's own too: earlier results still come first.
                chunk.append(error)
        return chunk

    def close(self) -> None:
        """Jobs that are still waiting then fail, as their session is closed."""
        with self._lock:
            self._closed = True
        self._threads.shutdown(wait=False)


def _copy(value: Any) -> Any:
    if type(value) is list:
        return [_copy(item) for item in value]
    return None if value is None else value.copy()


def _delivered(outcome: Outputs | Exception) -> Outputs:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _merged(chunk: list[Any], results: Iterable[Any]) -> list[Outputs | Exception]:
    computed = iter(results)
    return [item if isinstance(item, Exception) else next(computed) for item in chunk]
