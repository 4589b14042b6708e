"""pyarmnn, and the one Arm NN runtime that a process has."""

import contextlib
import functools
import io
import platform
import tempfile
import threading
from pathlib import Path
from typing import Any

_OLDEST_ABI = 33  # Arm NN 23.08

# It announces its deprecation, and each parser that it lacks, on being imported.
with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
    import pyarmnn

    if int(pyarmnn.GetMajorVersion()) < _OLDEST_ABI:
        raise ImportError(
            f"pyarmnn {pyarmnn.GetVersion()} is too old: "
            f"hal needs Arm NN 23.08 (pyarmnn {_OLDEST_ABI}) or later"
        )
    # The package itself leaves out newer layers, and its tensors make arrays read-only.
    from pyarmnn._generated import pyarmnn as ann

Record = dict[str, Any]
__all__ = [
    "Record",
    "ann",
    "backend_libraries",
    "backends_present",
    "gpu_started",
    "path_of",
    "pyarmnn",
    "shared_runtime",
]


gpu_started = threading.Event()
"""Once it is set, a forked child can't use the GPU."""


@functools.cache
def shared_runtime(gpu: bool, gpu_profiling: bool) -> Any:
    if gpu:
        gpu_started.set()
    options = ann.CreationOptions()
    options.m_EnableGpuProfiling = gpu_profiling
    with contextlib.ExitStack() as stack:
        if libraries := backend_libraries():
            # It loads all that a folder holds, and GpuAcc can crash where there is no GPU.
            options.m_DynamicBackendsPath = stack.enter_context(tempfile.TemporaryDirectory())
            for library in libraries:
                if gpu or "GpuAcc" not in library.name:
                    Path(options.m_DynamicBackendsPath, library.name).symlink_to(library)
        runtime = ann.IRuntime(options)
    runtime.thisown = False  # Never destroyed: that would unregister the backends for everyone.
    return runtime


def backend_libraries() -> list[Path]:
    """Debian keeps each backend in a library of its own, in /usr/lib/<triplet>/armnn<ABI>."""
    pattern = f"{platform.machine()}-*/armnn{pyarmnn.GetMajorVersion()}/*.so"
    return list(Path(pyarmnn.__file__).absolute().parent.parent.parent.parent.glob(pattern))


def backends_present(gpu: bool) -> set[str]:
    return {str(name) for name in shared_runtime(gpu, False).GetDeviceSpec().GetSupportedBackends()}


def path_of(file: Any) -> str:
    """pyarmnn takes only UTF-8 paths."""
    return f"/dev/fd/{file.fileno()}"
