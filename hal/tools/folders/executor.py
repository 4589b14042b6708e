"""From the bytes of an input file to its output. A cluster's workers run this too."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from hal.config.report import Outcome, Placement
from hal.config.run_options import RunOptions
from hal.errors import Error, InputError, UnsupportedError
from hal.session.inputs import select_inputs
from hal.session.session import Session, runner_of
from hal.storage import files, npz
from hal.tensors import Feeds
from hal.tools.folders.outputs import Provenance, Write

# A job may be resumed with these changed. Any other field, a future one too, makes it start again.
_SAME_RESULTS = {
    *("threads", "bind_mode", "cores", "streams", "max_batch", "npu_frequency", "allocator"),
    *("cache", "cache_dir", "isolate", "timeout", "load_timeout", "strict", "parallel_groups"),
    *("dump_dir", "record_dir", "profiling", "verbose", "name"),
    # What these chose is counted instead.
    *("devices", "tuned_file", "tuning_mode", "tuning_level", "tuning_goal", "embedded_tuning"),
}


class Task(NamedTuple):
    name: str
    output: str
    content: bytes
    input_digest: str
    name_digest: str


Deliver = Callable[[Task, Write | Error], None]


@dataclass(frozen=True)
class Setup:
    """How a model was loaded in one place."""

    backend: str
    report: Mapping[str, Outcome]
    placement: Sequence[Placement]
    """Empty when all the nodes are on one backend and device."""

    @classmethod
    def of(cls, session: Session) -> "Setup":
        placement = session.placement
        split = len({(node.backend, node.device) for node in placement}) > 1
        return cls(session.backend, dict(session.report), placement if split else ())


class Executor(Protocol):
    def digests(self) -> set[str]:
        """The `Provenance.setup` of each output that this might make."""

    def setups(self) -> dict[str, Setup]:
        """By the worker's address."""

    def run(self, tasks: Iterable[Task], deliver: Deliver) -> None:
        """Deliver each task's output or error, in any order. `deliver` may call this again."""


class SessionExecutor:
    def __init__(self, session: Session, options: RunOptions | None) -> None:
        if session.description.stateful:
            raise UnsupportedError(
                "the model keeps a state from one run to the next, and a folder's files run in no "
                "set order: give a session the sequence yourself"
            )
        self._session, self._options = session, options
        self._told_of_extras = False
        self._known: tuple[object, str] = (None, "")

    def digest(self) -> str:
        request = runner_of(self._session).request
        if self._known[0] is not request:  # A session that tunes itself changes how it runs.
            fields = dict(request.context)
            if not fields["trim_padding"]:
                del fields["trim_padding"]  # As in the stamps of 0.1.0.
            facts = [
                request.model.digest,
                request.backend,
                request.runtime["version"],
                request.device,
                sorted({(node.backend, node.device) for node in self._session.placement}),
                {name: value for name, value in fields.items() if name not in _SAME_RESULTS},
                self._options.options if self._options else {},
            ]
            self._known = (request, files.digest_json(facts))
        return self._known[1]

    def digests(self) -> set[str]:
        return {self.digest()}

    def setups(self) -> dict[str, Setup]:
        return {"here": Setup.of(self._session)}

    def run(self, tasks: Iterable[Task], deliver: Deliver) -> None:
        session = self._session
        started: collections.deque[Task] = collections.deque()

        def requests() -> Iterator[Feeds]:
            for task in tasks:
                try:
                    arrays = npz.read_inputs(task.content, session.inputs)
                except InputError as error:
                    deliver(task, error)
                    continue
                inputs, note = select_inputs(arrays, session.inputs, session.overridable_inputs)
                if note and not self._told_of_extras:
                    self._told_of_extras = True
                    runner_of(session).request.warn(note)
                started.append(task)
                yield inputs

        results = self._results(requests())
        while True:
            try:
                outcome: Write | Error = self._writing(next(results), started[0])
            except StopIteration:
                return
            except Error as error:
                if not started:
                    raise  # It came from `tasks` or `deliver`, and is no request's own.
                outcome = error
            deliver(started.popleft(), outcome)

    def _results(self, requests: Iterator[Feeds]) -> Iterator[Feeds]:
        session, options = self._session, self._options
        if session.context.streams == session.context.max_batch == 1:
            # Session.map would copy each input.
            return map(functools.partial(session.run, options=options), requests)
        return session.map(requests, options=options)

    def _writing(self, outputs: Feeds, task: Task) -> Write:
        provenance = Provenance(self.digest(), task.input_digest, task.name_digest)
        return lambda file: npz.write_to(file, outputs, provenance.label())
