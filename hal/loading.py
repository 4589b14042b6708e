"""`hal.load`: from a model and a Context to a Session."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

from hal import accounting, cpu, files, registry
from hal.backend import REFERENCE
from hal.cache import Cache
from hal.context import Context
from hal.engine import Engine, Factory, Single
from hal.errors import BackendUnavailableError, ContextError, UnsupportedError
from hal.inputs import finite_only
from hal.model import Description, Model, ModelSource, read_model
from hal.plan import Plan
from hal.request import Request, Settings
from hal.runtime.connect import connect
from hal.runtime.local import LocalRuntime
from hal.runtime.locate import probe
from hal.scheduling.batching import Batcher
from hal.session import Parts, Session
from hal.tensors import Feeds, TensorSpec
from hal.verification import start_verifying


def load(model: ModelSource, backend: str | None = None, context: Context | None = None) -> Session:
    """Open a model, given as a path, bytes or an `onnx.ModelProto`, on the backend named.

    With no backend named, it is the one that tuning chose, or else ONNX Runtime.
    """
    context = checked_context(context)
    plugin = registry.plugin(REFERENCE if backend is None else backend)
    cache = cache_for(context, in_memory=not isinstance(model, str | os.PathLike))
    return _load(read_model(model, cache, plugin.backend.formats), backend and plugin.name, context)


def reload(model: Model, backend: str | None, context: Context) -> Session:
    """Open a model that was read before, perhaps by another process on another machine."""
    model.check_unchanged()
    return _load(model, backend, context)


def checked_context(context: object) -> Context:
    if context is None:
        return Context()
    if not isinstance(context, Context):
        raise ContextError(f"context must be a hal.Context, not {type(context).__name__}")
    return context


def cache_for(context: Context, in_memory: bool) -> Cache:
    if not context.cache or (in_memory and context.cache_dir is None):
        return Cache(None)
    return Cache(context.cache_dir or files.cache_folder())


def _load(model: Model, backend: str | None, context: Context) -> Session:
    recipe = functools.partial(reload, model, backend, context)
    if context.tuned_file is None and model.description.tuning is None:
        return Session(open_plan(Plan.untuned(model, backend or REFERENCE, context)), recipe)
    from hal.runtime.remote import reuse_workers
    from hal.tuning.selection import select

    with reuse_workers():  # The worker that is asked for its version goes on to run the model.
        plan = select(model, backend, context, cache_for(context, model.path is None))
        parts = open_plan(plan)
    if context.tuned_file and context.tuning_mode == "update" and not plan.tuning["tuned_file"][0]:
        from hal.tuning.updating import UpdatingSession

        return UpdatingSession(parts, recipe, model, backend, context)
    return Session(parts, recipe)


def open_plan(plan: Plan) -> Parts:
    """Open the network, accounting for every option on the way."""
    plugin, model, context = registry.plugin(plan.backend), plan.runs, plan.context
    if model.format not in plugin.backend.formats:
        formats = ", ".join(f".{name}" for name in plugin.backend.formats)
        raise UnsupportedError(
            f"{plugin.name} can't run {model.name}, a .{model.format} model: it takes {formats}"
        )
    cache = cache_for(context, in_memory=plan.model.path is None)
    share = cpu.plan(context)
    cores = share.cores if cpu.CAN_BIND else None
    location, runtime = connect(plugin, context, cores)
    with contextlib.ExitStack() as resources:
        resources.callback(runtime.close)
        found = probe(plugin, location, runtime)
        request = Request(
            backend=plugin.name,
            model=model,
            context=context,
            options=plugin.backend.options(**context.options.get(plugin.name, {})),
            runtime=found,
            device=_device(plugin.name, context.devices, found["devices"]),
            threads=share.threads,
            cores=cores,
            isolated=not isinstance(runtime, LocalRuntime),
            sources=plan.sources,
        )
        accounting.report_placing(request)
        accounting.report_process(request, location)
        accounting.report_tuning(request, plan)
        settings = plugin.hook.hal_configure(request=request) or Settings()
        if context.strict:
            request.object_to_unsupported()  # Before the slow part.
        factory = Factory(plugin, runtime, request, settings, cache)
        engine = factory.engine()
        resources.callback(engine.close)
        resources.callback(runtime.close)  # Again, to come first: it ends a run that hangs.
        factory.loaded = True
        accounting.report_cache(request, cache)
        reference = functools.partial(_reference, request)
        verifier = start_verifying(request, engine.entry, reference, plan.lossy)
        batcher = Batcher(request, engine.entry, plan.lossy, plan.measured_batch)
        streams = _stream_plans(plan, request)
        derived_int8 = model is not plan.model and model.description.quantises
        request.account_for_the_rest()
        request.object_to_unsupported()
        accounting.report_other_backends(request)
        return Parts(
            request=request,
            description=_description(plan, engine),
            compute=finite_only(engine.run) if derived_int8 else engine.run,
            verifier=verifier,
            batcher=batcher,
            streams=[functools.partial(open_plan, stream) for stream in streams],
            close=resources.pop_all().close,
        )


def _device(backend: str, wanted: Sequence[str], present: Sequence[str]) -> str:
    for choice in wanted:
        for device in present:
            if choice in (device, device.partition(":")[0]):
                return device
    raise BackendUnavailableError(
        f"{backend} has no {' or '.join(wanted)} here, only {', '.join(present)}: "
        f"to let the CPU stand in, list it too, as in devices={[*wanted, 'cpu']}"
    )


def _stream_plans(plan: Plan, request: Request) -> list[Plan]:
    """A network for each stream, with its share of the threads and the cores."""
    count = plan.context.streams
    if count == 1:
        return []
    plans = []
    for index in range(count):
        threads = len(range(index, request.threads, count)) or 1
        cores = request.cores and request.cores[index % len(request.cores) :: count]
        context = plan.context.replace(threads=threads, cores=cores, streams=1, max_batch=1)
        # With no sources, nothing is warned of a second time.
        plans.append(dataclasses.replace(plan, context=context, sources={}))
    shares = ", ".join(str(stream.context.threads) for stream in plans)
    request.emulated("streams", f"each has its own copy of the network, with {shares} threads")
    return plans


def _description(plan: Plan, engine: Engine) -> Description:
    description = plan.model.description
    if description.outputs or not isinstance(engine, Single):
        return dataclasses.replace(description, nodes=plan.runs.description.nodes)
    info = engine.network.info
    inputs, outputs = (tuple(map(TensorSpec.from_json, info[s])) for s in ("inputs", "outputs"))
    return Description(inputs, outputs, nodes=[("network", plan.model.format)])


def _reference(request: Request, feeds: Feeds) -> Sequence[Any]:
    # Opened for each of the few checks, so that it holds no memory or threads between them.
    request.model.check_unchanged()
    context = Context(threads=request.threads, cores=request.cores, cache=False, verify=False)
    parts = open_plan(Plan.untuned(request.model, REFERENCE, context))
    try:
        return parts.compute(feeds)
    finally:
        parts.close()
