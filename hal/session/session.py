"""`Session`: a loaded model. Its public interface comes first."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import pickle
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

from hal.config.context import Context
from hal.config.report import Placement, Report
from hal.errors import (
    ContextError,
    Error,
    InputError,
    ModelError,
    RunError,
    UnsupportedError,
    suggest,
)
from hal.model import Description
from hal.runtime.base import Call, Compute, closed_error
from hal.session import reporting
from hal.session.copies import Copies
from hal.session.inputs import InputChecker, RelaxedFeeds
from hal.session.plan import Plan
from hal.session.pruning import Pruner
from hal.session.range_guard import RangeGuard
from hal.session.relaxing import relaxed_copy
from hal.session.run_options import RunOptionsTranslator
from hal.session.runner import Runner, open_runner
from hal.session.scheduling.batching import Batcher, Outputs, Results
from hal.session.shares import group_plans, stream_plans
from hal.system import forking
from hal.tensors import Feeds, TensorSpec

if TYPE_CHECKING:
    from concurrent.futures import Future

    from hal.config.run_options import RunOptions
    from hal.session.profile import Profile
    from hal.session.profiler import Profiler
    from hal.session.scheduling.scheduler import Scheduler, Select


def closed(feeds: Feeds, call: Call | None = None) -> Sequence[Any]:
    raise closed_error()


def _everything(outputs: Outputs) -> Outputs:
    return outputs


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
        resources: contextlib.ExitStack | None = None,
    ) -> None:
        """`profiler` and `resources` are for a copy, which is a further network of a session."""
        context = plan.context
        self._reload, self._id = reload, os.urandom(16)
        self._lock = forking.Lock()  # Held for whole loads, which would stall an event loop.
        self._scheduler_lock = forking.Lock()
        self._resources = resources or contextlib.ExitStack()
        self._dumper = None
        if context.dump_dir or context.record_dir:
            from hal.session.dumps import Dumper

            self._dumper = Dumper(plan)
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
        if self._plain and not (call and call.timeout):
            return select(self._answer(feeds, call))
        if self._dumper is None or self._compute is closed:
            return select(self._trimmed(None, call, feeds))
        (results,) = self._dumper.around(lambda: [self._trimmed(None, call, feeds)], [feeds], call)
        return select(cast(Outputs, results))

    def submit(
        self,
        inputs: Any,
        *,
        outputs: Iterable[str] | None = None,
        options: RunOptions | None = None,
    ) -> Future[Outputs]:
        """Like `run`, in the background. The inputs are copied. It waits if the queue is full."""
        select, call = self._select(outputs, options)
        return self._started_scheduler().submit(self._run_all, inputs, select, call)

    async def run_async(
        self,
        inputs: Any,
        *,
        outputs: Iterable[str] | None = None,
        options: RunOptions | None = None,
    ) -> Outputs:
        """Like `run`, for asyncio. Cancelling it withdraws a request that hasn't started."""
        select, call = self._select(outputs, options)
        return await self._started_scheduler().run_async(self._run_all, inputs, select, call)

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
        return self._started_scheduler().map(self._run_all, requests, select, call)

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
            self._refuse_if_stateful("reopening")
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
        self._refuse_if_stateful("a copy or a pickle")
        return _unpickle, (os.getpid(), self._id, pickle.dumps(self._reload))

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{spec.name!r}: {spec}" for spec in specs)
            for specs in (self.inputs, self.outputs)
        )
        return f"<hal.Session on {self.backend}: {inputs} -> {outputs}>"

    def _refuse_if_stateful(self, action: str) -> None:
        if self.description.stateful:
            raise UnsupportedError(
                f"the model keeps a state from one run to the next, which {action} would lose: "
                "load another session"
            )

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
            streams, groups = stream_plans(plan, request), group_plans(plan, request, bool(trimmer))
            reporting.report_unmentioned(request)
            run_options = RunOptionsTranslator(runner.factories)
            copies = Copies(plan, functools.partial(_open_copy, runner, self._profiler))
            opened.callback(copies.close)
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
            self._runner, self._batcher, self._streams = runner, batcher, len(streams)
            for_groups = {f"group {index}": share for index, share in enumerate(groups)}
            self._shares: Mapping[Any, Plan] = {**dict(enumerate(streams)), **for_groups}
            self._groups = list(for_groups)
            self._run_options, self._trimmer = run_options, trimmer
            self._copies, self._pruner = copies, Pruner(plan, runner.engine.entry)
            self._range_guard = RangeGuard(plan, request) if plan.input_ranges else None
            self._plain = not (self._dumper or run_options.default or trimmer or self._range_guard)
            self._scheduler: Scheduler | None = None
            self._compute = runner.compute
            self._verifier = runner.verifier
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
            return _everything, call
        names = [outputs] if isinstance(outputs, str) else list(outputs)
        for name in names:
            if name not in self._output_names:
                hint = suggest(str(name), self._output_names)
                raise InputError(f"unknown output {name!r}: {hint}")
        if self._pruner.may_pay(wanted := frozenset(names)):
            call = dataclasses.replace(call, outputs=wanted) if call else _only(wanted)
        return lambda everything: {name: everything[name] for name in names}, call

    def _run_all(self, stream: int, requests: list[Feeds], call: Call | None) -> Results:
        """For the scheduler."""
        each = functools.partial(self._trimmed, stream, call)
        run = functools.partial(self._batcher.run_all, each, requests)
        return self._dumper.around(run, requests, call) if self._dumper else run()

    def _trimmed(self, stream: int | None, call: Call | None, feeds: Feeds) -> Outputs:
        """Above verification, which so checks each run on the inputs that it really had."""
        if self._trimmer is None or self._compute is closed:
            return self._serve(feeds, call, stream)
        # A stream has only its own share of the threads.
        shares = [stream] if stream in self._shares else [None, *self._groups]
        whole, *parallel = (functools.partial(self._serve, call=call, share=x) for x in shares)
        return self._trimmer.run(whole, feeds, parallel)

    def _serve(self, feeds: Feeds, call: Call | None, share: Hashable = None) -> Outputs:
        """Hand the request to the copy that is for it, if there is one."""
        copies, guard = self._copies, self._range_guard
        if guard and (original := guard.diverts(copies, feeds)):
            return original._serve(feeds, call)
        # A share is opened by its first request, and so on its own thread.
        if share in (plans := self._shares):
            return copies.get(share, lambda *_: plans[share])._serve(feeds, call)
        if call and call.timeout and self._run_options.can_isolate:  # Only a worker can be stopped.
            isolated = copies.get("isolated", lambda plan, _: plan.for_copy(isolate=True))
            return isolated._answer(feeds, call)
        return self._answer(feeds, call)

    def _answer(self, feeds: Feeds, call: Call | None) -> Outputs:
        """Run on the model that suits the request, and verify the result."""
        if type(feeds) is RelaxedFeeds:
            return self._answer_relaxed(feeds, call)
        if call and call.outputs and (pruned := self._pruner.copy(self._copies, call.outputs)):
            return pruned._answer(feeds, call)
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

    def _answer_relaxed(self, feeds: RelaxedFeeds, call: Call | None) -> Outputs:
        runner, session = self._runner, self
        try:
            if runner.plan.model.format == "onnx":  # No other can be edited: its runtime decides.
                session = relaxed_copy(self._copies, feeds.specs, runner.request.warn)
            return session._answer(dict(feeds), call)
        except (InputError, ModelError) as error:
            if not feeds.doubt:
                raise
            raise InputError(f"{feeds.doubt}, and the model can't run so: {error}") from error

    def _wait_for_checks(self) -> None:
        """They would disturb a timing."""
        if self._verifier:
            self._verifier.wait()

    def _started_scheduler(self) -> Scheduler:
        with self._scheduler_lock:
            self._require_open()
            if (scheduler := self._scheduler) is None:
                with forking.postponed():
                    from hal.session.scheduling.scheduler import Scheduler

                scheduler = Scheduler(self._check, self._streams or 1, self._batcher, self.close)
                self._resources.callback(scheduler.close)
                self._scheduler = scheduler
            return scheduler


def _open_copy(
    of: Runner, profiler: Profiler | None, plan: Plan, resources: contextlib.ExitStack
) -> Session:
    copy = Session(plan, None, profiler, resources)
    if plan.runs is of.plan.runs:
        copy._verifier = of.verifier
    return copy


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
