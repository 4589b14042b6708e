"""Finding out, by trying them, which backends and precisions work here."""

import contextlib
import ctypes
import faulthandler
import json
import os
import platform
import resource
import signal

import numpy as np

from .loaded import probe_network
from .runtime import (
    Record,
    backend_libraries,
    backends_present,
    pyarmnn,
)

_AT_HWCAP, _HWCAP_ASIMDHP = 16, 1 << 10
_GPU_PROBE_SECONDS = 120


def _has_fp16_kernels(backend: str) -> bool:
    """Without them, Arm NN converts to fp32 and back around each layer."""
    try:
        layers = probe_network(backend, 4, "float16").layers
    except NotImplementedError:
        return False
    return not any(kind.startswith("Convert") for _, kind, _ in layers)


def _has_fp32_shortcuts() -> bool:
    """That takes bf16 instructions, and a build of the Compute Library that uses them."""
    x = np.sin(np.arange(64 * 64, dtype=np.float32))
    exact, fast = (
        probe_network("CpuAcc", 64, FastMathEnabled=on, NumberOfThreads=1).run([x])
        for on in (False, True)
    )
    return not np.array_equal(exact, fast)


def _try_gpu() -> Record:
    if "GpuAcc" not in backends_present(gpu=True):
        return {"no_gpu": "GpuAcc found no OpenCL driver with a GPU"}
    (square,) = probe_network("GpuAcc", 4).run([np.ones(16, np.float32)])
    if (square != 4).any():
        return {"no_gpu": "GpuAcc got a small product wrong"}
    return {"gpu_fp16_kernels": _has_fp16_kernels("GpuAcc")}


def _probe_gpu() -> Record:
    """In a process of its own, since GpuAcc can crash or hang on an OpenCL driver."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_GPU_PROBE_SECONDS)
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            os.write(writer, json.dumps(_try_gpu()).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        answer = pipe.read()
    with contextlib.suppress(ChildProcessError):  # The application may reap children itself.
        os.waitpid(child, 0)
    return json.loads(answer) if answer else {"no_gpu": "GpuAcc failed on this OpenCL driver"}


def probe() -> Record:
    libraries = [library.name for library in backend_libraries()]
    absent = libraries and not any("GpuAcc" in name for name in libraries)
    # First, because a child has none of the threads that CpuAcc starts.
    gpu = {"no_gpu": "GpuAcc isn't installed, and exists only for Arm"} if absent else _probe_gpu()
    compute = [name for name in ("CpuAcc", "CpuRef") if name in backends_present(gpu=False)]
    if not compute:
        raise ImportError("Arm NN has neither of its CPU backends, CpuAcc and CpuRef")
    accelerated, has_gpu = "CpuAcc" in compute, "no_gpu" not in gpu
    arm = platform.machine() == "aarch64"
    return gpu | {
        "version": pyarmnn.GetVersion(),
        "devices": ["cpu", "gpu"] if has_gpu else ["cpu"],
        "compute": ["GpuAcc", *compute] if has_gpu else compute,
        "fp16_instructions": arm and bool(ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDHP),
        "fp16_kernels": accelerated and _has_fp16_kernels("CpuAcc"),
        "fp32_shortcuts": accelerated and _has_fp32_shortcuts(),
    }
