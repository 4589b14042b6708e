"""`Session`: a loaded model. Its public interface comes first."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import pickle
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

from hal.config.context import Context
from hal.config.report import Placement, Report
from hal.errors import ContextError, Error, InputError, RunError, suggest
from hal.model import Description
from hal.runtime.base import Call, Compute, closed_error
from hal.session import reporting
from hal.session.dumps import Dumper
from hal.session.inputs import InputChecker, RelaxedFeeds
from hal.session.plan import Plan
from hal.session.pruning import PrunedCopies
from hal.session.range_guard import RangeGuard
from hal.session.relaxing import Answer, RelaxedCopies
from hal.session.run_options import RunOptionsTranslator
from hal.session.runner import Runner, open_runner
from hal.session.scheduling.batching import Batcher, Outputs
from hal.session.scheduling.scheduler import Scheduler, Select, Stream, stream_plans
from hal.system import forking
from hal.tensors import Feeds, TensorSpec

if TYPE_CHECKING:
    from concurrent.futures import Future

    from hal.config.run_options import RunOptions
    from hal.session.profile import Profile
    from hal.session.profiler import Profiler


def closed(feeds: Feeds, call: Call | None = None) -> Sequence[Any]:
    raise closed_error()


@functools.lru_cache(maxsize=256)
def _only(outputs: frozenset[str]) -> Call:
    return Call(outputs=outputs)


class Session:
    """Made by `hal.load`. Thread-safe. Unpickling it loads the model again."""

    _compute: Compute

    def __init__(
        self,
        plan: Plan,
        reload: Callable[[], Session] | None = None,
        profiler: Profiler | None = None,
    ) -> None:
        """`profiler` is that of the session which this is a further network for."""
        context = plan.context
        self._reload, self._id = reload, os.urandom(16)
        self._lock = forking.Lock()  # Held for whole loads, which would stall an event loop.
        self._scheduler_lock = forking.Lock()
        self._resources = contextlib.ExitStack()
        self._dumper = Dumper(plan) if context.dump_dir or context.record_dir else None
        if context.profiling and not profiler:
            from hal.session.profiler import Profiler

            profiler = Profiler(context.name or "hal")
        self._profiler = profiler
        self._open(plan)

    @property
    def backend(self) -> str:
        return self._runner.request.backend

    @property
    def context(self) -> Context:
        """The caller's, with whatever tuning added."""
        return self._runner.request.context

    @property
    def report(self) -> Report:
        """What became of each option."""
        return Report(self._runner.request.outcomes)

    @functools.cached_property
    def metadata(self) -> Mapping[str, str]:
        """The model's own keys and values."""
        return types.MappingProxyType(self._runner.plan.model.metadata(self.description))

    @property
    def placement(self) -> tuple[Placement, ...]:
        """Where each node of the model runs."""
        return tuple(self._runner.engine.placement())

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
        select, call = self._select(outputs, options)
        feeds = self._check(inputs)
        if options is None and self._plain:
            return select(self._answer(feeds, call))
        if (dumper := self._dumper) is None or self._compute is closed:
            return select(self._trimmed(self._serve, feeds, call))
        prefix = dumper.save_inputs(feeds, call)
        results = self._trimmed(self._serve, feeds, call)
        dumper.save_outputs(prefix, results)
        return select(results)

    def submit(
        self,
        inputs: Any,
        *,
        outputs: Iterable[str] | None = None,
        options: RunOptions | None = None,
    ) -> Future[Outputs]:
        """Like `run`, in the background. The inputs are copied. It waits if the queue is full."""
        select, call = self._select(outputs, options)
        return self._started_scheduler().submit(inputs, select, call)

    async def run_async(
        self,
        inputs: Any,
        *,
        outputs: Iterable[str] | None = None,
        options: RunOptions | None = None,
    ) -> Outputs:
        """Like `run`, for asyncio. Cancelling it withdraws a request that hasn't started."""
        select, call = self._select(outputs, options)
        return await self._started_scheduler().run_async(inputs, select, call)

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
        select, call = self._select(outputs, options)
        return self._started_scheduler().map(requests, select, call)

    def profile(self) -> Profile:
        """The times of the latest runs. It needs `Context(profiling=True)`."""
        if self._profiler is None:
            raise ContextError("this session collects no times: load it with profiling=True")
        return self._profiler.profile()

    def get_tuning_results(self) -> list[dict[str, Any]]:
        """What the runtime's own tuner has found so far, in the runtime's format."""
        return self._runner.engine.ask("tuning_results")

    def set_tuning_results(self, results: Iterable[Mapping[str, Any]]) -> None:
        """Reopen the network with these. The report says if any were skipped, and why."""
        listed = list(results) if isinstance(results, Iterable) else [results]
        if not all(isinstance(item, Mapping) for item in listed):
            raise ContextError("tuning results are a list of mappings, as get_tuning_results gives")
        with self._lock:
            self._require_open()
            plan = self._runner.plan
            sources = {**plan.sources, f"{plan.backend}.tuning_results": "caller"}
            self._open(plan.replace(tuning_results=listed, sources=sources))

    def close(self) -> None:
        """Free the networks, their workers and their hold on the cache. Safe to repeat."""
        with self._lock:
            self._compute = closed
            self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., Session], tuple[int, bytes, bytes]]:
        assert self._reload, "only hal.load makes sessions for callers"
        return _unpickle, (os.getpid(), self._id, pickle.dumps(self._reload))

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{spec.name!r}: {spec}" for spec in specs)
            for specs in (self.inputs, self.outputs)
        )
        return f"<hal.Session on {self.backend}: {inputs} -> {outputs}>"

    # Opening

    @forking.postponed()
    def _open(self, plan: Plan) -> None:
        """Run on this plan from now on. Any earlier runner stays open for the calls under way."""
        with self._lock, contextlib.ExitStack() as opened:
            runner = open_runner(plan, self._profiler)
            opened.callback(runner.close)
            plan, request = runner.plan, runner.request
            trimmer = None
            if plan.context.trim_padding:
                from hal.session.padding.trimmer import start_trimming

                trimmer = start_trimming(runner, opened)
            batcher = Batcher(runner, trimmer)
            streams = stream_plans(plan, request)
            reporting.report_unmentioned(request)
            run_options = RunOptionsTranslator(runner.factories)
            relaxed = RelaxedCopies(plan, request.warn)
            opened.callback(relaxed.close)
            pruned = PrunedCopies(plan, runner.engine.entry)
            opened.callback(pruned.close)
            for model in (plan.model, plan.runs) if self._reload else ():
                self._resources.callback(model.snapshot.keep(runner.factories[0].cache))
            self._resources.push(opened.pop_all())

            # The session changes only now, so that a failure above leaves it as it was.
            description = runner.description
            self.description: Description = description
            self.inputs: tuple[TensorSpec, ...] = description.inputs
            self.outputs: tuple[TensorSpec, ...] = description.outputs
            self.overridable_inputs: tuple[TensorSpec, ...] = description.overridable
            self._output_names = [spec.name for spec in self.outputs]
            self._check = InputChecker.for_model(description).check
            self._runner, self._batcher, self._streams = runner, batcher, streams
            self._run_options, self._trimmer = run_options, trimmer
            self._relaxed, self._pruned = relaxed, pruned
            self._plain = not (self._dumper or run_options.default or trimmer)
            self._isolated: Session | None = None
            self._scheduler: Scheduler | None = None
            self._compute = runner.compute
            self._verifier = runner.verifier
            self._range_guard = RangeGuard(plan, request, self._copy) if plan.input_ranges else None
            if self._dumper:
                self._dumper.request = request

    def _require_open(self) -> None:
        if self._compute is closed:
            raise closed_error()

    # A request's path, in order

    def _select(
        self, outputs: Iterable[str] | None, options: RunOptions | None
    ) -> tuple[Select, Call | None]:
        """A function that picks the outputs from a result, and the settings for the run."""
        call = self._run_options.of(options)
        if outputs is None:
            return lambda everything: everything, call
        names = [outputs] if isinstance(outputs, str) else list(outputs)
        for name in names:
            if name not in self._output_names:
                hint = suggest(str(name), self._output_names)
                raise InputError(f"unknown output {name!r}: {hint}")
        if self._pruned.may_pay(wanted := frozenset(names)):
            call = dataclasses.replace(call, outputs=wanted) if call else _only(wanted)
        return lambda everything: {name: everything[name] for name in names}, call

    def _trimmed(self, serve: Stream, feeds: Feeds, call: Call | None) -> Outputs:
        """Above verification, which so checks each run on the inputs that it really had."""
        if self._trimmer is None or self._compute is closed:
            return serve(feeds, call)
        return self._trimmer.run(lambda part: serve(part, call), feeds)

    def _serve(self, feeds: Feeds, call: Call | None) -> Outputs:
        """Only a worker can be stopped, so a run with a timeout goes to a copy in one."""
        if not (call and call.timeout and self._run_options.can_isolate):
            return self._answer(feeds, call)
        with self._lock:
            if self._isolated is None:
                self._isolated = self._copy(self._runner.plan.for_copy(isolate=True))
            isolated = self._isolated
        return isolated._answer(feeds, call)

    def _answer(self, feeds: Feeds, call: Call | None) -> Outputs:
        """Run on the network that suits the request, and verify the result."""
        if type(feeds) is RelaxedFeeds:
            return self._relaxed.answer(feeds, call, self._answer, self._open_edited)
        if self._range_guard and (original := self._range_guard.diverts(feeds)):
            self._require_open()
            return original._serve(feeds, call)
        if call and (wanted := call.outputs):
            call = None if call is _only(wanted) else call  # Any other call takes a slower path.
            if pruned := self._pruned.get(wanted, self._open_edited):
                return pruned(feeds, call)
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
                self._open(self._runner.plan.cured(verifier.cure))
        return self._answer(feeds, call)

    def _wait_for_checks(self) -> None:
        """They would disturb a timing."""
        if self._verifier:
            self._verifier.wait()

    # Further networks

    def _copy(self, plan: Plan) -> Session:
        """A further network for this session, which is closed with it."""
        self._require_open()
        copy = self._resources.enter_context(Session(plan, profiler=self._profiler))
        if plan.runs is self._runner.plan.runs:
            copy._verifier, copy._range_guard = self._verifier, self._range_guard
        return copy

    def _stream(self, plan: Plan) -> Stream:
        """It is opened by its first request, and so on its own thread."""
        opened: list[Session] = []

        def serve(feeds: Feeds, call: Call | None) -> Outputs:
            if not opened:
                with self._lock:
                    opened.append(self._copy(plan))
            return opened[0]._serve(feeds, call)

        return serve

    def _open_edited(self, plan: Plan, resources: contextlib.ExitStack) -> Answer:
        return resources.enter_context(Session(plan, profiler=self._profiler))._answer

    def _started_scheduler(self) -> Scheduler:
        with self._scheduler_lock:
            self._require_open()
            if (scheduler := self._scheduler) is None:
                streams = [self._stream(plan) for plan in self._streams] or [self._serve]
                if self._trimmer:
                    streams = [functools.partial(self._trimmed, stream) for stream in streams]
                scheduler = Scheduler(self._check, streams, self._batcher, self._dumper, self.close)
                self._resources.callback(scheduler.close)
                self._scheduler = scheduler
            return scheduler


