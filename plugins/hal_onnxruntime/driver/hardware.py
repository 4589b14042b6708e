"""Which providers and devices there are, found without starting a GPU where that can be done."""

import contextlib
import ctypes
import fnmatch
import functools
import importlib
import importlib.util
import itertools
import os
import platform
import sys
from collections.abc import Iterator
from typing import Any

import onnxruntime as ort

from .causes import cause_of
from .sessions import CPU, OLDER

CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
WEBGPU, QNN = "WebGpuExecutionProvider", "QNNExecutionProvider"
PACKAGES = {WEBGPU: "onnxruntime_ep_webgpu", QNN: "onnxruntime_qnn"}

COREML, DIRECTML = "CoreMLExecutionProvider", "DmlExecutionProvider"
OPENVINO = "OpenVINOExecutionProvider"

# Vendors' providers: the kinds of device that each has, and whose they are.
_VENDORS = {
    "CANN": ("npu", "huawei"),
    "CoreML": ("gpu npu cpu", "apple"),
    "Dml": ("gpu", ""),
    "MIGraphX": ("gpu", "amd"),
    "Nnapi": ("npu", ""),
    "NvTensorRTRTX": ("gpu", "nvidia"),
    "ROCM": ("gpu", "amd"),
    "Rknpu": ("npu", "rockchip"),
    "VSINPU": ("npu", "verisilicon"),
    "VitisAI": ("npu", "amd"),
}
_AUTOMATIC = ("CANN", "CoreML", "Dml", "MIGraphX", "ROCM")
_TAKES_A_NUMBER = ("CANN", "Dml", "MIGraphX", "NvTensorRTRTX", "ROCM")
# The wheels that install the same module as the plain one, each with a provider that it adds.
_BUILDS = {
    "cann": "CANNExecutionProvider",
    "directml": DIRECTML,
    "gpu": CUDA,
    "migraphx": "MIGraphXExecutionProvider",
    "openvino": OPENVINO,
    "qnn": QNN,  # Before 2.0, which is a plugin.
    "rocm": "ROCMExecutionProvider",
    "vitisai": "VitisAIExecutionProvider",
}
_PCI_VENDORS = {0x1002: "amd", 0x106B: "apple", 0x10DE: "nvidia", 0x8086: "intel"}
Offer = dict[str, Any]
started_in: set[int] = set()
"""The processes that have started a device. Their children can't use one."""


def _offer(provider: str, kind: str, index: int, vendor: str, hardware: str, **more: Any) -> Offer:
    """One provider on one device. `automatic` says that it may be picked without being named.

    Unless its devices are `counted`, it stands for any number, and only starting it can tell.
    """
    identity = {"provider": provider, "kind": kind, "index": index, "vendor": vendor}
    return {
        **identity,
        "hardware": hardware,
        "automatic": True,
        "emulated": False,
        "counted": True,
        **more,
    }


def devices_of(provider: str) -> list[Any]:
    listed = ort.get_ep_devices() if hasattr(ort, "get_ep_devices") else ()  # From 1.23 on.
    return [device for device in listed if device.ep_name == provider]


def plugged_devices(provider: str) -> list[Any]:
    """Those of a provider that is a plugin, NPUs first."""
    plugged = [item for item in devices_of(provider) if "library_path" in item.ep_metadata]
    return sorted(plugged, key=lambda item: ("NPU", "GPU", "CPU").index(item.device.type.name))


def register(package: str, name: str) -> None:
    if not hasattr(ort, "register_execution_provider_library"):
        raise ImportError(f"onnxruntime {ort.__version__} takes no plugins")
    ort.register_execution_provider_library(
        name, importlib.import_module(package).get_library_path()
    )


def _nvidia_names() -> list[str]:
    try:
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        # A Jetson has no such library.
        return ["NVIDIA Tegra"] * os.path.exists("/etc/nv_tegra_release")
    if nvml.nvmlInit_v2():
        return []
    count, handle, name = ctypes.c_uint(), ctypes.c_void_p(), ctypes.create_string_buffer(96)
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    names = [
        name.value.decode()
        for index in range(count.value)
        if not nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
        and not nvml.nvmlDeviceGetName(handle, name, len(name))
    ]
    nvml.nvmlShutdown()
    return names


def visible_count(present: int, listed: str | None) -> int:
    """How many GPUs CUDA_VISIBLE_DEVICES leaves. CUDA stops at the first item that is no GPU."""
    if listed is None or not present:
        return present

    def is_gpu(item: str) -> bool:
        return int(item) < present if item.isdecimal() else item.startswith(("GPU-", "MIG-"))

    return len(list(itertools.takewhile(is_gpu, map(str.strip, listed.split(",")))))


def _nvidia(provider: str) -> Iterator[Offer]:
    names = _nvidia_names()
    hardware = " or ".join(sorted(set(names)))  # CUDA numbers unlike GPUs in an order of its own.
    for index in range(visible_count(len(names), os.environ.get("CUDA_VISIBLE_DEVICES"))):
        yield _offer(provider, "gpu", index, "nvidia", hardware, automatic=provider == CUDA)


def _real(provider: str, kind: str) -> list[Any]:
    return [item.device for item in devices_of(provider) if item.device.type.name == kind.upper()]


def _identity(device: Any) -> str:
    return str(device.metadata.get("Description", f"{device.vendor_id:04x}:{device.device_id:04x}"))


def _vendor(device: Any) -> str:
    return _PCI_VENDORS.get(device.vendor_id) or str(device.vendor).lower()


