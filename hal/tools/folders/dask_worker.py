"""What a job does on a Dask worker: it takes in the model, loads it once and runs chunks."""

import contextlib
import io
import shutil
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import distributed

from hal.config.context import Context
from hal.config.run_options import RunOptions
from hal.errors import Error, InputError
from hal.loading import load
from hal.session.session import Session
from hal.tools.folders.executor import SessionExecutor, Setup, Task
from hal.tools.folders.outputs import Write
from hal.tools.folders.upload import LoadSpec

IDLE_SECONDS = 600.0
"""A client that was killed can't release its job. One that was only slow sends the model again."""
_SECONDS_TO_WAIT_FOR_MODEL = 120.0

_jobs: dict[str, "_JobState"] = {}
_lock = threading.Lock()


@dataclass
class Chunk:
    """A class, since Dask would search a list for futures and print it in its log."""

    job: str
    tasks: list[Task] = field(repr=False)
    worker: str | None = None
    """Where it should run, if that matters."""
    retries: int = 0
    """How often a worker has waited in vain for the model to run it."""


@dataclass
class Reply:
    worker: str
    setup: Setup | None = None
    """None if the worker lacks the model, or has a `load_error`."""
    load_error: Error | None = None
    digest: str = ""
    outcomes: list[bytes | Error] = field(default_factory=list)
    seconds: float = 0
    width: int = 1
    """How many requests the session takes at once."""


class _JobState:
    def __init__(self, job: str, parent: str) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="hal-", dir=parent))
        self.spec: LoadSpec | None = None
        self.users, self.last_used = 0, time.monotonic()
        self.released = False
        self._loading = threading.Lock()
        self._loaded: tuple[Session, SessionExecutor] | None = None
        threading.Thread(
            target=self._close_when_idle, args=(job,), name="hal-folder-job", daemon=True
        ).start()

    def loaded(self, spec: LoadSpec) -> tuple[Session, SessionExecutor]:
        with self._loading:
            if self._loaded is None:
                context = Context.from_json(spec.context)
                if spec.tuned_file:
                    context = context.replace(tuned_file=self.folder / spec.tuned_file)
                options = RunOptions.from_json(spec.options) if spec.options else None
                with contextlib.ExitStack() as stack:
                    model = self.folder / spec.model
                    session = stack.enter_context(load(model, spec.backend, context))
                    self._loaded = session, SessionExecutor(session, options)
                    stack.pop_all()
            return self._loaded

    def _close_when_idle(self, job: str) -> None:
        while True:
            time.sleep(0.25)
            with _lock:
                idle = time.monotonic() - self.last_used > IDLE_SECONDS
                if not self.users and (idle or self.released):
                    del _jobs[job]
                    break
        if self._loaded:
            self._loaded[0].close()
        shutil.rmtree(self.folder, ignore_errors=True)


def lacks_model(job: str, dask_worker: distributed.Worker) -> bool:
    with _lock:
        if job not in _jobs:
            _jobs[job] = _JobState(job, dask_worker.local_directory)
        return _jobs[job].spec is None


def _state_of(job: str) -> _JobState:
    with _lock:
        if job not in _jobs:
            raise ConnectionResetError("another worker has taken this one's address")
        _jobs[job].last_used = time.monotonic()
        return _jobs[job]


def receive(job: str, name: str, offset: int, piece: bytes) -> None:
    path = _state_of(job).folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(piece)


def accept(job: str, spec: LoadSpec) -> None:
    _state_of(job).spec = spec


def release(job: str, dask_worker: distributed.Worker) -> None:
    lacks_model(job, dask_worker)  # So that a task that waits for it finds it released.
    _state_of(job).released = True


def _encoded(outcome: Write | Error) -> bytes | Error:
    if isinstance(outcome, Error):
        return outcome
    try:
        outcome(file := io.BytesIO())
    except InputError as error:
        return error
    return file.getvalue()


def _wait_for_model(job: str, worker: distributed.Worker) -> tuple[_JobState, LoadSpec] | None:
    """Asks the client for the model if need be. The caller becomes a user of the job's state.

    It waits, as a chunk sent anew would lose Dask's count of the workers that it has killed.
    """
    deadline, asked = time.monotonic() + _SECONDS_TO_WAIT_FOR_MODEL, False
    while time.monotonic() < deadline:
        with _lock:
            state = _jobs.get(job)
            if state and state.spec:
                state.users += 1
                return state, state.spec
            if state and state.released:
                break
        if not asked:
            worker.log_event(job, "send the model")
            asked = True
        time.sleep(0.05)
    return None


def run_chunk(chunk: Chunk) -> Reply:
    worker = distributed.get_worker()
    reply = Reply(worker.address)
    if (ready := _wait_for_model(chunk.job, worker)) is None:
        return reply
    state, spec = ready
    try:
        session, executor = state.loaded(spec)
        outcomes: dict[str, bytes | Error] = {}
        began = time.perf_counter()
        executor.run(chunk.tasks, lambda task, made: outcomes.update({task.name: _encoded(made)}))
        reply.seconds = time.perf_counter() - began
        reply.outcomes = [outcomes[task.name] for task in chunk.tasks]
        reply.setup, reply.digest = Setup.of(session), executor.digest()
        reply.width = session.context.streams * session.context.max_batch
    except Error as error:
        reply.load_error = error
    finally:
        with _lock:
            state.users, state.last_used = state.users - 1, time.monotonic()
    return reply
