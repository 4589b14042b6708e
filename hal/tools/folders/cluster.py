"""A job's runs as tasks on a Dask cluster. Dask places them, and repeats those that it loses."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Self

from hal.config.context import Context
from hal.config.report import Status
from hal.config.run_options import RunOptions
from hal.errors import BackendUnavailableError, ContextError, Error, OptionWarning, WorkerError
from hal.model import ModelSource
from hal.progress import Progress
from hal.tools.folders.executor import Deliver, Executor, Setup, Task
from hal.tools.folders.outputs import Write
from hal.tools.folders.upload import Upload

try:
    import dask.config
    import distributed
    from distributed.client import ClosedClientError
except ModuleNotFoundError:
    raise BackendUnavailableError(
        "running on a cluster needs Dask: pip install 'inference-hal[dask]'"
    ) from None

from hal.tools.folders import dask_worker
from hal.tools.folders.dask_worker import Chunk, Reply, run_chunk

CHUNKS_PER_WORKER = 3
MAX_CHUNK_FILES = 256
CHUNK_BYTES = 4 << 20
_CHUNK_SECONDS = 0.5
_MAX_RETRIES = 5
_POLL_SECONDS = 1.0


@contextlib.contextmanager
def cluster_executor(
    scheduler: str | distributed.Client,
    model: ModelSource,
    backend: str | None,
    context: Context,
    options: RunOptions | None,
    progress: Progress,
) -> Iterator[Executor]:
    upload = Upload(model, backend, context, options)
    with _connected(scheduler) as client:
        executor = ClusterExecutor(client, upload, progress)
        try:
            executor.load_everywhere()
            yield executor
        finally:
            executor.release()


def _connected(scheduler: Any) -> contextlib.AbstractContextManager[distributed.Client]:
    if isinstance(scheduler, distributed.Client):
        return contextlib.nullcontext(scheduler)
    # With no address Dask starts a cluster, and for inproc:// it aims a socket at a public host.
    if not isinstance(scheduler, str) or not scheduler.strip() or scheduler.startswith("inproc:"):
        raise ContextError(f"scheduler must be an address like tcp://HOST:8786, not {scheduler!r}")
    try:
        return distributed.Client(scheduler, set_as_default=False)  # type: ignore[no-untyped-call]
    except OSError as error:
        raise BackendUnavailableError(
            f"no Dask scheduler answers at {scheduler}: {error}"
        ) from None
    except (ValueError, TypeError, RuntimeError) as error:
        raise ContextError(f"can't use {scheduler!r} as a scheduler's address: {error}") from None


def _writing(content: bytes) -> Write:
    return lambda file: file.write(content)


@contextlib.contextmanager
def _scheduler_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, concurrent.futures.CancelledError, ClosedClientError, RuntimeError) as error:
        raise WorkerError(
            f"the Dask scheduler was lost ({error!r:.200}): run the job again to resume it"
        ) from None


async def _fetch(future: Any) -> Reply | None:
    # Off the job's thread, since it waits again if the worker dies with the result.
    try:
        await future.exception()  # Only a wait, but one that can be cancelled without a log line.
        reply: Reply = await future
        return reply
    except distributed.KilledWorker:
        return None
    except Exception as error:
        if future.status == "error":
            raise WorkerError(f"a task failed on the cluster: {error!r}") from error
        raise
    finally:
        future.release()


class PendingChunks:
    """The chunks that have been submitted, and not yet collected."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._chunks: dict[concurrent.futures.Future[Reply | None], Chunk] = {}

    def __len__(self) -> int:
        return len(self._chunks)

    def submit(self, chunk: Chunk) -> None:
        # The inputs are part of the task, not scattered, so that Dask can repeat it after a death.
        quiet = dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"})
        with quiet, _scheduler_errors():
            future = self._client.submit(
                run_chunk,
                chunk,
                key=f"hal-run-{uuid.uuid4().hex}",
                workers=chunk.worker and [chunk.worker],
                allow_other_workers=bool(chunk.worker),
            )
            loop = self._client.loop.asyncio_loop
            self._chunks[asyncio.run_coroutine_threadsafe(_fetch(future), loop)] = chunk

    def resubmit_orphans(self, workers: Collection[str]) -> None:
        """Once it has had no workers at all, Dask never moves a task that named a dead one."""
        for fetched, chunk in list(self._chunks.items()):
            if chunk.worker and chunk.worker not in workers and fetched.cancel():
                del self._chunks[fetched]
                chunk.worker = None
                self.submit(chunk)

    def next(self, seconds: float) -> tuple[Chunk, Reply | None] | None:
        """A finished chunk and its reply, which is None if too many workers died running it."""
        done, _ = concurrent.futures.wait(self._chunks, seconds, "FIRST_COMPLETED")
        for fetched in self._chunks:
            if fetched in done or fetched.cancelled():
                with _scheduler_errors():
                    return self._chunks.pop(fetched), fetched.result()
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for fetched in self._chunks:
            fetched.cancel()


