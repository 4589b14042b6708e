"""A private Debian 13 root that holds Arm NN and the Python that it was built for."""

import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from hal.plugin import BackendUnavailableError, Interpreter, Progress
from hal_armnn import apt


@dataclass(frozen=True)
class Architecture:
    debian: str
    triplet: str
    loader: str
    backends: tuple[str, ...]


ARCHITECTURES = {
    "x86_64": Architecture("amd64", "x86_64-linux-gnu", "ld-linux-x86-64.so.2", ("cpuref",)),
    "aarch64": Architecture(
        "arm64", "aarch64-linux-gnu", "ld-linux-aarch64.so.1", ("cpuref", "cpuacc", "gpuacc")
    ),
}
_OTHERWISE = (
    "To use an Arm NN from elsewhere, set HAL_ARMNN_PYTHON to a Python that has pyarmnn "
    "23.08 or later."
)
# These mean something in apt's configuration or in the loader's and Python's search paths.
_RESERVED = ':;"$\n'


def native_architecture() -> Architecture:
    if sys.platform == "linux" and platform.machine() in ARCHITECTURES:
        return ARCHITECTURES[platform.machine()]
    raise BackendUnavailableError(
        "Arm NN can be installed only on Linux for x86-64 or arm64, and this is "
        f"{sys.platform} on {platform.machine()}. {_OTHERWISE}"
    )


def install(folder: Path, architecture: Architecture, progress: Progress) -> None:
    if reserved := sorted(set(str(folder)) & set(_RESERVED)):
        raise BackendUnavailableError(
            f"Arm NN can't run from {folder}, whose path has {reserved[0]!r} in it: "
            "set HAL_HOME to another folder"
        )
    packages = ["python3-pyarmnn", "python3-numpy"]
    packages += [f"libarmnn-{name}-backend33" for name in architecture.backends]
    try:
        with apt.downloaded(packages, architecture.debian, folder, progress) as archives:
            for done, archive in enumerate(archives):
                progress("Unpacking", done, len(archives))
                # This runs no package's scripts.
                apt.run_tool(["dpkg-deb", "--extract", archive, folder / "root"])
    except BackendUnavailableError as error:
        raise BackendUnavailableError(f"can't install Arm NN: {error}. {_OTHERWISE}") from None


def interpreter(folder: Path, architecture: Architecture) -> Interpreter:
    """The root's Python, started by the root's own loader so that it meets no other C library."""
    usr = folder / "root" / "usr"
    libraries = usr / "lib" / architecture.triplet
    search = f"{libraries}:{libraries}/blas:{libraries}/lapack"
    return Interpreter(
        (str(libraries / architecture.loader), "--library-path", search, str(usr / "bin/python3")),
        {
            "PYTHONHOME": str(usr),
            "PYTHONPATH": str(usr / "lib/python3/dist-packages"),
            "PYTHONNOUSERSITE": "1",
            # Debian ships no bytecode, and compiling NumPy at each start takes a second.
            "PYTHONDONTWRITEBYTECODE": None,
            "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
            "LD_PRELOAD": None,
        },
    )
