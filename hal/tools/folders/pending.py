"""The chunks that have been submitted to a Dask cluster, and not yet collected."""

import asyncio
import concurrent.futures
import contextlib
import uuid
from collections.abc import Collection, Iterator
from typing import Any, Self

import dask.config
import distributed
from distributed.client import ClosedClientError

from hal.errors import WorkerError
from hal.tools.folders.dask_worker import Chunk, Reply, run_chunk


@contextlib.contextmanager
def scheduler_errors() -> Iterator[None]:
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
    def __init__(self, client: Any) -> None:
        self._client = client
        self._chunks: dict[concurrent.futures.Future[Reply | None], Chunk] = {}

    def __len__(self) -> int:
        return len(self._chunks)

    def submit(self, chunk: Chunk) -> None:
        # The inputs are part of the task, not scattered, so that Dask can repeat it after a death.
        quiet = dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"})
        with quiet, scheduler_errors():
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
                with scheduler_errors():
                    return self._chunks.pop(fetched), fetched.result()
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for fetched in self._chunks:
            fetched.cancel()
