"""Which providers and devices there are. Nothing here starts a GPU, so forking stays safe."""

import ctypes
import functools
import glob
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
from .sessions import CPU

CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
WEBGPU, QNN = "WebGpuExecutionProvider", "QNNExecutionProvider"
PACKAGES = {WEBGPU: "onnxruntime_ep_webgpu", QNN: "onnxruntime_qnn"}

# For the providers that are used only by name. Any other computes on the CPU.
_KINDS = {
    **dict.fromkeys(("Dml", "MIGraphX", "NvTensorRTRTX", "ROCM"), "gpu"),
    **dict.fromkeys(("CANN", "Nnapi", "Rknpu", "VSINPU", "VitisAI"), "npu"),
}
_PCI_VENDORS = {0x1002: "amd", 0x106B: "apple", 0x10DE: "nvidia", 0x8086: "intel"}
Offer = dict[str, Any]


def _offer(provider: str, kind: str, index: int, vendor: str, hardware: str, **more: Any) -> Offer:
    """One provider on one device. `automatic` says that it may be picked without being named."""
    identity = {"provider": provider, "kind": kind, "index": index, "vendor": vendor}
    return {**identity, "hardware": hardware, "automatic": True, "emulated": False, **more}


def devices_of(provider: str) -> list[Any]:
    return [device for device in ort.get_ep_devices() if device.ep_name == provider]


def register(provider: str, name: str) -> None:
    library = importlib.import_module(PACKAGES[provider]).get_library_path()
    ort.register_execution_provider_library(name, library)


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


def _webgpu(provider: str) -> Iterator[Offer]:
    gpus = _real(provider, "gpu")
    # WebGPU numbers adapters in an order of its own, so only what they share is known of each.
    vendors = {_PCI_VENDORS.get(gpu.vendor_id, gpu.vendor.lower()) for gpu in gpus}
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
    kind = _KINDS.get(provider.removesuffix("ExecutionProvider"), "cpu")
    kind = next((item.device.type.name.lower() for item in devices_of(provider)), kind)
    yield _offer(provider, kind, 0, "", "", automatic=provider == CPU)


# In order of preference.
_FINDERS = {CUDA: _nvidia, TENSORRT: _nvidia, WEBGPU: _webgpu, QNN: _qnn}


def _overwritten(providers: set[str]) -> Iterator[str]:
    # importlib.metadata could tell too, but it is slow to import.
    records = (glob.glob("onnxruntime_gpu-*.dist-info", root_dir=folder) for folder in sys.path)
    if CUDA not in providers and any(records):
        yield (
            "onnxruntime is installed over onnxruntime-gpu, which hides CUDA and TensorRT: run "
            "`pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu`"
        )


@functools.cache
def probe() -> dict[str, Any]:
    providers = set(ort.get_available_providers())  # With plugins that the application registered.
    problems = list(_overwritten(providers))
    for provider, package in PACKAGES.items():
        if provider not in providers and importlib.util.find_spec(package):
            try:
                # QNN is called what it is registered as. WebGPU's usual name is left free.
                register(provider, provider if provider == QNN else "hal-webgpu")
                providers.add(provider)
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
        "devices": list(dict.fromkeys(devices)),
        "emulated_devices": [offer["kind"] for offer in offers if offer["emulated"]],
        "problems": problems,
        "providers": list(order),
        "offers": offers,
    }
