"""The native options of the providers that come in vendors' builds, or as other plugins."""

from typing import Any

from hal.plugin import Request, kind_of
from hal_onnxruntime.providers import Choice

Native = dict[str, Any]
_COMPUTE_UNITS = {"cpu": "CPUOnly", "gpu": "CPUAndGPU", "npu": "CPUAndNeuralEngine"}
_NUMBERED = ("cann", "dml", "migraphx", "nvtensorrtrtx", "rocm")


def _wants_fp16(request: Request, choice: Choice) -> bool:
    switch = {"gpu": "gpu_fp16", "npu": "fast_math"}.get(kind_of(choice.device))
    if switch and request.is_set(switch):
        request.applied(switch, f"{choice.provider} computes in fp16")
        return True
    return False


def _coreml(request: Request, choice: Choice) -> Native:
    units = _COMPUTE_UNITS[kind_of(choice.device)]
    if choice.device == "npu" and "gpu" in map(kind_of, request.context.devices):
        units = "ALL"
    # Only an ML Program keeps the model's types. Off the CPU, the older format computes in fp16.
    form = "NeuralNetwork" if _wants_fp16(request, choice) else "MLProgram"
    decided = "fast_math" in request.context.given() or request.options.provider_options
    if choice.device == "npu" and not decided:
        request.warn(
            "the Neural Engine has only fp16, so CoreML keeps float32 nodes off it: set "
            "fast_math=True to run them there"
        )
    return {"MLComputeUnits": units, "ModelFormat": form}


def _openvino(request: Request, choice: Choice) -> Native:
    device = choice.device.upper().replace(":", ".")
    precision = "FP16" if _wants_fp16(request, choice) or device.startswith("NPU") else "FP32"
    native = {"device_type": device, "precision": precision}
    if "_FP" in str(request.options.provider_options.get("device_type")):
        del native["precision"]  # As in GPU_FP16. The provider refuses to be told twice.
    return native | {"num_of_threads": request.threads} if device == "CPU" else native


def _cann(request: Request, choice: Choice) -> Native:
    fast = request.context.fast_math
    request.if_set(request.applied, fast_math="the NPU computes in mixed precision")
    return {"precision_mode": "allow_mix_precision" if fast else "must_keep_origin_dtype"}


def _directml(request: Request, choice: Choice) -> Native:
    request.if_set(request.unsupported, execution_mode="DirectML runs nodes one at a time")
    return {}


_TRANSLATORS = {"cann": _cann, "coreml": _coreml, "dml": _directml, "openvino": _openvino}


def default_options(request: Request, choice: Choice) -> Native:
    """`provider_options` replace these."""
    names = ("fast_math", "cpu_fp16", "gpu_fp16", "npu_frequency")
    reason = f"for {choice.provider}, set it through provider_options"
    request.if_set(request.unsupported, **dict.fromkeys(names, reason))
    native: Native = {"device_id": choice.index} if choice.provider in _NUMBERED else {}
    if translate := _TRANSLATORS.get(choice.provider):
        native |= translate(request, choice)
    return native


def computes_in_fp16(native: Native) -> bool:
    if native.get("ModelFormat") == "NeuralNetwork":
        return bool(native["MLComputeUnits"] != "CPUOnly")
    precision = native.get("precision") or str(native.get("device_type")).rpartition("_")[2]
    return precision == "FP16" or native.get("precision_mode") in (
        "allow_mix_precision",
        "allow_fp32_to_fp16",
        "force_fp16",
    )
