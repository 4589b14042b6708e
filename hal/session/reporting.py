"""Reporting the options that the core carries out itself, the same way on every backend."""

from hal.config.devices import kind_of
from hal.config.fields import PRECISION_FIELDS
from hal.config.report import Outcome, Status
from hal.plugin.request import Request
from hal.runtime.connect import Installation
from hal.session.plan import Plan
from hal.storage.cache import Cache


def report_placing(request: Request) -> None:
    context = request.context
    first = context.devices[0]
    passed = "devices" in context.given() and first not in (request.device, kind_of(request.device))
    passed_over = f"there is no {first} here" if passed else ""
    request.applied("devices", passed_over, [request.device])
    for name in ("bind_mode", "cores"):
        if not getattr(context, name):
            continue
        if request.cores:
            value = request.cores if name == "cores" else context.bind_mode
            request.emulated(name, f"threads are kept on cores {list(request.cores)}", value)
        else:
            request.unsupported(name, "this system can't bind threads to cores")
    if context.strict:
        request.emulated("strict", "an unsupported option raises")
    if context.record_dir:
        request.emulated("record_dir", "a random sample of the inputs is kept there")
    if context.dump_dir:
        request.emulated("dump_dir", "each request's inputs and outputs are saved there")
    if context.name:
        request.emulated("name", "warnings, dumps and traces carry it")


def report_device_options(request: Request) -> None:
    """Those that the plugin may leave unmentioned, as they are for another kind of device."""
    context = request.context
    for name in ("cpu_fp16", "gpu_fp16", "npu_frequency"):
        elsewhere = not name.startswith(kind_of(request.device))
        if getattr(context, name) and elsewhere and name not in request.outcomes:
            request.unsupported(name, f"this session runs on the {request.device}")
    if context.vendor and request.device == "cpu" and "vendor" not in request.outcomes:
        request.unsupported("vendor", "this session runs on the cpu")
    if context.profiling and not request.took_effect("profiling"):
        why = request.outcomes["profiling"].reason if "profiling" in request.outcomes else ""
        request.emulated("profiling", f"whole networks are timed: {why or 'it times no nodes'}")


def report_process(request: Request, installation: Installation) -> None:
    context, given = request.context, request.sources
    limits = [
        name for name in ("timeout", "load_timeout") if name in given and getattr(context, name)
    ]
    if request.options.python:
        request.emulated("python", "the worker runs under it")
    if not request.isolated:
        if context.isolate:
            request.unsupported("isolate", "workers need a POSIX system", False)
        elif "isolate" in given:
            request.applied("isolate", value=False)
        for name in limits:
            request.unsupported(name, "it needs a worker: set isolate=True", None)
        return
    if context.isolate is False:
        request.unsupported("isolate", f"the runtime is under {installation.interpreter}", True)
    else:
        request.emulated("isolate", f"in a worker under {installation.interpreter}", True)
    for name in limits:
        request.emulated(name, "the worker is stopped when the time is up")


def report_cache(request: Request, cache: Cache) -> None:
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


def report_tuning(request: Request, plan: Plan) -> None:
    context = request.context
    updating = context.tuning_mode == "update" and context.tuned_file
    for name, (took_effect, how) in plan.tuning.items():
        if took_effect:
            request.emulated(name, how)
        elif name == "tuned_file" and updating:
            request.emulated(name, f"it will be tuned on the first real inputs, as {how}")
        else:
            request.unsupported(name, f"it doesn't apply: {how}")
    if "embedded_tuning" in request.sources and "embedded_tuning" not in plan.tuning:
        request.applied("embedded_tuning", "no tuning is taken from the model")
    needs = {
        "tuning_goal": (plan.tuning, "it picks among tuned entries, and there are none"),
        "tuning_mode": (context.tuned_file, "it needs tuned_file"),
        "tuning_level": (updating, "it needs tuned_file and tuning_mode='update'"),
    }
    for name, (met, lack) in needs.items():
        if name in request.sources and met:
            request.emulated(name, "it guides tuning")
        elif getattr(context, name) != type(context).model_fields[name].default:
            request.unsupported(name, lack)


def report_fallback(request: Request, other: Request) -> None:
    """The fallback's own options join the report, and so does a precision that only it takes."""
    other.report_unmentioned()
    prefix = f"{other.backend}."
    request.outcomes.update({k: v for k, v in other.outcomes.items() if k.startswith(prefix)})
    for name in PRECISION_FIELDS:
        if other.took_effect(name) and not request.took_effect(name):
            request.applied(name, f"only for the nodes that fall back to {other.backend}")


def report_unmentioned(request: Request) -> None:
    request.report_unmentioned()
    request.report.warn_or_raise_unsupported()
    # One Context may serve several backends, so the rest are no cause for a warning.
    reason = f"this session runs on {request.backend}"
    for name, source in request.sources.items():
        if "." in name and not name.startswith("run."):
            request.outcomes.setdefault(name, Outcome(None, Status.UNSUPPORTED, reason, source))
