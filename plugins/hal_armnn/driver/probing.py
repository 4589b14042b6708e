"""Finding out, by trying them, which backends and precisions work here."""

import contextlib
import ctypes
import faulthandler
import json
import os
import platform
import resource
import signal
from collections.abc import Callable, Iterator

import numpy as np

from . import native
from .loaded import probe_network
from .runtime import (
    Record,
    backend_libraries,
    backends_present,
    pyarmnn,
)

_AT_HWCAP, _HWCAP_ASIMDHP = 16, 1 << 10
_CHILD_SECONDS = 120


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


def _try_gpu() -> Iterator[Record]:
    if "GpuAcc" not in backends_present(gpu=True):
        yield {"no_gpu": "GpuAcc found no OpenCL driver with a GPU"}
        return
    network, ones = probe_network("GpuAcc", 4), [np.ones(16, np.float32)]
    if (network.run(ones)[0] != 4).any():
        yield {"no_gpu": "GpuAcc got a small product wrong"}
        return
    yield {"gpu_fp16_kernels": _has_fp16_kernels("GpuAcc")}
    tuner = native.Tuner(table := "lws\nkernel;4;2;1\n")
    with tuner.in_use():
        right = bool((network.run(ones)[0] == 4).all())
    yield {"gpu_tuner": right and tuner.table() == table}


def try_heuristics(path: str) -> Iterator[Record]:
    heuristics = native.Heuristics(path)
    with heuristics.in_use():
        valid = heuristics.valid
    yield {"valid": valid}


def _has_log() -> Iterator[Record]:
    native.set_log(False)
    yield {"log": True}


def in_child(find_out: Callable[[], Iterator[Record]]) -> Record:
    """What a throw-away process finds out before it ends, crashes or hangs."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_CHILD_SECONDS)
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            for facts in find_out():
                os.write(writer, f"{json.dumps(facts)}\n".encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        found = {key: value for line in pipe for key, value in json.loads(line).items()}
    with contextlib.suppress(ChildProcessError):  # The application may reap children itself.
        os.waitpid(child, 0)
    return found


def probe() -> Record:
    libraries = [library.name for library in backend_libraries()]
    absent = libraries and not any("GpuAcc" in name for name in libraries)
    # First, because a child has none of the threads that CpuAcc starts.
    gpu = {"no_gpu": "GpuAcc isn't installed, and exists only for Arm"}
    if not absent:
        gpu = in_child(_try_gpu) or {"no_gpu": "GpuAcc failed on this OpenCL driver"}
    gpu |= in_child(_has_log)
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
