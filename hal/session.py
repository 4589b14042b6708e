"""`Session`: a loaded model."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from hal import forking
from hal.context import Context
from hal.errors import InputError, RunError, suggest
from hal.inputs import InputChecker
from hal.model import Description
from hal.report import Placement, Report
from hal.request import Request
from hal.runtime.base import closed_error
from hal.scheduling.batching import Batcher, Outputs
from hal.tensors import Feeds, TensorSpec
from hal.verification import Verifier

if TYPE_CHECKING:
    from concurrent.futures import Future

    from hal.scheduling.scheduler import Scheduler


@dataclass(frozen=True)
class Parts:
    """What loading hands to a session."""

    request: Request
    description: Description
    compute: Callable[[Feeds], Sequence[Any]]
    verifier: Verifier | None
    batcher: Batcher
    streams: Sequence[Callable[[], Parts]]
    """Each opens one stream's network. With none, the session's own is the one stream."""
    close: Callable[[], None]


def closed(feeds: Feeds) -> Sequence[Any]:
    raise closed_error()


class Session:
    """Made by `hal.load`. Thread-safe. It pickles as a recipe, which loads the model again."""

    def __init__(self, parts: Parts, recipe: Callable[[], Session]) -> None:
        self.inputs: tuple[TensorSpec, ...] = parts.description.inputs
        self.outputs: tuple[TensorSpec, ...] = parts.description.outputs
        self._recipe = recipe
        self._check = InputChecker(self.inputs).check
        self._output_names = [spec.name for spec in self.outputs]
        self._lock = forking.Lock()
        self._resources = contextlib.ExitStack()
        self._adopt(parts)

    def _adopt(self, parts: Parts) -> None:
        """Run on these parts from now on. Any earlier ones stay open for the calls under way."""
        with self._lock:
            self._resources.callback(parts.close)
            self._parts = parts
            self._compute = parts.compute
            self._verifier = parts.verifier
            self._scheduler: Scheduler | None = None

    @property
    def backend(self) -> str:
        return self._parts.request.backend

    @property
    def context(self) -> Context:
        """The caller's, with whatever tuning added."""
        return self._parts.request.context

    @property
    def report(self) -> Report:
        """What became of each option."""
        return Report(self._parts.request.outcomes)

    @property
    def placement(self) -> tuple[Placement, ...]:
        """Where each node of the model runs."""
        where = (self.backend, self._parts.request.device)
        return tuple(Placement(*node, *where) for node in self._parts.description.nodes)

    def run(self, inputs: Any, *, outputs: Iterable[str] | None = None) -> Outputs:
        """Run the model on a mapping of inputs, or on one array if it has one input.

        The result has every output in the model's order, or those named by `outputs`. Its arrays
        belong to the caller.
        """
        if outputs is not None:
            return self._selector(outputs)(self.run(inputs))
        feeds = self._check(inputs)
        results = self._compute(feeds)
        names = self._output_names
        if len(results) != len(names):
            raise RunError(f"{self.backend} gave {len(results)} outputs, not {len(names)}")
        if self._verifier is not None:
            self._verifier.check(feeds, results)
        return dict(zip(names, results))  # noqa: B905 - a keyword makes zip take twice as long

    def submit(self, inputs: Any, *, outputs: Iterable[str] | None = None) -> Future[Outputs]:
        """Like `run`, in the background. The inputs are copied. It waits if the queue is full."""
        return self._started_scheduler().submit(inputs, self._selector(outputs))

    def map(
        self, requests: Iterable[Any], *, outputs: Iterable[str] | None = None
    ) -> Iterator[Outputs]:
        """The result of each request, in order. It reads only a few batches ahead.

        A bad request raises when its turn comes, and the iterator can go on after it.
        """
        return self._started_scheduler().map(requests, self._selector(outputs))

    def _selector(self, outputs: Iterable[str] | None) -> Callable[[Outputs], Outputs]:
        if outputs is None:
            return lambda everything: everything
        names = [outputs] if isinstance(outputs, str) else list(outputs)
        for name in names:
            if name not in self._output_names:
                hint = suggest(str(name), self._output_names)
                raise InputError(f"unknown output {name!r}: {hint}")
        return lambda everything: {name: everything[name] for name in names}

    def _started_scheduler(self) -> Scheduler:
        with self._lock:
            if self._compute is closed:
                raise closed_error()
            if self._scheduler is None:
                from hal.scheduling.scheduler import Scheduler

                lanes = []
                for open_stream in self._parts.streams:
                    stream = self._resources.enter_context(Session(open_stream(), self._recipe))
                    stream._verifier = self._verifier
                    lanes.append(stream.run)
                self._scheduler = Scheduler(self._check, lanes or [self.run], self._parts.batcher)
                self._resources.callback(self._scheduler.close)
            return self._scheduler

    def close(self) -> None:
        """Free the networks, their workers and their hold on the cache. Safe to repeat."""
        with self._lock:
            self._compute = closed
            self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[[], Session], tuple[()]]:
        return self._recipe, ()

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{spec.name!r}: {spec}" for spec in specs)
            for specs in (self.inputs, self.outputs)
        )
        return f"<hal.Session on {self.backend}: {inputs} -> {outputs}>"