def _webgpu(provider: str) -> Iterator[Offer]:
    gpus = _real(provider, "gpu")
    # WebGPU numbers adapters in an order of its own, so only what they share is known of each.
    vendors = set(map(_vendor, gpus))
    vendor = vendors.pop() if len(vendors) == 1 else ""
    for index in range(len(gpus)):
        yield _offer(provider, "gpu", index, vendor, " or ".join(sorted({*map(_identity, gpus)})))
    if not gpus:
        yield _offer(provider, "gpu", 0, "", "a software adapter", automatic=False, emulated=True)


def _qnn(provider: str) -> Iterator[Offer]:
    if npus := _real(provider, "npu"):
        yield _offer(provider, "npu", 0, "qualcomm", _identity(npus[0]))
    else:
        # On Arm the library drives a real NPU, which the runtime doesn't always list.
        emulated = platform.machine().lower() not in ("aarch64", "arm64")
        hardware = "the HTP emulator" if emulated else "HTP"
        yield _offer(provider, "npu", 0, "qualcomm", hardware, automatic=False, emulated=emulated)


def _other(provider: str) -> Iterator[Offer]:
    name, plugged = provider.removesuffix("ExecutionProvider"), plugged_devices(provider)
    for kind, items in itertools.groupby(plugged, lambda item: item.device.type.name.lower()):
        for index, item in enumerate(items):
            identity = (_vendor(item.device), _identity(item.device))
            yield _offer(provider, kind, index, *identity, automatic=False)
    kinds, vendor = _VENDORS.get(name, ("cpu", ""))
    for kind in () if plugged else kinds.split():
        if (provider, kind) != (COREML, "npu") or platform.machine() == "arm64":
            automatic = provider == CPU or (name in _AUTOMATIC and kind != "cpu")
            counted = name not in _TAKES_A_NUMBER
            yield _offer(provider, kind, 0, vendor, "", automatic=automatic, counted=counted)


def _openvino(provider: str) -> Iterator[Offer]:
    """The runtime lists the devices of the plugin, but not those of Intel's own build."""
    if plugged_devices(provider):
        yield from _other(provider)
        return
    names = ["CPU"]
    with contextlib.suppress(Exception):  # The CPU has to work whatever is wrong with a driver.
        names = ort.capi._pybind_state.get_available_openvino_device_ids()
    if names != ["CPU"]:
        started_in.add(os.getpid())
    for name in names:
        kind, _, index = name.lower().partition(".")
        if kind in ("cpu", "gpu", "npu"):
            # An NPU's suffix is its model, and no number.
            number = int(index) if kind == "gpu" and index.isdecimal() else 0
            yield _offer(provider, kind, number, "intel", "", automatic=False)


# In order of preference.
_FINDERS = {CUDA: _nvidia, TENSORRT: _nvidia, WEBGPU: _webgpu, QNN: _qnn, OPENVINO: _openvino}


def _installed() -> list[str]:
    """Names on the import path. importlib.metadata could tell too, but it is slow to import."""
    names = []
    for folder in sys.path:
        with contextlib.suppress(OSError):
            # Not from the working folder, whose code nobody has asked to run.
            names += os.listdir(folder) if folder and folder != os.getcwd() else []
    return sorted({name for name in names if name.startswith("onnxruntime_")})


def _overwritten(installed: list[str], providers: set[str]) -> Iterator[str]:
    for build, provider in _BUILDS.items():
        record = f"onnxruntime_{build}-{'1.' * (provider == QNN)}*.dist-info"
        if provider not in providers and fnmatch.filter(installed, record):
            wheel = f"onnxruntime-{build}"
            yield (
                f"another onnxruntime is installed over {wheel}, which hides {provider}: run "
                f"`pip uninstall -y onnxruntime {wheel} && pip install {wheel}`"
            )


def _register_plugin(package: str, providers: set[str]) -> None:
    known = {name: provider for provider, name in PACKAGES.items()}
    provider = known.get(package) or importlib.import_module(package).get_ep_name()
    if provider not in providers:
        # Some are called what they are registered as. WebGPU's usual name is left free.
        register(package, "hal-webgpu" if provider == WEBGPU else provider)
        providers.add(provider)


@functools.cache
def probe() -> dict[str, Any]:
    providers = set(ort.get_available_providers())  # With plugins that the application registered.
    installed = _installed()
    problems = list(_overwritten(installed, providers))
    plugins = [x for x in installed if x.startswith("onnxruntime_ep_") and x.isidentifier()]
    for package in dict.fromkeys([*filter(importlib.util.find_spec, PACKAGES.values()), *plugins]):
        try:
            _register_plugin(package, providers)
        except Exception as error:  # The CPU has to work whatever is wrong with a plugin.
            problems.append(f"{package} doesn't load: {cause_of(error)}")
    order = dict.fromkeys(
        [CPU, *(name for name in _FINDERS if name in providers), *sorted(providers)]
    )
    offers = [offer for name in order for offer in _FINDERS.get(name, _other)(name)]
    if CUDA in providers and not any(offer["provider"] == CUDA for offer in offers):
        problems.append("CUDA sees no NVIDIA GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
    devices = [
        f"{offer['kind']}:{offer['index']}".removesuffix(":0")
        for offer in offers
        if offer["automatic"]
    ]
    return {
        "version": ort.__version__,
        "older": OLDER,
        "devices": list(dict.fromkeys(devices)),
        "emulated_devices": [offer["kind"] for offer in offers if offer["emulated"]],
        "problems": problems,
        "providers": list(order),
        "offers": offers,
    }
