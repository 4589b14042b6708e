"""What the driver needs to open a model on a device, and the report of how that went."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hal.plugin import Request
from hal_onnxruntime.providers import Choice, choose

GRAPH = "device.onnx"
_CPU = "CPUExecutionProvider"


def arguments(
    source: Callable[[Path], dict[str, Any]],
    folder: Path,
    prepared: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> dict[str, Any]:
    device = dict(settings["device"])
    (name, native), *others = device["chain"]
    # Engines are for one model, and timings for all. A folder that is kept is in hal's cache.
    shared = folder.parent if prepared["kept"] else folder
    folders: dict[str, str] = {}
    for option, root in device.pop("caches").items():
        if option == "trt_timing_cache_path":
            folders[option] = root or str(shared / "tensorrt-timings.hal-shared")
        else:
            folders[option] = str(Path(root, prepared["identity"]) if root else folder / "tensorrt")
    clamps = prepared["beyond_fp16"] and "trt_fp16_enable" in native
    late = folders | ({"trt_fp16_enable": "False"} if clamps else {})
    device |= {
        "chain": [[name, native | late], *others],
        "defaults": device["defaults"] | late,
        "folders": sorted(set(folders.values())),
        "capture": device["capture"] and not prepared["unrepeatable"],
        "names": prepared["names"],
    }
    return {**settings, "source": source(folder / GRAPH), "device": device}


def _place(request: Request, choice: Choice, prepared: Any, assigned: Mapping[str, str]) -> None:
    providers = dict(assigned)
    idle = all(provider == _CPU for provider in providers.values())
    # A node that was fused or folded away goes with the next one. Those come first here.
    for name, successor in prepared["successors"]:
        providers.setdefault(name, _CPU if idle else providers.get(successor, choice.native))
    for name, provider in providers.items():
        if provider == _CPU:
            request.place(name, "cpu", f"{choice.provider} left it to the CPU")
        elif provider != choice.native:
            request.place(name, choice.device, f"{choice.provider} left it to CUDA")
    if idle and assigned and "cpu" not in request.context.devices[1:]:
        hint = ": it needs fixed shapes" * (
            choice.provider == "qnn" and request.model.description.has_free_shapes
        )
        request.warn(f"{choice.provider} took none of the nodes, so all run on the CPU{hint}")


def _report_precision(request: Request, choice: Choice, prepared: Any, info: Any) -> None:
    if (weight := prepared["beyond_fp16"]) and choice.provider == "trt":
        reason = f"TensorRT would clamp {weight!r}, which is beyond fp16's range"
        for name in ("gpu_fp16", "trt_fp16_enable"):
            request.unsupported(name, reason, False)
    elif weight:
        request.warn(f"{weight!r} is beyond fp16's range, so {choice.provider} may clamp it")
    elif prepared["halved"]:
        request.applied("gpu_fp16", f"{prepared['halved']} of the nodes compute in fp16")
    elif prepared["halved"] is not None:
        reason = "the model has no float32 convolution or matrix product whose weights fit in fp16"
        request.unsupported("gpu_fp16", reason)
    if request.context.fast_math and info["tf32_barred"] and choice.provider in ("cuda", "trt"):
        reason = "NVIDIA_TF32_OVERRIDE is 0, as true fp32 on TensorRT needs: set isolate=True"
        request.unsupported("fast_math", reason)


def _report_tuning_results(request: Request, skipped: list[str]) -> None:
    loaded = skipped.count("")
    if loaded and not request.took_effect(f"{request.backend}.tunable_ops"):
        request.unsupported("tuning_results", "tunable_ops is off", 0)
    elif loaded < len(skipped):
        reasons = "; ".join(filter(None, skipped))
        request.unsupported("tuning_results", f"skipped: {reasons}", loaded)
    elif loaded:
        request.applied("tuning_results", value=loaded)


def report(request: Request, prepared: Mapping[str, Any], info: Mapping[str, Any]) -> None:
    choice = choose(request.context, request.options, request.runtime)
    hardware = info.get("hardware", choice.hardware)
    if info["assigned"] is None:
        hardware = f"{hardware}. This version doesn't say which nodes it leaves to the CPU"
    request.applied("provider", hardware.removeprefix(". "), choice.provider)
    if info.get("emulated", choice.emulated):
        reason = f"this is no hardware, but an emulator in software: {hardware}"
        request.emulated("devices", reason, [choice.device])
    if request.took_effect(f"{request.backend}.graph_capture"):
        unrepeatable = prepared["unrepeatable"]
        if reason := (unrepeatable and f"a replay can't repeat {unrepeatable}") or info["obstacle"]:
            request.unsupported("graph_capture", reason)
    _report_precision(request, choice, prepared, info)
    _report_tuning_results(request, info["skipped"])
    if info["assigned"] is not None:
        _place(request, choice, prepared, info["assigned"])
