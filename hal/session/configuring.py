"""Reaching a plan's runtime, and having its plugin translate the Context."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import TYPE_CHECKING

from hal.config import registry
from hal.config.devices import choose_device
from hal.errors import UnsupportedError
from hal.plugin.request import Request, Settings
from hal.runtime.connect import connect
from hal.runtime.local import LocalRuntime
from hal.runtime.locate import probe
from hal.session import accounting
from hal.session.engine import Factory
from hal.session.plan import Plan
from hal.storage.cache import Cache
from hal.system import cpu

if TYPE_CHECKING:
    from hal.session.profiler import Recorder


def configure(
    plan: Plan,
    cache: Cache,
    recorder: Recorder | None,
    resources: contextlib.ExitStack,
    takes_turns: bool = False,
) -> Factory:
    """The runtime stays open until `resources` are closed."""
    plugin, model, context = registry.plugin(plan.backend), plan.runs, plan.context
    if model.format not in plugin.backend.formats:
        formats = ", ".join(f".{name}" for name in plugin.backend.formats)
        raise UnsupportedError(
            f"{plugin.name} can't run {model.name}, a .{model.format} model: it takes {formats}"
        )
    share = cpu.plan(context)
    cores = share.cores if cpu.CAN_BIND else None
    location, runtime = connect(plugin, context, cores)
    resources.callback(runtime.close)
    found = probe(plugin, location, runtime)
    request = Request(
        backend=plugin.name,
        model=model,
        context=context,
        options=plugin.backend.options_in(context),
        runtime=found,
        device=choose_device(plugin, context, found),
        threads=share.threads,
        cores=cores,
        isolated=not isinstance(runtime, LocalRuntime),
        sources=plan.sources,
        tuning_results=plan.tuning_results,
        takes_turns=takes_turns or context.fallback not in (None, plugin.name),
        quiet=plan.quiet,
    )
    accounting.report_placing(request)
    accounting.report_process(request, location)
    accounting.report_tuning(request, plan)
    settings = plugin.hook.hal_configure(request=request) or Settings()
    request.outcomes |= plan.outcomes
    accounting.report_what_plugins_may_leave(request)
    return Factory(plugin, runtime, request, settings, cache, recorder, model)


def plan_of_the_fallback(plan: Plan) -> Plan:
    """What the chosen backend's device leaves over may always go to the CPU."""
    context = plan.context
    if "cpu" not in context.devices:
        context = context.replace(devices=[*context.devices, "cpu"])
    backend = str(context.fallback)
    return dataclasses.replace(
        plan, backend=backend, context=context, tuning_results=(), outcomes={}
    )
