"""From a plan to the parts of a session."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from hal.config import registry
from hal.config.context import Context
from hal.config.devices import kind_of
from hal.errors import BackendUnavailableError, WorkerError
from hal.model import Description
from hal.model.guards import Guard
from hal.plugin.request import Request
from hal.runtime.base import Compute
from hal.session import accounting
from hal.session.calls import Calls
from hal.session.configuring import configure, plan_of_the_fallback
from hal.session.dumps import Dumper
from hal.session.engine import Engine, Factory, Single
from hal.session.guards import enforce
from hal.session.plan import Plan
from hal.session.scheduling.batching import Batcher
from hal.session.session import Parts
from hal.session.verification import start_verifying
from hal.storage import files
from hal.storage.cache import Cache
from hal.tensors import TensorSpec

if TYPE_CHECKING:
    from hal.session.profiler import Recorder


def cache_for(context: Context, in_memory: bool) -> Cache:
    if not context.cache or (in_memory and context.cache_dir is None):
        return Cache(None)
    return Cache(context.cache_dir or files.cache_folder())


def open_plan(plan: Plan, recorder: Recorder | None = None) -> Parts:
    """Open the network, accounting for every option on the way.

    `recorder` is the session's, if this is a further network for it.
    """
    parts = _open_on_a_device(plan, recorder)
    if not (cure := parts.verifier and parts.verifier.cure):
        return parts
    parts.close()
    return open_plan(plan.cured(cure), recorder)


def _open_on_a_device(plan: Plan, recorder: Recorder | None) -> Parts:
    try:
        return _open_plan(plan, recorder)
    except _DeviceFailed as failed:
        error, wanted = failed.error, plan.context.devices
        rest = [
            choice for choice in wanted if choice not in (failed.device, kind_of(failed.device))
        ]
        if not rest or "devices" not in plan.context.given():
            raise error from error.__cause__
    # Some devices are listed as present, and turn out not to work only when they are opened.
    try:
        parts = open_plan(
            dataclasses.replace(plan, context=plan.context.replace(devices=rest)), recorder
        )
    except BackendUnavailableError:
        raise error from error.__cause__
    outcomes = parts.request.outcomes
    reason = "; ".join(
        filter(None, [f"an earlier one failed: {error}", outcomes["devices"].reason])
    )
    outcomes["devices"] = dataclasses.replace(outcomes["devices"], reason=reason)
    return parts


@dataclasses.dataclass
class _DeviceFailed(Exception):
    device: str
    error: BackendUnavailableError


def _open_plan(plan: Plan, recorder: Recorder | None) -> Parts:
    context = plan.context
    cache = cache_for(context, in_memory=plan.model.path is None)
    if context.profiling and recorder is None:
        from hal.session.profiler import Recorder

        recorder = Recorder(context.name or "hal")
    with contextlib.ExitStack() as resources:
        factory = configure(plan, cache, recorder, resources)
        request = factory.request
        dumper = Dumper(request, context.dump_dir) if context.dump_dir else None
        if context.strict:
            request.object_to_unsupported()  # Before the slow part.
        try:
            engine, factories = _open_engine(plan, factory, resources)
        except (BackendUnavailableError, WorkerError) as failure:
            if isinstance(failure, WorkerError) and not failure.starved:
                raise
            error = BackendUnavailableError(*failure.args)
            if request.device == "cpu":
                raise error from failure.__cause__
            raise _DeviceFailed(request.device, error) from None
        resources.callback(engine.close)
        for each in factories:
            resources.callback(each.runtime.close)  # Again, to come first: it ends a hung run.
            each.request.loaded = True
        accounting.report_cache(request, cache)
        for other in factories[1:]:
            accounting.report_fallback(request, other.request)
        verifier = start_verifying(plan, request, engine.entry, factory.runtime, _open_bare)
        if verifier:
            resources.callback(verifier.close)
        if recorder:
            resources.callback(recorder.fetch, wait=False)  # While the networks are still open.
        batcher = Batcher(request, engine.entry, plan.lossy, plan.measured_batch)
        streams = _stream_plans(plan, request)
        accounting.report_the_rest(request)
        in_process = not all(each.request.isolated for each in factories)
        can_isolate = in_process and context.isolate is None and os.name == "posix"
        calls = Calls(factories, can_isolate)
        compute = engine.run
        quantised = plan.runs is not plan.model and plan.runs.description.quantises
        if quantised and not all(each.plugin.backend.refuses_nan for each in factories):
            compute = _finite_only(compute, plan.model.description)
        return Parts(
            plan=plan,
            request=request,
            description=_description(plan, engine),
            engine=engine,
            compute=recorder.whole_runs(compute) if recorder else compute,
            calls=calls,
            verifier=verifier,
            batcher=batcher,
            dumper=dumper,
            recorder=recorder,
            streams=streams,
            isolated=plan.of_a_copy(isolate=True) if can_isolate else None,
            open=functools.partial(open_plan, recorder=recorder),
            close=resources.pop_all().close,
        )


def _open_engine(
    plan: Plan, factory: Factory, resources: contextlib.ExitStack
) -> tuple[Engine, list[Factory]]:
    """The engine, and the factory of each backend that it uses."""
    request, context = factory.request, plan.context
    if not (context.fallback or context.force_unsupported):
        return factory.engine(), [factory]
    from hal.session.fallback.engine import Splitter
    from hal.session.fallback.forcing import forced_nodes, refuse_forced

    forced = forced_nodes(request)
    other = context.fallback and registry.plugin(context.fallback)
    if other and other.name == request.backend:
        request.applied("fallback", "the session runs on that backend anyway")
        return factory.engine(), [factory]
    if other and plan.runs.format in other.backend.formats and plan.runs.description.outputs:
        second = configure(
            plan_of_the_fallback(plan), factory.cache, factory.recorder, resources, takes_turns=True
        )
        return Splitter(factory, second, forced).engine(), [factory, second]
    if forced:
        raise factory.with_the_way_out(refuse_forced(request, forced))
    if other:
        request.unsupported("fallback", f"{other.name} can't run .{plan.runs.format} models")
    return factory.engine(), [factory]


def _stream_plans(plan: Plan, request: Request) -> list[Plan]:
    """A network for each stream, with its share of the threads and the cores."""
    count = plan.context.streams
    if count == 1:
        return []
    plans = []
    for index in range(count):
        threads = len(range(index, request.threads, count)) or 1
        cores = request.cores and request.cores[index % len(request.cores) :: count]
        plans.append(plan.of_a_copy(threads=threads, cores=cores))
    shares = ", ".join(str(stream.context.threads) for stream in plans)
    request.emulated("streams", f"each has its own copy of the network, with {shares} threads")
    return plans


def _description(plan: Plan, engine: Engine) -> Description:
    description = plan.model.description
    if description.outputs or not isinstance(engine, Single):
        return description
    info = engine.network.info
    inputs, outputs = (tuple(map(TensorSpec.from_json, info[s])) for s in ("inputs", "outputs"))
    return Description(inputs, outputs)


def _finite_only(run: Compute, model: Description) -> Compute:
    """For a model that tuning quantised, which would round NaN to an ordinary number."""
    problem = "input {!r} holds NaN or infinity, which int8 would hide"
    floats = [spec.name for spec in model.inputs if spec.dtype and spec.dtype.kind == "f"]
    largest = sys.float_info.max
    guards = [Guard(name, -largest, largest, problem.format(name)) for name in floats]
    return enforce(guards, run, len(model.outputs))


def _open_bare(plan: Plan) -> tuple[Compute, Callable[[], None]]:
    parts = open_plan(plan)
    return parts.compute, parts.close
