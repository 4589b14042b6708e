"""The Context in Arm NN's terms, with a report on each option."""

import os
from collections.abc import Mapping
from typing import Any

from hal.plugin import ContextError, Request, Settings
from hal_armnn import cl_tuning
from hal_armnn.compute import SLOW, preferences, report_preferences

_MAX_THREADS = 64  # CpuAcc ignores a larger number without a word.
_NO_TUNER = "hal reaches the OpenCL tuner only in Arm NN 23.08 with the Compute Library 24.11"
_IN_PLACE = ("enable_import", "enable_export")
_FOR_GPU = ("gpu_profiling", "cached_network_file", "save_cached_network")


def _threads(request: Request, compute: list[str]) -> int:
    accelerated = "CpuAcc" in compute and compute[0] != "CpuRef"
    threads = min(request.threads, _MAX_THREADS if accelerated else 1)
    limit = f"{SLOW}, with one thread" if "CpuRef" in compute else "only CpuAcc has threads"
    if accelerated:
        limit = f"CpuAcc takes at most {_MAX_THREADS}"
    if threads < request.threads and "threads" in request.sources:
        request.unsupported("threads", limit, threads)
    elif accelerated and not request.isolated:
        request.applied("threads", "for the whole process, until another model sets it", threads)
    else:
        request.applied("threads", "" if accelerated else limit, threads)
    return threads


def _fp16_obstacle(request: Request, backend: str) -> str | None:
    if backend == "CpuAcc" and not request.runtime["fp16_instructions"]:
        return "this CPU has no fp16 instructions"
    if backend == "GpuAcc" and not request.runtime["gpu_fp16_kernels"]:
        return "this GPU's OpenCL driver has no fp16"
    if request.model.format == "tflite":
        from hal_armnn.tflite_models import computes_in_float

        if not computes_in_float(request.model):
            return "the model doesn't compute in float32"
    return None


def _fp16(request: Request, backend: str) -> bool:
    field = f"{request.device}_fp16"
    asked = {field: getattr(request.context, field), "fp16": request.options.fp16}
    if not (names := [name for name, on in asked.items() if on]):
        return False
    obstacle = _fp16_obstacle(request, backend)
    how = "float layers" if request.model.format == "tflite" else "convolutions and matrix products"
    how += " use fp16"
    if backend == "CpuRef" or (backend == "CpuAcc" and not request.runtime["fp16_kernels"]):
        how += f", which this build of {backend} only imitates by rounding, so it gains no speed"
    for name in names:
        request.apply_unless(name, obstacle, how)
    return not obstacle


def _fast_math(request: Request, backend: str, fp16: bool) -> bool:
    if not request.context.fast_math:
        return False
    facts = request.runtime
    if backend == "CpuRef":
        request.unsupported("fast_math", "CpuRef takes no shortcuts")
    elif backend == "CpuAcc" and facts["fp32_shortcuts"]:
        request.applied("fast_math", "products and convolutions may use bf16")
    elif backend == "GpuAcc" or (fp16 and facts["fp16_kernels"]):
        request.applied("fast_math", "more convolutions may use Winograd's method")
    else:
        request.unsupported("fast_math", "CpuAcc has no bf16 kernels for this CPU in this build")
    return request.took_effect("fast_math")


def _cached_network(request: Request) -> dict[str, Any] | None:
    path, save = request.options.cached_network_file, request.options.save_cached_network
    if path is None:
        request.if_set(request.unsupported, save_cached_network="it needs cached_network_file")
        return None
    path = path.expanduser().absolute()
    if save and (path.is_dir() or not os.access(path.parent, os.W_OK)):
        raise ContextError(f"cached_network_file can't be written at {path}")
    if not save and not path.is_file():
        raise ContextError(f"cached_network_file {path} is missing: set save_cached_network once")
    request.applied("cached_network_file", f"GpuAcc {'writes' if save else 'reads'} it at load")
    if save:
        request.applied("save_cached_network")
    return {"path": str(path), "save": save}


def _gpu_settings(request: Request, compute: list[str]) -> dict[str, Any]:
    if "GpuAcc" not in compute:
        reason = "it is for GpuAcc, which this session doesn't use"
        request.if_set(request.unsupported, **dict.fromkeys(_FOR_GPU, reason))
        tuner = cl_tuning.settings(request, reason)
        return {"gpu_profiling": False, "cached_network": None, "tuner": tuner}
    # Without OpenCL's clock, a profile would show only how long each kernel took to queue.
    timed = request.options.gpu_profiling or request.context.profiling
    request.if_set(request.applied, gpu_profiling="OpenCL times each kernel, for `profiling`")
    obstacle = None if request.runtime.get("gpu_tuner") else _NO_TUNER
    tuner = cl_tuning.settings(request, obstacle)
    return {"gpu_profiling": timed, "cached_network": _cached_network(request), "tuner": tuner}


def _log(request: Request) -> bool:
    """Whether Arm NN's own log is on."""
    shown = "the optimiser's messages, each layer's backend and each run's time"
    if request.runtime.get("log"):
        request.if_set(request.applied, verbose=f"Arm NN's log, with {shown}")
        return request.context.verbose
    request.if_set(request.emulated, verbose=f"this build's log is out of reach: it shows {shown}")
    return False


def _in_place(request: Request) -> list[str]:
    request.if_set(request.applied, **dict.fromkeys(_IN_PLACE, ""))
    return list(filter(request.is_set, _IN_PLACE))


def report_in_place(request: Request, info: Mapping[str, Any]) -> None:
    for name, reason in info["not_in_place"].items():
        request.unsupported(name, reason)


def _check_caller_only_options(request: Request) -> None:
    for name in ("fp16", "save_cached_network"):
        source = request.sources.get(f"{request.backend}.{name}", "caller")
        if source != "caller" and request.is_set(name):
            raise ContextError(f"only the caller can set {name}, and this came from the {source}")


def configure(request: Request) -> Settings:
    _check_caller_only_options(request)
    compute = preferences(request)
    report_preferences(request)
    request.if_set(request.applied, profiling="Arm NN's profiler times the layers of each node")
    request.if_set(request.emulated, allocator="Arm NN frees its working memory after each run")
    fp16 = _fp16(request, compute[0])
    fast = {"FastMathEnabled": _fast_math(request, compute[0], fp16)}
    options = {"GpuAcc": fast, "CpuAcc": fast | {"NumberOfThreads": _threads(request, compute)}}
    return Settings(
        reference_kernels=compute[0] == "CpuRef",
        prepare={"fp16": fp16},
        open={
            "compute": compute,
            "backend_options": {name: options[name] for name in options if name in compute},
            **_gpu_settings(request, compute),
            "in_place": _in_place(request),
            "verbose": request.context.verbose,
            "log": _log(request),
            "profiling": request.context.profiling,
            "free_memory": request.context.allocator == "system",
        },
    )
