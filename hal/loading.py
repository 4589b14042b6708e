"""`hal.load`: from a model and a Context to a Session, accounting for every option on the way."""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from hal import cpu, files, registry
from hal.backend import REFERENCE
from hal.cache import Cache
from hal.context import Context
from hal.engine import Engine, Factory, Single
from hal.errors import BackendUnavailableError, ContextError, UnsupportedError
from hal.model import Description, Model, ModelSource, read_model
from hal.report import Outcome, Status
from hal.request import Request, Settings
from hal.runtime.base import Runtime
from hal.runtime.local import LocalRuntime
from hal.runtime.locate import Location, locate, probe
from hal.session import Session
from hal.tensors import Feeds, TensorSpec
from hal.verification import start_verifying


def load(model: ModelSource, backend: str | None = None, context: Context | None = None) -> Session:
    """Open a model, given as a path, bytes or an `onnx.ModelProto`, on the backend named."""
    if context is None:
        context = Context()
    elif not isinstance(context, Context):
        raise ContextError(f"context must be a hal.Context, not {type(context).__name__}")
    plugin = registry.plugin(REFERENCE if backend is None else backend)
    cache = _cache(context, in_memory=not isinstance(model, str | os.PathLike))
    return _open(read_model(model, cache, plugin.backend.formats), plugin, context, cache)


def reload(model: Model, backend: str, context: Context) -> Session:
    """Open a model that was read before, perhaps by another process."""
    model.check_unchanged()
    return _open(model, registry.plugin(backend), context, _cache(context, model.path is None))


def _cache(context: Context, in_memory: bool) -> Cache:
    if not context.cache or (in_memory and context.cache_dir is None):
        return Cache(None)
    return Cache(context.cache_dir or files.cache_folder())


def _open(model: Model, plugin: registry.Plugin, context: Context, cache: Cache) -> Session:
    if model.format not in plugin.backend.formats:
        formats = ", ".join(f".{name}" for name in plugin.backend.formats)
        raise UnsupportedError(
            f"{plugin.name} can't run {model.name}, a .{model.format} model: it takes {formats}"
        )
    options = plugin.backend.options(**context.options.get(plugin.name, {}))
    plan = cpu.plan(context)
    cores = plan.cores if cpu.CAN_BIND else None
    location = locate(plugin, options.python)
    runtime = _runtime(plugin, location, context, cores)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(runtime.close)
        found = probe(plugin, location, runtime)
        request = Request(
            backend=plugin.name,
            model=model,
            context=context,
            options=options,
            runtime=found,
            device=_device(plugin.name, context.devices, found["devices"]),
            threads=plan.threads,
            cores=cores,
            isolated=not isinstance(runtime, LocalRuntime),
            sources=_sources(context),
        )
        _report_placing(request, location)
        settings = plugin.hook.hal_configure(request=request) or Settings()
        factory = Factory(plugin, runtime, request, settings, cache)
        engine = factory.engine()
        on_failure.callback(engine.close)
        factory.loaded = True
        _report_cache(request, cache)
        verifier = start_verifying(request, engine.entry, functools.partial(_reference, request))
        request.account_for_the_rest()
        request.object_to_unsupported()
        _report_other_backends(request)
        recipe = functools.partial(reload, model, plugin.name, context)
        session = Session(request, _description(model, engine), runtime, engine, verifier, recipe)
        on_failure.pop_all()
    return session


def _runtime(
    plugin: registry.Plugin, location: Location, context: Context, cores: tuple[int, ...] | None
) -> Runtime:
    isolate = context.isolate
    if isolate is None:
        isolate = plugin.backend.isolate or context.timeout is not None
    if location.here and not (isolate and os.name == "posix"):
        return LocalRuntime(plugin.backend, cores)
    from hal.runtime.remote import RemoteRuntime
    from hal.worker.process import Launch

    launch = Launch(
        plugin.name, location.interpreter, plugin.backend.driver, cores, context.verbose
    )
    return RemoteRuntime(launch, context.load_timeout, context.timeout)


def _device(backend: str, wanted: Sequence[str], present: Sequence[str]) -> str:
    for choice in wanted:
        for device in present:
            if choice in (device, device.partition(":")[0]):
                return device
    raise BackendUnavailableError(
        f"{backend} has no {' or '.join(wanted)} here, only {', '.join(present)}: "
        f"to let the CPU stand in, list it too, as in devices={[*wanted, 'cpu']}"
    )


def _sources(context: Context) -> Mapping[str, str]:
    own = [f"{backend}.{name}" for backend, names in context.options.items() for name in names]
    return dict.fromkeys([*context.given(), *own], "caller")


def _report_placing(request: Request, location: Location) -> None:
    """The options that say where the model runs: on which device, cores and process."""
    context, given = request.context, request.sources
    first = context.devices[0]
    passed_over = "" if request.device.startswith(first) else f"there is no {first} here"
    request.applied("devices", passed_over, [request.device])
    for name in ("bind_mode", "cores"):
        if not getattr(context, name):
            continue
        if request.cores:
            value = request.cores if name == "cores" else context.bind_mode
            request.emulated(name, f"threads are kept on cores {list(request.cores)}", value)
        else:
            request.unsupported(name, "this system can't bind threads to cores")
    if request.options.python:
        request.emulated("python", "the worker runs under it")
    if context.strict:
        request.emulated("strict", "an unsupported option raises")
    if not request.isolated:
        if context.isolate:
            request.unsupported("isolate", "workers need a POSIX system", False)
        elif "isolate" in given:
            request.applied("isolate", value=False)
        for name in {"timeout", "load_timeout"} & set(given):
            if getattr(context, name):
                request.unsupported(name, "it needs a worker: set isolate=True", None)
        return
    if context.isolate is False:
        request.unsupported("isolate", f"the runtime is under {location.interpreter}", True)
    else:
        request.emulated("isolate", f"in a worker under {location.interpreter}", True)
    for name in {"timeout", "load_timeout"} & set(given):
        request.emulated(name, "the worker is stopped when the time is up")


def _report_cache(request: Request, cache: Cache) -> None:
    context = request.context
    if not context.cache:
        request.applied("cache")
    for name in ("cache", "cache_dir"):
        if not getattr(context, name):
            continue
        off = False if name == "cache" else None
        if not context.cache:
            request.unsupported(name, "cache is off", off)
        elif cache.folder is None:
            request.unsupported(name, "a model in memory is cached only with cache_dir", off)
        elif cache.problem:
            request.unsupported(name, cache.problem, off)
        else:
            request.emulated(name, f"kept in {cache.folder}")


def _report_other_backends(request: Request) -> None:
    """One Context may serve several backends, so these are no cause for a warning."""
    reason = f"this session runs on {request.backend}"
    for name, source in request.sources.items():
        if "." in name:
            request.outcomes.setdefault(name, Outcome(None, Status.UNSUPPORTED, reason, source))


def _description(model: Model, engine: Engine) -> Description:
    if model.description.outputs or not isinstance(engine, Single):
        return model.description
    info = engine.network.info
    inputs, outputs = (tuple(map(TensorSpec.from_json, info[s])) for s in ("inputs", "outputs"))
    return Description(inputs, outputs, nodes=[("network", model.format)])


def _reference(request: Request, feeds: Feeds) -> Sequence[Any]:
    # Opened for each of the few checks, so that it holds no memory or threads between them.
    context = Context(threads=request.threads, cores=request.cores, cache=False, verify=False)
    with reload(request.model, REFERENCE, context) as session:
        results = session.run(feeds)
        return [results[spec.name] for spec in session.outputs]
