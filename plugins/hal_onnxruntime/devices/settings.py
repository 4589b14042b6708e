"""Each provider's native options, with a report on each of hal's."""

import os
from collections.abc import Callable
from typing import Any

from hal.plugin import ContextError, Request, Settings, kind_of
from hal_onnxruntime.devices import vendors
from hal_onnxruntime.native_keys import as_text
from hal_onnxruntime.options import TENSORRT_OPTIONS
from hal_onnxruntime.providers import Choice, why_passed_over
from hal_onnxruntime.run_settings import pass_through

CUDA = "CUDAExecutionProvider"
CACHES = {
    "trt_engine_cache_path": "trt_engine_cache_enable",
    "trt_timing_cache_path": "trt_timing_cache_enable",
}
_PERFORMANCE_MODES = {1: "power_saver", 2: "balanced", 3: "high_performance", 4: "burst"}
_NVIDIA = ("cuda", "trt")
# The providers that each option is for.
_USERS = {
    **dict.fromkeys(TENSORRT_OPTIONS, ("trt",)),
    **dict.fromkeys(("cudnn_conv_algo_search", "tunable_ops", "tune_ops"), _NVIDIA),
    "prefer_nhwc": (*_NVIDIA, "webgpu"),
    "graph_capture": ("cuda", "webgpu"),
}
Chain = dict[str, dict[str, Any]]
"""Native options by provider, in the order in which they are offered the nodes."""


def _cuda(request: Request, choice: Choice) -> Chain:
    options, fast = request.options, request.context.fast_math
    has_results = any(result.get("ep") == CUDA for result in request.tuning_results)
    tunable = options.tune_ops or has_results
    tunable = options.tunable_ops if "tunable_ops" in options.given() else tunable
    request.applied("fast_math", "TF32 is on" if fast else "TF32 is off")
    request.applied("tunable_ops", value=tunable)
    request.applied("prefer_nhwc", value=bool(options.prefer_nhwc))
    if options.tune_ops and not tunable:
        request.unsupported("tune_ops", "tunable_ops is off")
    native = {
        "device_id": choice.index,
        "use_tf32": fast,
        "cudnn_conv_algo_search": options.cudnn_conv_algo_search.upper(),
        "prefer_nhwc": bool(options.prefer_nhwc),
        "tunable_op_enable": tunable,
        "tunable_op_tuning_enable": options.tune_ops and tunable,
    }
    return {CUDA: native}


def _tensorrt(request: Request, choice: Choice) -> Chain:
    context, options = request.context, request.options
    native = {name: getattr(options, name) for name in TENSORRT_OPTIONS if name not in CACHES}
    if options.trt_fp16_enable is None:
        native["trt_fp16_enable"] = context.gpu_fp16
    if native["trt_fp16_enable"]:
        request.applied("gpu_fp16", "TensorRT picks the layers that compute in fp16", True)
    elif context.gpu_fp16:
        request.unsupported("gpu_fp16", "trt_fp16_enable is off")
    request.applied("trt_fp16_enable", value=native["trt_fp16_enable"])
    for path, switch in CACHES.items():
        if getattr(options, path) and not native[switch]:
            request.unsupported(path, f"{switch} is off")
    return {choice.native: {"device_id": choice.index, **native}, **_cuda(request, choice)}


def _webgpu(request: Request, choice: Choice) -> Chain:
    native: dict[str, Any] = {"enableMatmulFp32Accumulation": not request.context.fast_math}
    if choice.index:
        native["adapterIndex"] = choice.index
    nhwc = request.options.prefer_nhwc is not False
    native["preferredLayout"] = "NHWC" if nhwc else "NCHW"
    request.applied("prefer_nhwc", value=nhwc)
    if request.context.fast_math and request.context.gpu_fp16:
        request.applied("fast_math", "the sums in fp16 products are kept in fp16 too")
    elif request.context.fast_math:
        request.unsupported("fast_math", "WebGPU takes no shortcuts in fp32")
    return {choice.native: native}


def _qnn_is_a_chip(request: Request, choice: Choice) -> bool:
    """The emulator computes in fp32, unless it is told to be one particular chip."""
    is_chip = not choice.emulated or "soc_model" in request.options.provider_options
    return choice.provider == "qnn" and is_chip


def _qnn(request: Request, choice: Choice) -> Chain:
    context, fp16 = request.context, _qnn_is_a_chip(request, choice)
    native: dict[str, Any] = {"enable_htp_fp16_precision": context.fast_math and fp16}
    if context.npu_frequency:
        native["htp_performance_mode"] = mode = _PERFORMANCE_MODES[context.npu_frequency]
        request.applied("npu_frequency", f"QNN's performance mode is {mode}")
    if not fp16:
        request.if_set(request.unsupported, fast_math="the emulator computes in fp32")
    return {choice.native: native}


