"""From a Context to the runtime's session options, with an account of each."""

from typing import Any

from hal.plugin import ContextError, Request, Settings, UnsupportedError
from hal_onnxruntime.devices.settings import configure_device
from hal_onnxruntime.options import OnnxRuntimeOptions
from hal_onnxruntime.providers import Choice, choose
from hal_onnxruntime.run_settings import SHRINK, pass_through
from hal_onnxruntime.source import real_locations
from hal_onnxruntime.suspects import may_round_activations, may_saturate

_ALWAYS_APPLIED = ("threads", "spinning", "fuse_norms")
_APPLIED_IF_SET = ("graph_optimization_level", "execution_mode", "read_model_config")


def _threads(request: Request) -> dict[str, str]:
    spins = str(int(request.options.spinning))
    entries = {"session.intra_op.allow_spinning": spins}
    if request.options.execution_mode == "parallel":
        entries["session.inter_op.allow_spinning"] = spins
    if request.takes_turns:
        entries["session.force_spinning_stop"] = "1"
    if request.cores and 1 < request.threads <= len(request.cores):
        # One-based, and without the calling thread, which hal keeps on the cores itself.
        pinned = request.cores[1 : request.threads]
        entries["session.intra_op_thread_affinities"] = ";".join(str(core + 1) for core in pinned)
    return entries


def _parallel_threads(request: Request) -> int | None:
    """Always a count: left to itself, the runtime pins threads to cores that aren't ours."""
    options: OnnxRuntimeOptions = request.options
    if options.execution_mode == "parallel":
        count = options.inter_op_threads or request.threads
        request.applied("inter_op_threads", value=count)
        return count
    if options.inter_op_threads:
        request.unsupported("inter_op_threads", "it needs execution_mode='parallel'")
    return None


def _run_defaults(request: Request, choice: Choice) -> dict[str, Any]:
    context = request.context
    defaults: dict[str, Any] = {}
    if context.timeout and not request.isolated:
        request.applied("timeout", "without a worker it acts only between nodes")
        defaults["timeout"] = context.timeout
    if context.allocator == "system":
        if choice.provider == "cpu":
            request.applied("allocator")
        elif choice.provider in ("cuda", "trt") and not request.options.graph_capture:
            request.applied("allocator", "the GPU's arena is shrunk after each run")
            defaults["entries"] = {SHRINK: f"gpu:{choice.index}"}
        else:
            request.unsupported(
                "allocator", f"{choice.provider} keeps its buffers for the next run"
            )
    return defaults


def _times_nodes(request: Request, choice: Choice) -> bool:
    if not request.context.profiling:
        return False
    if choice.provider != "cpu":
        request.unsupported("profiling", "the runtime would time only the launch of each node")
    elif request.model.description.random:
        request.unsupported("profiling", "timing nodes would restart the model's random numbers")
    else:
        request.applied("profiling")
    return request.took_effect("profiling")


def _allows_inexact_integers(request: Request, choice: Choice) -> bool:
    if choice.provider != "cpu" or not request.context.fast_math:
        return False
    shortcuts = {
        "sums of uint8 x int8 products may saturate": may_saturate,
        "what is multiplied by dequantised weights may be rounded to int8": may_round_activations,
    }
    if taken := [text for text, applies in shortcuts.items() if applies(request.model)]:
        request.applied("fast_math", ", and ".join(taken))
    return bool(taken)


def _verbose(request: Request) -> bool:
    if request.context.verbose and request.model.description.control_codes and not request.isolated:
        reason = "its log would print the control codes in the model's names: set isolate=True"
        request.unsupported("verbose", reason)
    elif request.context.verbose:
        request.applied("verbose")
    return request.took_effect("verbose")


def _libraries(request: Request) -> dict[str, list[int]]:
    """Each library of custom operators, with what tells its builds apart."""
    stamps = {}
    for path in request.options.custom_op_libraries:
        try:
            status = path.stat()
        except OSError as error:
            raise ContextError(
                f"custom_op_libraries: can't read {path}: {error.strerror}"
            ) from None
        stamps[str(path)] = [status.st_size, status.st_mtime_ns]
    if stamps:
        request.applied("custom_op_libraries")
    return stamps


def configure(request: Request) -> Settings:
    context, options = request.context, request.options
    choice = choose(context, options, request.runtime)
    if request.model.format == "ort" and choice.provider != "cpu":
        raise UnsupportedError(
            f"an .ort model runs on the CPU only: use its ONNX original for {choice.provider}"
        )
    libraries = _libraries(request)
    for name in (*_ALWAYS_APPLIED, *(name for name in _APPLIED_IF_SET if name in options.given())):
        request.applied(name)
    if context.name:
        request.applied("name", "the runtime's log, warnings, dumps and traces carry it")
    if context.cpu_fp16 and choice.provider == "cpu":
        request.unsupported("cpu_fp16", "its CPU provider has no switch to compute in fp16")
    device = configure_device(request, choice)
    run_defaults = _run_defaults(request, choice)
    raw = pass_through(request, "raw", options.raw)
    # An optimised copy is made with the default settings, and suits the CPU provider alone.
    usual = not raw and options.graph_optimization_level == "all"
    usual &= options.execution_mode == "sequential"
    return Settings(
        prepare={
            "older": request.runtime["older"],
            "fuse_norms": options.fuse_norms,
            "fast_math": _allows_inexact_integers(request, choice),
            "locations": real_locations(request.model),  # A changed copy depends on them.
            "libraries": list(libraries),
            "library_builds": libraries,
            "optimise": usual,
            "profiled": _times_nodes(request, choice),
            "device": device and device.prepare,
        },
        open={
            "libraries": list(libraries),
            "threads": request.threads,
            "entries": _threads(request) | raw,
            "level": options.graph_optimization_level,
            "verbose": _verbose(request),
            "name": context.name,
            "arena": not request.took_effect("allocator"),
            "parallel_threads": _parallel_threads(request),
            "run": run_defaults,
            "device": device and device.open,
        },
        delegated=choice.provider != "cpu",
    )
