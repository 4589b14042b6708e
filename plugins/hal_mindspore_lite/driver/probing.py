"""Finding out, by trying them, which devices and precisions work here."""

from __future__ import annotations

import glob
import os
import platform
import tempfile
from typing import Any

import numpy as np

from .child import run_in_child
from .converting import run_converter
from .models import build_in_child, predict
from .runtime import lite

# y = Relu(x) for one float, in ONNX: the least that shows a device to work.
_PROBE_MODEL = (
    b'\x08\x08:7\n\x0c\n\x01x\x12\x01y"\x04Relu\x12\x05graph'
    b"Z\x0f\n\x01x\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01"
    b"b\x0f\n\x01y\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01B\x04\n\x00\x10\r"
)
_DEVICE_FILES = {"gpu": "/dev/nvidia[0-9]*", "npu": "/dev/davinci[0-9]*"}


def probe() -> dict[str, Any]:
    """A build accepts the settings of devices that it can't use, so each is tried."""
    devices, absent = ["cpu"], {}
    for kind, pattern in _DEVICE_FILES.items():
        absent[kind] = f"this machine has no {pattern}"
        for number in range(len(glob.glob(pattern))):
            absent[kind] = why_not(kind, {"device_id": number}) or ""
            if absent[kind]:
                break
            devices.append(f"{kind}:{number}")
    on_arm, ascend = platform.machine() == "aarch64", lite.Context().ascend
    return {
        "version": lite.__version__,
        "devices": devices,
        "absent": absent,
        "cores": os.cpu_count() or 1,
        "cpu_fp16": on_arm and not why_not("cpu", {"precision_mode": "preferred_fp16"}),
        "ascend": [name for name in ("provider", "rank_id") if hasattr(ascend, name)],
    }


def why_not(kind: str, settings: dict[str, Any]) -> str | None:
    """Run a tiny network on a device. If fp16 is asked for, it has to show in the result."""
    x, half = np.array([1.1], np.float32), settings.get("precision_mode") == "preferred_fp16"
    device, target = {"kind": kind, "settings": settings}, "y.ms" if kind == "cpu" else "y.mindir"

    def work() -> None:
        os.chdir(folder)
        with open("y.onnx", "wb") as file:
            file.write(_PROBE_MODEL)
        run_converter("y.onnx", target, device)
        y = predict(build_in_child(target, device), {"x": x})["y"]
        if not np.allclose(y, x, 1e-3) or (half and y == x):
            raise RuntimeError(f"Relu({x}) came out as {y}")

    with tempfile.TemporaryDirectory() as folder:
        failure = run_in_child(work)
    return failure and str(failure)
