"""The native options of the providers that come in vendors' builds, or as other plugins."""

from typing import Any

from hal.plugin import Request, kind_of
from hal_onnxruntime.providers import Choice

Native = dict[str, Any]
_COMPUTE_UNITS = {"cpu": "CPUOnly", "gpu": "CPUAndGPU", "npu": "CPUAndNeuralEngine"}
_NUMBERED = ("cann", "dml", "migraphx", "nvtensorrtrtx", "rocm")


def _wants_fp16(request: Request, choice: Choice) -> bool:
    """An NPU has nothing else."""
    kind = kind_of(choice.device)
    if kind == "gpu":
        request.if_set(request.applied, gpu_fp16=f"{choice.provider} computes in fp16")
    return kind == "npu" or (kind == "gpu" and request.context.gpu_fp16)


def _coreml(request: Request, choice: Choice) -> Native:
    units = _COMPUTE_UNITS[kind_of(choice.device)]
    if choice.device == "npu" and "gpu" in map(kind_of, request.context.devices):
        units = "ALL"
    # Only an ML Program keeps the model's types. Off the CPU, the older format computes in fp16.
    form = "NeuralNetwork" if _wants_fp16(request, choice) else "MLProgram"
    return {"MLComputeUnits": units, "ModelFormat": form}


def _openvino(request: Request, choice: Choice) -> Native:
    device = choice.device.upper().replace(":", ".")
    precision = "FP16" if _wants_fp16(request, choice) else "FP32"
    native = {"device_type": device, "precision": precision}
    return native | {"num_of_threads": request.threads} if device == "CPU" else native


def _cann(request: Request, choice: Choice) -> Native:
    fast = request.context.fast_math
    request.if_set(request.applied, fast_math="the NPU computes in mixed precision")
    return {"precision_mode": "allow_mix_precision" if fast else "must_keep_origin_dtype"}


def _directml(request: Request, choice: Choice) -> Native:
    request.if_set(request.unsupported, execution_mode="DirectML runs nodes one at a time")
    return {}


_TRANSLATORS = {"cann": _cann, "coreml": _coreml, "dml": _directml, "openvino": _openvino}


def native_options(request: Request, choice: Choice) -> Native:
    """Defaults only, which `provider_options` replace."""
    names = ("fast_math", "cpu_fp16", "gpu_fp16", "npu_frequency")
    reason = f"for {choice.provider}, set it through provider_options"
    request.if_set(request.unsupported, **dict.fromkeys(names, reason))
    native: Native = {"device_id": choice.index} if choice.provider in _NUMBERED else {}
    if translate := _TRANSLATORS.get(choice.provider):
        native |= translate(request, choice)
    return native | dict(request.options.provider_options)


def computes_in_fp16(native: Native) -> bool:
    if native.get("ModelFormat") == "NeuralNetwork":
        return bool(native["MLComputeUnits"] != "CPUOnly")
    return native.get("precision") == "FP16" or native.get("precision_mode") in (
        "allow_mix_precision",
        "allow_fp32_to_fp16",
        "force_fp16",
    )
