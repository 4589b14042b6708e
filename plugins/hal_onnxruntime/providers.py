"""Which provider, on which device, a Context and the backend's options come to."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hal.plugin import BackendUnavailableError, Context, kind_of
from hal_onnxruntime.options import OnnxRuntimeOptions, short_name

_USUAL = ("cuda", "webgpu", "qnn")
_PLUGINS = ("webgpu", "qnn")  # The other wheels each replace the runtime.
# The kind of device, the vendor if it has only one, and the wheel that has it.
_KNOWN = {
    "cuda": ("gpu", "nvidia", "onnxruntime-gpu"),
    "trt": ("gpu", "nvidia", "onnxruntime-gpu"),
    "webgpu": ("gpu", None, "onnxruntime-ep-webgpu"),
    "migraphx": ("gpu", "amd", "onnxruntime-migraphx"),
    "rocm": ("gpu", "amd", "onnxruntime-rocm"),
    "dml": ("gpu", None, "onnxruntime-directml"),
    "openvino": ("gpu", "intel", "onnxruntime-openvino"),
    "cann": ("npu", "huawei", "onnxruntime-cann"),
    "qnn": ("npu", "qualcomm", "onnxruntime-qnn"),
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
    asked = 0 if "device_type" in options.provider_options else options.device_id  # It overrules.
    numbers = (device.partition(":")[2], asked, native, offer["index"])
    return next(int(number) for number in numbers if str(number).isdecimal())


def _serves(offer: Mapping[str, Any], device: str, vendor: str | None, options: Any) -> bool:
    provider = short_name(offer["provider"])
    if offer["kind"] != kind_of(device):
        return False
    if offer["kind"] == "cpu":
        may_use_cpu = "cpu" in (_chosen_natively(options.provider_options) or ["cpu"])
        return provider == "cpu" or (provider == options.provider and may_use_cpu)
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
        agreed = [x for x in native if not listed or {x, kind_of(x)} & {*context.devices}]
        return [*agreed, "cpu"] if agreed and listed and "cpu" in context.devices else agreed
    if named is None or listed:
        return list(context.devices)
    kinds = [x["kind"] for x in runtime["offers"] if short_name(x["provider"]) == named]
    # These two choose among GPUs and NPUs, so they rule out the CPU of a provider that has those.
    if (options.device_id is not None or context.vendor) and (
        named in _KNOWN or {*kinds} - {"cpu"}
    ):
        return [kind for kind in kinds if kind != "cpu"]
    return kinds


def _present(offer: Mapping[str, Any]) -> str:
    provider = short_name(offer["provider"])
    where = f"{provider} on {offer['kind']}:{offer['index']}".removesuffix(":0")
    where = where.removesuffix(" on cpu")
    details = [offer["vendor"], offer["hardware"], "" if offer["automatic"] else "only by name"]
    return f"{where} ({', '.join(filter(None, details))})".removesuffix(" ()")


def _how_to_get(provider: str, runtime: Mapping[str, Any]) -> list[str]:
    """Nothing if it is there, or if one of the runtime's `problems` already gives the command."""
    import difflib

    installed = list(map(short_name, runtime["providers"]))
    if provider in installed:
        return []
    if provider == "coreml":
        return ["CoreML comes only with the runtime's wheel for macOS"]
    if provider not in _KNOWN:
        nearest = difflib.get_close_matches(provider, [*installed, *_KNOWN, "coreml"], n=1)
        return [f"The nearest name is {name}" for name in nearest]
    command = f"pip install {_KNOWN[provider][2]}"
    if any(command in problem for problem in runtime["problems"]):
        return []
    if provider not in _PLUGINS:
        builds = {_KNOWN[name][2] for name in installed if name in _KNOWN and name not in _PLUGINS}
        command = f"pip uninstall -y {' '.join(['onnxruntime', *sorted(builds)])} && {command}"
    return [f"For {provider}, run `{command}`"]


def why_passed_over(provider: str, runtime: Mapping[str, Any]) -> str:
    """For a provider that was named, when the CPU's is used instead."""
    if provider in map(short_name, runtime["providers"]):
        return f"{provider} has none of the devices listed, so the CPU stands in"
    absent = f"{provider} isn't installed, so the CPU stands in"
    return ". ".join([absent, *runtime["problems"], *_how_to_get(provider, runtime)])


def _unavailable(context: Context, options: Any, runtime: Mapping[str, Any]) -> Exception:
    named, listed = options.provider, "devices" in context.given()
    offers = runtime["offers"]
    shown = [x for x in offers if named or x["automatic"] or x["kind"] != "cpu"]
    devices = _chosen_natively(options.provider_options) or (context.devices if listed else ())
    wish = [
        " or ".join(devices) or "device",
        f"number {options.device_id}" * (options.device_id is not None),
        f"from {context.vendor}" * bool(context.vendor),
        f"for the provider {named}" * bool(named),
    ]
    kinds = set(map(kind_of, context.devices))
    suitable = [
        provider
        for provider, (kind, vendor, _) in _KNOWN.items()
        if kind in kinds
        and provider not in ("trt", "rocm")
        and (provider in _USUAL or (vendor and vendor == context.vendor))
        and (vendor is None or context.vendor in (None, vendor))
    ]
    fixes = [fix for name in ([named] if named else suitable) for fix in _how_to_get(name, runtime)]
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
