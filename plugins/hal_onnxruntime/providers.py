"""Which provider, on which device, a Context and the backend's options come to."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hal.plugin import BackendUnavailableError, Context, kind_of
from hal_onnxruntime.options import OnnxRuntimeOptions, short_name

_BUILD = "`pip uninstall -y onnxruntime && pip install onnxruntime-{}`"
_GPU_BUILD = _BUILD.format("gpu")
_USUAL = ("cuda", "webgpu", "qnn")
# The kind of device, the vendor if it has only one, and how to get it.
_KNOWN = {
    "cuda": ("gpu", "nvidia", _GPU_BUILD),
    "trt": ("gpu", "nvidia", _GPU_BUILD),
    "webgpu": ("gpu", None, "`pip install onnxruntime-ep-webgpu`"),
    "migraphx": ("gpu", "amd", _BUILD.format("migraphx")),
    "dml": ("gpu", None, _BUILD.format("directml")),
    "openvino": ("gpu", "intel", _BUILD.format("openvino")),
    "cann": ("npu", "huawei", _BUILD.format("cann")),
    "qnn": ("npu", "qualcomm", "`pip install onnxruntime-qnn`"),
}


@dataclass(frozen=True)
class Choice:
    provider: str
    """Its short name."""
    native: str
    """The runtime's name for it."""
    device: str
    index: int
    hardware: str
    emulated: bool


def _number(offer: Mapping[str, Any], device: str, options: Any) -> int:
    """The device's, if the caller gave one. Only some providers' devices can be counted."""
    native = "" if offer["counted"] else options.provider_options.get("device_id", "")
    numbers = (device.partition(":")[2], options.device_id, native, offer["index"])
    return next(int(number) for number in numbers if str(number).isdecimal())


def _serves(offer: Mapping[str, Any], device: str, vendor: str | None, options: Any) -> bool:
    provider = short_name(offer["provider"])
    if offer["kind"] != kind_of(device):
        return False
    if offer["kind"] == "cpu":
        return provider in (options.provider, "cpu")
    return (
        (provider == options.provider if options.provider else offer["automatic"])
        and (not offer["counted"] or _number(offer, device, options) == offer["index"])
        and vendor in (None, offer["vendor"])
    )


def _chosen_natively(native: Mapping[str, str]) -> list[str]:
    """The devices that CoreML's or OpenVINO's own options name."""
    units = {"CPUOnly": "CPU", "CPUAndGPU": "GPU", "CPUAndNeuralEngine": "NPU", "ALL": "NPU GPU"}
    text = units.get(native.get("MLComputeUnits", ""), native.get("device_type", ""))
    return [x.lower().replace(".", ":") for x in re.findall(r"CPU|[GN]PU(?:\.[0-9]{1,4})?", text)]


def _wanted(context: Context, options: Any, runtime: Mapping[str, Any]) -> list[str]:
    """Naming a provider asks for its kind of device, unless `devices` say otherwise."""
    named, listed = options.provider, "devices" in context.given()
    if native := _chosen_natively(options.provider_options):
        return [x for x in native if not listed or {x, kind_of(x)} & {*context.devices}]
    if named is None or listed:
        return list(context.devices)
    return [x["kind"] for x in runtime["offers"] if short_name(x["provider"]) == named]


def _present(offer: Mapping[str, Any]) -> str:
    provider = short_name(offer["provider"])
    where = f"{provider} on {offer['kind']}:{offer['index']}".removesuffix(":0")
    where = where.removesuffix(" on cpu")
    details = [offer["vendor"], offer["hardware"], "" if offer["automatic"] else "only by name"]
    return f"{where} ({', '.join(filter(None, details))})".removesuffix(" ()")


def _unavailable(context: Context, options: Any, runtime: Mapping[str, Any]) -> Exception:
    named, listed = options.provider, "devices" in context.given()
    offers = runtime["offers"]
    shown = [x for x in offers if named or x["automatic"] or x["kind"] != "cpu"]
    wish = [
        " or ".join(context.devices) if listed else "device",
        f"number {options.device_id}" * (options.device_id is not None),
        f"from {context.vendor}" * bool(context.vendor),
        f"for the provider {named}" * bool(named),
    ]
    kinds = set(map(kind_of, context.devices))
    fixes = [
        f"For {provider}, run {command}"
        for provider, (kind, vendor, command) in _KNOWN.items()
        if provider not in map(short_name, runtime["providers"])
        and (provider == named if named else kind in kinds and provider != "trt")
        and (named or provider in _USUAL or (vendor and vendor == context.vendor))
        and (vendor is None or context.vendor in (None, vendor))
        and not (command == _GPU_BUILD and runtime["problems"])
    ]
    if any(not x["automatic"] and x["kind"] in kinds - {"cpu"} for x in offers) and not named:
        fixes.append("To name one, set the option `provider`")
    if listed and "cpu" not in kinds:
        stand_in = [*context.devices, "cpu"]
        fixes.append(f"To let the CPU stand in, list it too, as in devices={stand_in}")
    lack = f"onnxruntime has no {' '.join(filter(None, wish))} here"
    present = f"{lack}, only {', '.join(map(_present, shown))}"
    return BackendUnavailableError(". ".join([present, *runtime["problems"], *fixes]))


def choose(context: Context, options: OnnxRuntimeOptions, runtime: Mapping[str, Any]) -> Choice:
    """`runtime` is what the driver's `probe` returned."""
    offers = sorted(runtime["offers"], key=lambda x: short_name(x["provider"]) != options.provider)
    for device in _wanted(context, options, runtime):
        for offer in offers:
            if _serves(offer, device, context.vendor, options):
                native, index = offer["provider"], _number(offer, device, options)
                index *= offer["kind"] != "cpu"
                spelt = f"{offer['kind']}:{index}" if index else device
                facts = (offer["hardware"], offer["emulated"])
                return Choice(short_name(native), native, spelt, index, *facts)
    raise _unavailable(context, options, runtime)
