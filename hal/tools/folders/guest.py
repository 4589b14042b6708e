"""What a job does on a Dask worker: it takes in the model, loads it once and runs chunks."""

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
from hal.tools.folders.runner import SessionRunner, Setup, Task, Write
from hal.tools.folders.shipment import Order

IDLE_SECONDS = 600.0
"""A client that was killed can't say goodbye. One that was only slow sends the model again."""
_SECONDS_TO_WAIT_FOR_MODEL = 120.0

_guests: dict[str, "_Guest"] = {}
_lock = threading.Lock()


@dataclass
class Chunk:
    """A class, since Dask would search a list for futures and print it in its log."""

    job: str
    tasks: list[Task] = field(repr=False)
    worker: str | None = None
    """Where it should run, if that matters."""
    returned: int = 0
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


class _Guest:
    def __init__(self, job: str, parent: str) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="hal-", dir=parent))
        self.order: Order | None = None
        self.users, self.last_used = 0, time.monotonic()
        self.dismissed = False
        self._loading = threading.Lock()
        self._loaded: tuple[Session, SessionRunner] | None = None
        threading.Thread(target=self._leave, args=(job,), name="hal-guest", daemon=True).start()

    def loaded(self, order: Order) -> tuple[Session, SessionRunner]:
        with self._loading:
            if self._loaded is None:
                context = Context.from_json(order.context)
                if order.tuned_file:
                    context = context.replace(tuned_file=self.folder / order.tuned_file)
                options = RunOptions.from_json(order.options) if order.options else None
                session = load(self.folder / order.model, order.backend, context)
                self._loaded = session, SessionRunner(session, options)
            return self._loaded

    def _leave(self, job: str) -> None:
        while True:
            time.sleep(0.25)
            with _lock:
                idle = time.monotonic() - self.last_used > IDLE_SECONDS
                if not self.users and (idle or self.dismissed):
                    del _guests[job]
                    break
        if self._loaded:
            self._loaded[0].close()
        shutil.rmtree(self.folder, ignore_errors=True)


def lacks_model(job: str, dask_worker: distributed.Worker) -> bool:
    with _lock:
        if job not in _guests:
            _guests[job] = _Guest(job, dask_worker.local_directory)
        return _guests[job].order is None


def _present(job: str) -> _Guest:
    with _lock:
        if job not in _guests:
            raise ConnectionResetError("another worker has taken this one's address")
        _guests[job].last_used = time.monotonic()
        return _guests[job]


def receive(job: str, name: str, offset: int, piece: bytes) -> None:
    path = _present(job).folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(piece)


def accept(job: str, order: Order) -> None:
    _present(job).order = order


def dismiss(job: str, dask_worker: distributed.Worker) -> None:
    lacks_model(job, dask_worker)  # So that a task that waits for it finds the dismissal.
    _present(job).dismissed = True


def _encoded(outcome: Write | Error) -> bytes | Error:
    if isinstance(outcome, Error):
        return outcome
    try:
        outcome(file := io.BytesIO())
    except InputError as error:
        return error
    return file.getvalue()


def _equipped(job: str, worker: distributed.Worker) -> tuple[_Guest, Order] | None:
    """Asks the client for the model if need be. The caller becomes a user of the guest.

    It waits, as a chunk sent anew would lose Dask's count of the workers that it has killed.
    """
    deadline, asked = time.monotonic() + _SECONDS_TO_WAIT_FOR_MODEL, False
    while time.monotonic() < deadline:
        with _lock:
            guest = _guests.get(job)
            if guest and guest.order:
                guest.users += 1
                return guest, guest.order
            if guest and guest.dismissed:
                break
        if not asked:
            worker.log_event(job, "send the model")
            asked = True
        time.sleep(0.05)
    return None


def run_chunk(chunk: Chunk) -> Reply:
    worker = distributed.get_worker()
    reply = Reply(worker.address)
    if (equipped := _equipped(chunk.job, worker)) is None:
        return reply
    guest, order = equipped
    try:
        session, runner = guest.loaded(order)
        outcomes: dict[str, bytes | Error] = {}
        began = time.perf_counter()
        runner.run(chunk.tasks, lambda task, made: outcomes.update({task.name: _encoded(made)}))
        reply.seconds = time.perf_counter() - began
        reply.outcomes = [outcomes[task.name] for task in chunk.tasks]
        reply.setup, reply.digest = Setup.of(session), runner.digest()
        reply.width = session.context.streams * session.context.max_batch
    except Error as error:
        reply.load_error = error
    finally:
        with _lock:
            guest.users, guest.last_used = guest.users - 1, time.monotonic()
    return reply
