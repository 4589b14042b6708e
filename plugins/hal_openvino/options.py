"""From a Context to OpenVINO's properties."""

import os
import sys
from typing import Any

from hal.plugin import BackendOptions, Request, Settings, int8_sums_saturate, kind_of

_QUANTISING = {"QLinearConv", "QLinearMatMul", "QuantizeLinear"}


class OpenVinoOptions(BackendOptions):
    static_shapes: bool = False
    """Compile for each set of input shapes, keeping a few. Quicker, if the same ones recur."""


def _saturates(kind: str) -> bool:
    """Whether its int8 kernels add in 16 bits. The variables can keep it from using VNNI."""
    held_back = os.environ.keys() & {"ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "OV_CPU_MAX_ISA"}
    return kind == "cpu" and (bool(held_back) or int8_sums_saturate())


def _is_quantised(request: Request) -> bool:
    return not _QUANTISING.isdisjoint(request.model.description.operators)


def _precision(request: Request, kind: str) -> str:
    context, types = request.context, request.runtime["hardware"][request.device]["types"]
    if kind == "npu":
        say = request.applied if context.fast_math else request.unsupported
        say("fast_math", "the NPU computes in fp16, whatever is asked", True)
        return "f16"
    precision, switch = "f32", f"{kind}_fp16"
    if getattr(context, switch) and "FP16" in types:
        request.applied(switch)
        precision = "f16"
    elif getattr(context, switch):
        request.unsupported(switch, f"this {kind.upper()} has no fp16 arithmetic")
    if context.fast_math and precision == "f16":
        request.unsupported("fast_math", f"{switch} decides the precision")
    elif context.fast_math and _saturates(kind) and _is_quantised(request):
        request.applied("fast_math", "products of 8-bit numbers may saturate in 16 bits")
    elif context.fast_math and kind == "cpu" and "BF16" in types:
        request.applied("fast_math", "it computes in bf16")
        precision = "bf16"
    elif context.fast_math:
        request.unsupported("fast_math", f"it has no bf16 arithmetic on this {kind.upper()}")
    return precision


def _cpu(request: Request) -> dict[str, Any]:
    usable = os.cpu_count() or 1
    if sys.platform == "linux":
        usable = len(os.sched_getaffinity(0))
    threads = min(request.threads, len(request.cores or ()) or usable)
    request.applied("threads", "at most one for each core", threads)
    return {
        "INFERENCE_NUM_THREADS": threads,
        # A stream of one thread swallows a run's errors, and gives the results of the run before.
        "NUM_STREAMS": int(threads > 1),
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "KV_CACHE_PRECISION": "f32",
        "CPU_RUNTIME_CACHE_CAPACITY": "256",  # Or it keeps kernels for 5,000 shapes.
    }


def _gpu(request: Request) -> dict[str, Any]:
    request.unsupported("threads", "every node runs on the GPU")
    return {"NUM_STREAMS": 1, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def _npu(request: Request) -> dict[str, Any]:
    request.unsupported("threads", "every node runs on the NPU")
    if request.context.npu_frequency:
        request.unsupported("npu_frequency", "OpenVINO has no levels for the NPU's clock")
    return {"LOG_LEVEL": "LOG_INFO"} if request.context.verbose else {}


def _report_unmentioned(request: Request, kind: str) -> None:
    context = request.context
    for name in ("bind_mode", "cores"):
        if getattr(context, name) and not request.isolated:
            request.unsupported(name, "its threads serve the whole process: use a worker")
    if context.vendor and kind != "cpu":
        request.emulated("vendor", "it chooses among the devices by their names")
    if context.allocator == "system":
        request.emulated("allocator", "buffers are freed, and after a large run it compiles anew")
    if context.profiling:
        request.applied("profiling", "nodes that it fuses are timed as one")
    if context.verbose:
        request.emulated("verbose", "it has next to no log, so its choice of kernels is shown")


def configure(request: Request) -> Settings:
    context, kind = request.context, kind_of(request.device)
    precision = _precision(request, kind)
    config = {"cpu": _cpu, "gpu": _gpu, "npu": _npu}[kind](request)
    config |= {"INFERENCE_PRECISION_HINT": precision, "PERF_COUNT": context.profiling}
    static = request.options.static_shapes or kind == "npu"  # Its compiler needs fixed shapes.
    request.emulated("static_shapes", "if set, a network is prepared for each shape", static)
    _report_unmentioned(request, kind)
    careful = _saturates(kind) and not (context.fast_math and precision == "f32")
    return Settings(
        {"static_shapes": static, "fp16": precision == "f16", "avoid_saturation": careful},
        {
            "device": request.runtime["hardware"][request.device]["native"],
            "config": config,
            "frugal": context.allocator == "system",
            "verbose": context.verbose,
        },
        compiles_at_run=True,
    )
