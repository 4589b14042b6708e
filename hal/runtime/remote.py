"""A driver in a worker, which is started on first use and replaced when it dies."""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hal import errors
from hal.runtime.base import (
    WHILE_LOADING,
    WHILE_RUNNING,
    Arguments,
    Call,
    Runtime,
    closed_error,
    translated,
)
from hal.runtime.worker.process import DriverFailure, Launch, Worker
from hal.system import forking
from hal.tensors import Feeds

# Some runtimes never free a closed model's threads or memory.
_SESSIONS_PER_WORKER = 200
_spares = contextvars.ContextVar[dict[Launch, Worker] | None]("spare workers", default=None)
_lender = contextvars.ContextVar["RemoteRuntime | None"]("lender", default=None)


@contextlib.contextmanager
def reuse_workers() -> Iterator[None]:
    """Within this block, a session that this thread closes hands its worker on to the next."""
    pool: dict[Launch, Worker] = {}
    token = _spares.set(pool)
    try:
        yield
    finally:
        _spares.reset(token)
        for worker in pool.values():
            worker.stop()


class _Borrowed:
    """Another session's worker, which outlasts this one."""

    def __init__(self, owner: "RemoteRuntime") -> None:
        self.call, self.open, self.lent = owner.call, owner.open, owner.lent

    def close(self) -> None:
        pass


def borrowed(launch: Launch) -> Runtime | None:
    lender = _lender.get()
    return _Borrowed(lender) if lender and lender.launch == launch else None


class RemoteRuntime:
    def __init__(
        self,
        launch: Launch,
        load_timeout: float,
        timeout: float | None = None,
        keep_memory: bool = True,
    ) -> None:
        """Without `keep_memory`, freed memory goes back to the system after each run."""
        self.backend = launch.backend
        self.launch = launch
        self._load_timeout = load_timeout
        self._timeout = timeout
        self._keep_memory = keep_memory
        self._worker: Worker | None = None
        self._open: set[int] = set()
        self._keys = itertools.count()
        self._lock = forking.Lock()
        self._closed = False

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        token = _lender.set(self)
        try:
            yield
        finally:
            _lender.reset(token)

    def _live_worker(self) -> Worker:
        if self._closed:
            raise closed_error()
        if self._worker is None and (pool := _spares.get()):
            self._worker = pool.pop(self.launch, None)
        if self._worker is None or not self._worker.alive:
            if self._worker:
                self._worker.stop()
            self._open.clear()
            self._worker = Worker(self.launch)
        return self._worker

    def _error(self, error: Exception, meanings: Mapping[str, type[errors.Error]]) -> errors.Error:
        if self._closed and isinstance(error, errors.WorkerError):
            return closed_error()
        return translated(self.backend, error, meanings)

    def _load_step(self, worker: Worker, *message: Any) -> Any:
        try:
            return worker.request(list(message), self._load_timeout, "load_timeout")
        except (DriverFailure, errors.WorkerError) as error:
            raise self._error(error, WHILE_LOADING) from None

    def call(self, function: str, /, **arguments: Any) -> Any:
        with self._lock:
            return self._load_step(self._live_worker(), "call", function, arguments)

    def open(self, arguments: Arguments) -> "RemoteNetwork":
        network = RemoteNetwork(self, next(self._keys), arguments)
        with self._lock:
            self._worker_with(network)
        return network

    def _worker_with(self, network: "RemoteNetwork") -> Worker:
        worker = self._live_worker()
        if network.key not in self._open:
            network.info = self._load_step(worker, "open", network.key, network.arguments())
            self._open.add(network.key)
        return worker

    def use(self, network: "RemoteNetwork", message: list[Any], timeout: float | None) -> Any:
        with self._lock:
            try:
                worker = self._worker
                if not (worker and network.key in self._open and worker.alive) or self._closed:
                    worker = self._worker_with(network)
                result = worker.request(message, timeout or self._timeout, "timeout")
                if not self._keep_memory:
                    worker.request(["trim"], self._load_timeout, "load_timeout")
                    worker.free_memory()
            except (DriverFailure, errors.WorkerError) as error:
                raise self._error(error, WHILE_RUNNING) from None
            return result

    def forget(self, key: int) -> None:
        with self._lock:
            if key in self._open and self._worker and self._worker.alive:
                try:
                    self._load_step(self._worker, "close", key)
                except errors.Error:
                    self._worker.stop()  # Which frees the network just as well.
            self._open.discard(key)

    def close(self) -> None:
        self._closed = True
        while not self._lock.acquire(timeout=0.01):
            if busy := self._worker:
                busy.kill()  # The run under way might never end.
        try:
            self._retire_worker()
        finally:
            self._lock.release()

    def _retire_worker(self) -> None:
        worker = self._worker
        if worker is None:
            return
        worker.sessions_served += 1
        spare, pool = None, _spares.get()
        if pool is not None and worker.alive and worker.sessions_served < _SESSIONS_PER_WORKER:
            for key in list(self._open):
                self.forget(key)
            spare = pool.setdefault(self.launch, worker)
        if spare is not worker:
            worker.stop()
        self._worker = None


class RemoteNetwork:
    def __init__(self, runtime: RemoteRuntime, key: int, arguments: Arguments) -> None:
        self._runtime = runtime
        self.key = key
        self.arguments = arguments
        self.info: Mapping[str, Any] = {}

    def run(self, feeds: Feeds, call: Call | None = None) -> Sequence[Any]:
        timeout = call.timeout if call else None
        settings = call.settings.get(self._runtime.backend) if call else None
        message = ["run", self.key, settings, feeds]
        return self._runtime.use(self, message, timeout)  # type: ignore[no-any-return]

    def ask(self, method: str) -> Any:
        return self._runtime.use(self, ["ask", self.key, method], None)

    def close(self) -> None:
        self._runtime.forget(self.key)