class ClusterExecutor:
    def __init__(self, client: Any, upload: Upload, progress: Progress) -> None:
        self.job = f"hal-run-{uuid.uuid4().hex}"
        self._client, self._upload, self._progress = client, upload, progress
        self._setups: dict[str, Setup] = {}
        self._digests: set[str] = set()
        self._warned: set[str] = set()
        self._model_wanted = threading.Event()
        self._chunk_files = self._width = 1
        self._workers: tuple[float, list[str]] = (-_POLL_SECONDS, [])

    def digests(self) -> set[str]:
        return self._digests

    def setups(self) -> dict[str, Setup]:
        return dict(self._setups)

    def load_everywhere(self) -> None:
        """An empty chunk for each worker, to learn what it loads before any output is judged."""
        with _scheduler_errors():
            self._client.subscribe_topic(self.job, lambda _: self._model_wanted.set())
        self._send_model()
        with PendingChunks(self._client) as pending:
            for worker in self._addresses():
                pending.submit(Chunk(self.job, [], worker))
            if not pending:
                pending.submit(Chunk(self.job, []))
            while pending:
                self._collect(pending, lambda task, outcome: None)

    def release(self) -> None:
        with contextlib.suppress(WorkerError), _scheduler_errors():
            if self._client.status == "running":
                self._client.unsubscribe_topic(self.job)
                self._client.run(dask_worker.release, self.job, on_error="ignore")

    def run(self, tasks: Iterable[Task], deliver: Deliver) -> None:
        with PendingChunks(self._client) as pending:
            for chunk in self._chunks(tasks):
                pending.submit(chunk)
                while len(pending) >= CHUNKS_PER_WORKER * max(1, len(self._addresses())):
                    self._collect(pending, deliver)
            while pending:
                self._collect(pending, deliver)

    def _addresses(self) -> Sequence[str]:
        if time.monotonic() - self._workers[0] >= _POLL_SECONDS:
            with _scheduler_errors():
                self._workers = (time.monotonic(), list(self._client.nthreads()))
        return self._workers[1]

    def _chunks(self, tasks: Iterable[Task]) -> Iterator[Chunk]:
        """A Dask task costs milliseconds, so it takes many small files."""
        held: list[Task] = []
        size = 0
        for task in tasks:
            held.append(task)
            size += len(task.content)
            full = len(held) >= self._chunk_files or size >= CHUNK_BYTES
            if full and len(held) >= self._width:
                yield Chunk(self.job, held)
                held, size = [], 0
        if held:
            yield Chunk(self.job, held)

    def _collect(self, pending: PendingChunks, deliver: Deliver) -> None:
        """Deal with a chunk that has finished, if one does soon."""
        if self._model_wanted.is_set():
            self._send_model()
        if (finished := pending.next(_POLL_SECONDS)) is None:
            pending.resubmit_orphans(self._addresses())
            if not self._addresses():
                self._progress("Waiting for a worker")
            return
        chunk, reply = finished
        if reply is None:
            self._retry_singly(chunk, deliver)
        elif error := reply.load_error:
            raise type(error)(f"on the worker {reply.worker}: {error}")
        elif reply.setup is None:
            chunk.retries += 1
            if chunk.retries > _MAX_RETRIES:
                raise WorkerError(f"the model keeps failing to reach the worker {reply.worker}")
            self._send_model()
            pending.submit(chunk)
        else:
            self._record_reply(reply, reply.setup)
            for task, outcome in zip(chunk.tasks, reply.outcomes, strict=True):
                deliver(task, outcome if isinstance(outcome, Error) else _writing(outcome))

    def _retry_singly(self, chunk: Chunk, deliver: Deliver) -> None:
        """Dask has given up on a chunk. Its files are tried singly, so only the bad one fails."""
        what = "running it" if chunk.tasks else "loading the model"
        error = WorkerError(f"several Dask workers died while {what}: --isolate would spare them")
        if not chunk.tasks:
            raise error
        if len(chunk.tasks) == 1:
            deliver(chunk.tasks[0], error)
            return
        for task in chunk.tasks:
            self.run([task], deliver)

    def _record_reply(self, reply: Reply, setup: Setup) -> None:
        self._setups[reply.worker] = setup
        self._digests.add(reply.digest)
        self._width = reply.width
        if count := len(reply.outcomes):
            size = sum(len(outcome) for outcome in reply.outcomes if isinstance(outcome, bytes))
            growth = min(2, _CHUNK_SECONDS / (reply.seconds + 1e-9), CHUNK_BYTES / (size + 1))
            self._chunk_files = min(int(count * growth), MAX_CHUNK_FILES)
        for name, outcome in setup.report.items():
            ignored = outcome.status is Status.UNSUPPORTED and outcome.source != "default"
            backend, dotted, _ = name.removeprefix("run.").partition(".")
            if dotted and backend != setup.backend:
                continue  # One context may serve several backends.
            if ignored and (problem := f"{name} ({outcome.reason})") not in self._warned:
                self._warned.add(problem)
                message = f"unsupported on {setup.backend} at {reply.worker}: {problem}"
                warnings.warn(message, OptionWarning, stacklevel=1)

    def _send_model(self) -> None:
        """To each worker that lacks it, in pieces, so that nobody holds all of it in memory."""
        self._model_wanted.clear()
        workers = [w for w, lacks in self._ask(None, dask_worker.lacks_model).items() if lacks]
        for piece in self._upload.pieces() if workers else ():
            workers = list(self._ask(workers, dask_worker.receive, *piece))
        self._ask(workers, dask_worker.accept, self._upload.spec)

    def _ask(
        self, workers: list[str] | None, function: Callable[..., Any], *arguments: Any
    ) -> dict[str, Any]:
        """The answers of those that are still alive."""
        if workers == []:
            return {}
        with _scheduler_errors():
            answers = self._client.run(
                function, self.job, *arguments, workers=workers, on_error="return"
            )
        for worker, answer in answers.items():
            gone = isinstance(answer, ConnectionError) or getattr(answer, "errno", 0) is None
            if isinstance(answer, Exception) and not gone:
                hint = ": install the same hal there" if isinstance(answer, ImportError) else ""
                raise WorkerError(f"the worker {worker} can't take the model ({answer}){hint}")
        return {w: answer for w, answer in answers.items() if not isinstance(answer, Exception)}
