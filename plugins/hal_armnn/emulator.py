"""Arm NN for arm64 under qemu, to check a model on CpuAcc without Arm hardware.

`python -m hal_armnn.emulator FOLDER` installs it, and prints the interpreter to name.
"""

import os
import shlex
import sys
from pathlib import Path

from hal.plugin import Error, Progress
from hal_armnn import apt, installer

CPUS = {
    "python": "max,sve=off,sme=off",  # qemu emulates those two very slowly.
    "python-without-fp16": "cortex-a72",
}
"""Each interpreter that is installed, with the CPU that it runs on."""

_ARM64 = installer.ARCHITECTURES["aarch64"]
_QEMU = "qemu-aarch64"


def _install_qemu(folder: Path, progress: Progress) -> None:
    """Debian's is linked statically. It comes with 450 MB of emulators for other CPUs."""
    host = installer.native_architecture().debian
    with apt.downloaded(["qemu-user"], host, folder, progress) as archives:
        package = next(archive for archive in archives if archive.name.startswith("qemu-user_"))
        _write_program(folder / _QEMU, apt.read_member(package, f"./usr/bin/{_QEMU}"))


def _write_program(path: Path, content: bytes) -> None:
    unfinished = path.with_name(f"{path.name}.part")
    unfinished.write_bytes(content)
    unfinished.chmod(0o755)
    unfinished.replace(path)


def _launcher(folder: Path, cpu: str) -> bytes:
    python = installer.interpreter(folder, _ARM64)
    environment = {**python.environment, "OPENBLAS_CORETYPE": None}  # It would name an x86 CPU.
    lines = [
        f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
        for name, value in environment.items()
    ]
    command = shlex.join([str(folder / _QEMU), "-cpu", cpu, *python.command])
    return os.fsencode("\n".join(["#!/bin/sh", *lines, f'exec {command} "$@"', ""]))


def install(folder: Path, progress: Progress) -> Path:
    """Gives the interpreter. It downloads nothing if an earlier install in this folder finished."""
    folder = folder.resolve()
    if not (folder / _QEMU).exists():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        installer.install(folder, _ARM64, progress)
        _install_qemu(folder, progress)
    for name, cpu in CPUS.items():
        path, launcher = folder / name, _launcher(folder, cpu)
        if not path.exists() or path.read_bytes() != launcher:  # The folder may have moved.
            _write_program(path, launcher)
    return folder / "python"


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit("usage: python -m hal_armnn.emulator FOLDER")
    steps: set[str] = set()

    def progress(step: str, done: float = 0, total: float | None = None) -> None:
        if step not in steps:
            steps.add(step)
            print(step, file=sys.stderr)

    try:
        print(install(Path(sys.argv[1]), progress))
    except (Error, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
