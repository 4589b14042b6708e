"""`Session`: a loaded model."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from hal.config.context import Context
from hal.config.report import Placement, Report
from hal.errors import ContextError, InputError, RunError, suggest
from hal.model import Description
from hal.plugin.request import Request
from hal.runtime.base import Call, Compute, closed_error
from hal.session.calls import Calls
from hal.session.dumps import Dumper
from hal.session.engine import Engine
from hal.session.inputs import InputChecker
from hal.session.plan import Plan
from hal.session.scheduling.batching import Batcher, Outputs
from hal.session.verification import Verifier
from hal.system import forking
from hal.tensors import Feeds, TensorSpec

if TYPE_CHECKING:
    from concurrent.futures import Future

    from hal.config.run_options import RunOptions
    from hal.session.profiler import Recorder
    from hal.session.profiling import Profile
    from hal.session.scheduling.scheduler import Scheduler


@dataclass(frozen=True)
class Parts:
    """What loading hands to a session."""

    plan: Plan
    request: Request
    description: Description
    engine: Engine
    compute: Compute
    calls: Calls
    verifier: Verifier | None
    batcher: Batcher
    dumper: Dumper | None
    recorder: Recorder | None
    streams: Sequence[Plan]
    """One for each stream's network. With none, the session's own is the one stream."""
    isolated: Plan | None
    """For a copy in a worker, if a run with a timeout needs one."""
    open: Callable[[Plan], Parts]
    close: Callable[[], None]


def closed(feeds: Feeds, call: Call | None = None) -> Sequence[Any]:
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
            self._compute: Compute = parts.compute
            self._plain = parts.dumper is None and parts.calls.default is None
            self._isolated: Session | None = None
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
        return tuple(self._parts.engine.placement())

    def run(
        self,
        inputs: Any,
        *,
        outputs: Iterable[str] | None = None,
        options: RunOptions | None = None,
    ) -> Outputs:
        """Run the model on a mapping of inputs, or on one array if it has one input.

        The result has every output in the model's order, or those named by `outputs`. Its arrays
        belong to the caller.
        """
        if outputs is None and options is None and self._plain:
            return self._answer(self._check(inputs), None)
        select, call = self._selector(outputs), self._parts.calls.of(options)
        feeds = self._check(inputs)
        if (dumper := self._parts.dumper) is None or self._compute is closed:
            return select(self._serve(feeds, call))
        prefix = dumper.save_inputs(feeds, call)
        results = self._serve(feeds, call)
        dumper.save_outputs(prefix, results)
        return select(results)

    def _serve(self, feeds: Feeds, call: Call | None) -> Outputs:
        if not (call and call.timeout and self._parts.isolated):
            return self._answer(feeds, call)
        with self._lock:
            if self._isolated is None:
                self._isolated = self._copy(self._parts.isolated)
            isolated = self._isolated
        return isolated._answer(feeds, call)

    def _answer(self, feeds: Feeds, call: Call | None) -> Outputs:
        verifier = self._verifier  # First, so that it is never newer than the network.
        results = self._compute(feeds, call)
        names = self._output_names
        if len(results) != len(names):
            raise RunError(f"{self.backend} gave {len(results)} outputs, not {len(names)}")
        if verifier is None or verifier.passes(feeds, results):
            return dict(zip(names, results))  # noqa: B905 - a keyword makes zip take twice as long
        with self._lock:  # The optimiser is at fault, so the session goes on without it.
            self._require_open()
            if self._verifier is verifier and verifier.cure:
                self._adopt(self._parts.open(self._parts.plan.cured(verifier.cure)))
        return self._answer(feeds, call)

    def submit(
        self,
        inputs: Any,
        *,
        outputs: Iterable[str] | None = None,
        options: RunOptions | None = None,
    ) -> Future[Outputs]:
        """Like `run`, in the background. The inputs are copied. It waits if the queue is full."""
        call = self._parts.calls.of(options)
        return self._started_scheduler().submit(inputs, self._selector(outputs), call)

    def map(
        self,
        requests: Iterable[Any],
        *,
        outputs: Iterable[str] | None = None,
        options: RunOptions | None = None,
    ) -> Iterator[Outputs]:
        """The result of each request, in order. It reads only a few batches ahead.

        A bad request raises when its turn comes, and the iterator can go on after it.
        """
        call = self._parts.calls.of(options)
        return self._started_scheduler().map(requests, self._selector(outputs), call)

    def profile(self) -> Profile:
        """The times of the latest runs. It needs `Context(profiling=True)`."""
        if self._parts.recorder is None:
            raise ContextError("this session collects no times: load it with profiling=True")
        return self._parts.recorder.profile()

    def get_tuning_results(self) -> list[dict[str, Any]]:
        """What the runtime's own tuner has found so far, in the runtime's format."""
        return self._parts.engine.ask("tuning_results")

    def set_tuning_results(self, results: Iterable[Mapping[str, Any]]) -> None:
        """Reopen the network with these. The report says if any were skipped, and why."""
        listed = list(results) if isinstance(results, Iterable) else [results]
        if not all(isinstance(item, Mapping) for item in listed):
            raise ContextError("tuning results are a list of mappings, as get_tuning_results gives")
        with self._lock:
            self._require_open()
            plan = self._parts.plan
            sources = {**plan.sources, f"{plan.backend}.tuning_results": "caller"}
            plan = dataclasses.replace(plan, tuning_results=listed, sources=sources)
            self._adopt(self._parts.open(plan))

    def _selector(self, outputs: Iterable[str] | None) -> Callable[[Outputs], Outputs]:
        if outputs is None:
            return lambda everything: everything
        names = [outputs] if isinstance(outputs, str) else list(outputs)
        for name in names:
            if name not in self._output_names:
                hint = suggest(str(name), self._output_names)
                raise InputError(f"unknown output {name!r}: {hint}")
        return lambda everything: {name: everything[name] for name in names}

    def _wait_for_checks(self) -> None:
        """They would disturb a timing."""
        if self._verifier:
            self._verifier.wait()

    def _require_open(self) -> None:
        if self._compute is closed:
            raise closed_error()

    def _copy(self, plan: Plan) -> Session:
        """A further network for this session, which is closed with it."""
        self._require_open()
        copy = self._resources.enter_context(Session(self._parts.open(plan), self._recipe))
        copy._verifier = self._verifier
        return copy

    def _started_scheduler(self) -> Scheduler:
        with self._lock:
            self._require_open()
            if self._scheduler is None:
                from hal.runtime.exiting import close_if_ctrl_c_ends_python
                from hal.session.scheduling.scheduler import Scheduler

                close_if_ctrl_c_ends_python(self)
                parts = self._parts
                lanes = [self._copy(plan)._serve for plan in parts.streams] or [self._serve]
                self._scheduler = Scheduler(self._check, lanes, parts.batcher, parts.dumper)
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
