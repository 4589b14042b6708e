"""Opening a plan: reach the runtime, configure the plugin, open the engine, start verifying."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hal.config import registry
from hal.config.devices import choose_device, kind_of
from hal.config.report import LiveReport
from hal.errors import BackendUnavailableError, UnsupportedError, WorkerError
from hal.model import Description
from hal.model.guards import Guard
from hal.plugin.request import Request, Settings
from hal.runtime.base import Compute
from hal.runtime.connect import connect, probe
from hal.runtime.local import LocalRuntime
from hal.session import reporting
from hal.session.engine import Engine, EngineFactory, SingleNetwork, enforce
from hal.session.plan import Plan
from hal.session.verification import Verifier, start_verifying
from hal.system import cpu

if TYPE_CHECKING:
    from hal.session.profiler import Profiler


@dataclass(frozen=True)
class Runner:
    """An open plan. It computes checked inputs, and knows nothing of queues, batches or dumps."""

    plan: Plan
    factories: Sequence[EngineFactory]
    """The backend's, and then the fallback's if there is one."""
    engine: Engine
    compute: Compute
    verifier: Verifier | None
    close: Callable[[], None]

    @property
    def request(self) -> Request:
        return self.factories[0].request

    @functools.cached_property
    def description(self) -> Description:
        """For a runtime's own format, only the open network knows the inputs and outputs."""
        description = self.plan.model.description
        if description.stored_shapes:  # It runs whole, and not every backend can resize it.
            used = {place.backend for place in self.engine.placement()}
            return self.factories[0 if self.request.backend in used else -1].model.description
        if description.outputs or not isinstance(self.engine, SingleNetwork):
            return description
        return self.engine.describe()


def open_runner(plan: Plan, profiler: Profiler | None = None) -> Runner:
    with contextlib.ExitStack() as resources:
        factory = _configure(plan, profiler, resources)
        request = factory.request
        if plan.context.strict:
            request.report.warn_or_raise_unsupported()  # Before the slow part.
        try:
            engine, factories = _open_engine(plan, factory, resources)
        except (BackendUnavailableError, WorkerError) as failure:
            if isinstance(failure, WorkerError) and not failure.starved:
                raise
            resources.close()
            return _open_on_next_device(plan, profiler, request.device, failure)
        resources.callback(engine.close)
        for each in factories:
            resources.callback(each.runtime.close)  # Again, to come first: it ends a hung run.
        reporting.report_cache(request, factory.cache)
        for other in factories[1:]:
            reporting.report_fallback(request, other.request)

        if verifier := start_verifying(plan, factory, engine.entry, open_runner):
            resources.callback(verifier.close)
            if verifier.cure:  # An earlier session found the optimiser at fault.
                resources.close()
                return open_runner(plan.cured(verifier.cure), profiler)

        compute = engine.run
        quantised = plan.runs is not plan.model and plan.runs.description.quantises
        hides_nan = quantised and not all(each.plugin.backend.refuses_nan for each in factories)
        if hides_nan or (plan.lossy and plan.runs.side_file):
            compute = _finite_only(compute, plan.model.description)
        if profiler:
            compute = profiler.whole_runs(compute)
            resources.callback(profiler.fetch, wait=False)  # While the networks are still open.
        return Runner(plan, factories, engine, compute, verifier, resources.pop_all().close)


def _configure(
    plan: Plan,
    profiler: Profiler | None,
    resources: contextlib.ExitStack,
    takes_turns: bool = False,
) -> EngineFactory:
    """Reach the runtime until `resources` are closed, and have the plugin translate the Context."""
    plugin, model, context = registry.plugin(plan.backend), plan.runs, plan.context
    if model.format not in plugin.backend.formats:
        formats = ", ".join(f".{name}" for name in plugin.backend.formats)
        raise UnsupportedError(
            f"{plugin.name} can't run {model.name}, a .{model.format} model: it takes {formats}"
        )
    if model.description.stored_shapes and not plugin.backend.resizes_tflite:
        model = dataclasses.replace(model, description=model.description.at_stored_shapes())
    share = cpu.plan(context)
    cores = share.cores if cpu.CAN_BIND else None
    location, runtime = connect(plugin, context, cores)
    resources.callback(runtime.close)
    facts = probe(plugin, location, runtime)
    request = Request(
        backend=plugin.name,
        model=model,
        context=context,
        options=plugin.backend.options_in(context),
        runtime=facts,
        device=choose_device(plugin, context, facts),
        threads=share.threads,
        cores=cores,
        isolated=not isinstance(runtime, LocalRuntime),
        sources=plan.sources,
        tuning_results=plan.tuning_results,
        takes_turns=takes_turns or context.fallback not in (None, plugin.name),
        report=LiveReport(plugin.name, context.name, context.strict, plan.quiet),
        call=runtime.call,
    )
    reporting.report_placing(request)
    reporting.report_process(request, location)
    reporting.report_tuning(request, plan)
    settings = plugin.hook.hal_configure(request=request) or Settings()
    request.outcomes.update(plan.outcomes)
    reporting.report_device_options(request)
    return EngineFactory(plugin, runtime, request, settings, plan.cache(), profiler, model)


def _open_engine(
    plan: Plan, factory: EngineFactory, resources: contextlib.ExitStack
) -> tuple[Engine, list[EngineFactory]]:
    """The engine, and the factory of each backend that it uses."""
    request, context = factory.request, plan.context
    if not (context.fallback or context.force_unsupported):
        return factory.engine(), [factory]
    from hal.session.fallback.splitter import Splitter, forced_nodes, refuse_forced

    forced = forced_nodes(request)
    other = context.fallback and registry.plugin(context.fallback)
    if other and other.name == request.backend:
        request.applied("fallback", "the session runs on that backend anyway")
        return factory.engine(), [factory]
    if other and plan.runs.format in other.backend.formats and plan.runs.description.outputs:
        second = _configure(plan.for_fallback(), factory.profiler, resources, takes_turns=True)
        second.cache = factory.cache
        return Splitter(factory, second, forced).engine(), [factory, second]
    if forced:
        raise factory.add_fallback_hint(refuse_forced(request, forced))
    if other:
        request.unsupported("fallback", f"{other.name} can't run .{plan.runs.format} models")
    return factory.engine(), [factory]


def _open_on_next_device(
    plan: Plan, profiler: Profiler | None, failed: str, failure: Exception
) -> Runner:
    """Some devices are listed as present, and turn out not to work only when they are opened."""
    error = BackendUnavailableError(*failure.args)
    listed = plan.context.given().get("devices", ())
    rest = [choice for choice in listed if choice not in (failed, kind_of(failed))]
    if rest and failed != "cpu":
        with contextlib.suppress(BackendUnavailableError):
            runner = open_runner(plan.replace(context=plan.context.replace(devices=rest)), profiler)
            outcomes = runner.request.outcomes
            reasons = filter(None, [f"an earlier one failed: {error}", outcomes["devices"].reason])
            outcomes["devices"] = dataclasses.replace(
                outcomes["devices"], reason="; ".join(reasons)
            )
            return runner
    raise error from failure.__cause__


def _finite_only(run: Compute, model: Description) -> Compute:
    """For a model that tuning quantised, which would round NaN to an ordinary number."""
    problem = "input {!r} holds NaN or infinity, which int8 would hide"
    floats = [spec.name for spec in model.inputs if spec.dtype and spec.dtype.kind == "f"]
    largest = sys.float_info.max
    guards = [Guard(name, -largest, largest, problem.format(name)) for name in floats]
    return enforce(guards, run, len(model.outputs))