def _vendors(request: Request, choice: Choice) -> Chain:
    return {choice.native: vendors.default_options(request, choice)}


def _report_npu_fp16(request: Request, choice: Choice) -> None:
    """Asking for the NPU is enough to run there, but its lower precision is never silent."""
    fact = f"{choice.provider}'s NPU computes floats in fp16"
    if request.context.fast_math:
        request.applied("fast_math", fact)
        return
    request.unsupported("fast_math", f"{fact}, whatever is asked", True)
    if "fast_math" not in request.context.given() and not request.model.description.quantises:
        request.warn(f"{fact}: set fast_math=True to accept that")


_TRANSLATORS: dict[str, Callable[[Request, Choice], Chain]] = {
    "cuda": _cuda,
    "trt": _tensorrt,
    "webgpu": _webgpu,
    "qnn": _qnn,
}


def _report_choice(request: Request, choice: Choice) -> None:
    context, options = request.context, request.options
    if options.provider in (None, choice.provider):
        request.applied("provider", choice.hardware, choice.provider)
    else:
        reason = why_passed_over(options.provider, request.runtime)
        request.unsupported("provider", reason, choice.provider)
    for name, value in (("vendor", context.vendor), ("device_id", options.device_id)):
        if value is not None and choice.device == "cpu":
            request.unsupported(name, "it chooses among GPUs and NPUs, and this session uses none")
        elif name == "device_id" and value not in (None, choice.index):
            request.unsupported(name, f"devices name {choice.device}", choice.index)
        elif value is not None:
            request.applied(name)
    given = options.given()
    for name, users in _USERS.items():
        if choice.provider in users:
            request.applied(name)
        elif name in given and (given[name] or type(options).model_fields[name].default):
            reason = f"it is for {' and '.join(users)}, and the provider is {choice.provider}"
            request.unsupported(name, reason)


def _configure_cpu(request: Request) -> None:
    request.if_set(request.unsupported, fast_math="its CPU provider takes no such shortcuts")
    request.if_set(request.unsupported, provider_options="the CPU provider has none")
    if request.tuning_results:
        request.unsupported("tuning_results", "the CPU provider has no tunable operators", 0)


def _fp16(request: Request, choice: Choice, native: dict[str, Any]) -> str | None:
    """Who puts the model into fp16: the `provider`, or we in the `graph`."""
    halves = native.get("trt_fp16_enable") or vendors.computes_in_fp16(native)
    if halves or _qnn_is_a_chip(request, choice):
        return "provider"
    if request.context.gpu_fp16 and choice.provider in ("cuda", "webgpu"):
        request.applied("gpu_fp16")
        return "graph"
    return None


def configure_device(request: Request, choice: Choice) -> Settings | None:
    """None for the CPU's own provider."""
    context, options = request.context, request.options
    _report_choice(request, choice)
    if choice.provider == "cpu":
        _configure_cpu(request)
        return None
    chain = _TRANSLATORS.get(choice.provider, _vendors)(request, choice)
    own = chain[choice.native]
    defaults = {key: as_text(key, value) for key, value in own.items()}
    reserved = {*own, *CACHES} if choice.provider in _TRANSLATORS else set()
    if taken := sorted(options.provider_options.keys() & reserved):
        raise ContextError(f"provider_options can't have {taken[0]!r}: hal's own options set it")
    own |= pass_through(request, "provider_options", options.provider_options)
    fp16 = _fp16(request, choice, own)
    if fp16 == "provider" and kind_of(choice.device) == "npu":
        _report_npu_fp16(request, choice)
    texts = [[name, {k: as_text(k, v) for k, v in items.items()}] for name, items in chain.items()]
    caches = {
        path: getattr(options, path) and os.fspath(getattr(options, path))
        for path, switch in CACHES.items()
        if choice.provider == "trt" and own[switch]
    }
    # TensorRT names an engine after the graph alone, so all else that it depends on is here.
    built_for = [own, context.fast_math, choice.hardware, options.raw] if caches else None
    capture = request.took_effect(f"{request.backend}.graph_capture")
    return Settings(
        prepare={
            "provider": choice.provider,
            "fp16": fp16,
            "capture": capture and choice.provider == "webgpu",
            "engines_for": built_for,
        },
        open={
            "chain": texts,
            "defaults": defaults,
            "kind": kind_of(choice.device),
            "index": choice.index,
            "named": options.provider is not None,
            "tf32": context.fast_math,
            "capture": capture,
            "tuning_results": [dict(result) for result in request.tuning_results],
            "caches": caches,
        },
    )
