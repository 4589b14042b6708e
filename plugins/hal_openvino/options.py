"""From a Context to OpenVINO's properties."""

import os
from typing import Any, ClassVar

from pydantic import Field

from hal.plugin import (
    BackendOptions,
    Request,
    Settings,
    WithNativeKeys,
    allowed_cores,
    hookimpl,
    int8_sums_saturate,
    kind_of,
)

_QUANTISING = {"QLinearConv", "QLinearMatMul", "QuantizeLinear"}


class OpenVinoOptions(WithNativeKeys, BackendOptions):
    tables = ("properties",)
    set_by_hal: ClassVar = {
        "INFERENCE_PRECISION_HINT": "fast_math, cpu_fp16 or gpu_fp16",
        **dict.fromkeys(("INFERENCE_NUM_THREADS", "ENABLE_HYPER_THREADING"), "threads"),
        "ENABLE_CPU_PINNING": "bind_mode or cores",
        "NUM_STREAMS": "streams",
        "PERF_COUNT": "profiling",
        "DEVICE_ID": "devices",
        "NPU_TURBO": "npu_frequency",
        **dict.fromkeys(("CACHE_DIR", "CACHE_PATH"), "cache_dir"),
    }

    static_shapes: bool = False
    """Compile for each set of input shapes, keeping a few. Quicker, if the same ones recur."""

    properties: dict[str, Any] = Field(default_factory=dict)
    """Further properties to compile the model with, by native name, such as PERFORMANCE_HINT."""


def _saturates(kind: str) -> bool:
    """Whether its int8 kernels add in 16 bits. The variables can keep it from using VNNI."""
    held_back = os.environ.keys() & {"ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "OV_CPU_MAX_ISA"}
    return kind == "cpu" and (bool(held_back) or int8_sums_saturate())


def _precision(request: Request, kind: str) -> str:
    context, types = request.context, request.runtime["hardware"][request.device]["types"]
    if kind == "npu":
        say = request.applied if context.fast_math else request.unsupported
        say("fast_math", "the NPU computes in fp16, whatever is asked", True)
        return "f16"
    switch, device = f"{kind}_fp16", kind.upper()
    no_fp16 = None if "FP16" in types else f"this {device} has no fp16 arithmetic"
    if request.apply_unless(switch, no_fp16):
        request.if_set(request.unsupported, fast_math=f"{switch} decides the precision")
        return "f16"
    if _saturates(kind) and not _QUANTISING.isdisjoint(request.model.description.operators):
        request.if_set(request.applied, fast_math="8-bit products may saturate in 16 bits")
        return "f32"
    no_bf16 = None if kind == "cpu" and "BF16" in types else f"it has no bf16 on this {device}"
    return "bf16" if request.apply_unless("fast_math", no_bf16, "it computes in bf16") else "f32"


def _cpu(request: Request) -> dict[str, Any]:
    threads = min(request.threads, len(request.cores or allowed_cores()))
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


def _accelerator(request: Request, kind: str) -> dict[str, Any]:
    request.unsupported("threads", f"every node runs on the {kind.upper()}")
    request.if_set(request.emulated, vendor="it chooses among the devices by their names")
    if kind == "gpu":
        return {"NUM_STREAMS": 1, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    config: dict[str, Any] = {"LOG_LEVEL": "LOG_INFO"} if request.context.verbose else {}
    has_turbo = "NPU_TURBO" in request.runtime["hardware"][request.device]["properties"]
    obstacle = None if has_turbo else "this NPU's driver has no turbo mode"
    if request.context.npu_frequency != 4:
        obstacle = "its only level is 4, the turbo mode"
    if request.apply_unless("npu_frequency", obstacle, "the NPU is in turbo mode"):
        config["NPU_TURBO"] = "YES"
    return config


def _properties(request: Request, device: str) -> dict[str, str]:
    """Checked now, since a network may be compiled only in a run, or fall back if it fails."""
    texts = {
        name: ("NO", "YES")[value] if isinstance(value, bool) else str(value)
        for name, value in request.options.properties.items()
    }
    if texts:
        request.call("check_properties", device=device, properties=texts)
        request.applied("properties")
    return texts


@hookimpl
def hal_configure(request: Request) -> Settings:
    context, kind = request.context, kind_of(request.device)
    device = request.runtime["hardware"][request.device]["native"]
    precision = _precision(request, kind)
    config = _cpu(request) if kind == "cpu" else _accelerator(request, kind)
    config |= {"INFERENCE_PRECISION_HINT": precision, "PERF_COUNT": context.profiling}
    config |= _properties(request, device)
    static = request.options.static_shapes or kind == "npu"  # Its compiler needs fixed shapes.
    request.emulated("static_shapes", "if set, a network is prepared for each shape", static)
    request.if_set(request.applied, profiling="nodes that it fuses are timed as one")
    request.if_set(
        request.emulated,
        allocator="buffers are freed, and after a large run it compiles anew",
        verbose="it has next to no log, so its choice of kernels is shown",
    )
    if not request.isolated:
        shared = "its threads serve the whole process: use a worker"
        request.if_set(request.unsupported, bind_mode=shared, cores=shared)
    careful = _saturates(kind) and not (context.fast_math and precision == "f32")
    return Settings(
        {"fp16": precision == "f16", "avoid_saturation": careful},
        {
            "device": device,
            "config": config,
            "release": context.allocator == "system",
            "verbose": context.verbose,
            # A CPU compiles quickly. What is read from the cache lacks the names of the nodes.
            "cache": kind != "cpu" and not (context.profiling or context.verbose),
        },
        compiles_at_run=True,
        static_shapes=static,
    )