def runner_of(session: Session) -> Runner:
    """For hal's own upper layers. It changes when the session is reopened."""
    return session._runner


def call_for(session: Session, options: RunOptions | None) -> Call | None:
    """For hal's own upper layers, which may amend it and give it to `run` as `options`."""
    return session._run_options.of(options)


@functools.lru_cache(maxsize=8)
def _unpickled(session_id: bytes) -> list[Session]:
    return []


def _unpickle(sender: int, session_id: bytes, reload: bytes) -> Session:
    """A pool sends the session with every task, so its processes keep the one that they loaded."""
    import multiprocessing

    shared = multiprocessing.parent_process() and sender != os.getpid()
    kept = _unpickled(session_id) if shared else []
    if not kept or kept[0]._compute is closed:
        try:
            kept[:] = [pickle.loads(reload)()]
        except Error as error:
            if not shared:
                raise
            return cast(Session, _FailedSession(error))
    return kept[0]


class _FailedSession:
    """Raises when it is used: a pool waits forever for a task that couldn't be unpickled."""

    def __init__(self, error: Error) -> None:
        self._error = error

    def _fail(self, *arguments: object, **named: object) -> NoReturn:
        raise self._error

    __enter__ = __exit__ = __reduce__ = _fail

    def __getattr__(self, name: str) -> object:
        return self._fail if callable(getattr(Session, name, None)) else self._fail()
