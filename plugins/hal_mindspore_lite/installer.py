"""A private MindSpore Lite: conda-forge's Python 3.7, with the official wheel inside it."""

import asyncio
import contextlib
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

from hal.plugin import BackendUnavailableError, Interpreter, Progress


class _Wheels(NamedTuple):
    """Their SHA-256 sums and their size in all."""

    mindspore_lite: str
    numpy: str
    size: int


_CONDA_PACKAGES = ("python ==3.7.12 *_cpython", "pip ==24.0")
_WHEELS = {
    "x86_64": _Wheels(
        "199cd0605cc985b88eddb273db9dfe9000a585ba10ca2292b6b36ebfff07b3ec",
        "a6be4cb0ef3b8c9250c19cc122267263093eee7edd4e3fa75395dfda8c17a8e2",
        184352312,
    ),
    # This wheel is tagged for any platform, so pip picks it wherever the other doesn't fit.
    "aarch64": _Wheels(
        "9006b56a0285833802b4880f34cbce5f94111ef5ca4071d5df5c61e8c2a3a6f7",
        "7c4068a8c44014b2d55f3c3f574c376b2494ca9cc73d2f1bd692382b6dffe3db",
        68931851,
    ),
}
_OWN_COPY = "or name a Python that has MindSpore Lite in HAL_MINDSPORE_LITE_PYTHON"


def interpreter(folder: Path) -> Interpreter:
    # Packages that the user keeps for another Python 3.7 must not replace the pinned ones.
    return Interpreter((str(folder / "python/bin/python3.7"),), {"PYTHONNOUSERSITE": "1"})


def install(folder: Path, progress: Progress) -> None:
    _check_machine()
    scratch = folder / "downloads"
    scratch.mkdir()
    _install_python(folder / "python", scratch, progress)
    wheels = _download_wheels(interpreter(folder), scratch, progress)
    _unpack(wheels, folder / "python/lib/python3.7/site-packages", progress)
    shutil.rmtree(scratch)


def _check_machine() -> None:
    if (sys.platform, platform.libc_ver()[0]) != ("linux", "glibc") or (
        platform.machine() not in _WHEELS
    ):
        raise BackendUnavailableError(
            "PyPI has MindSpore Lite only for x86-64 and aarch64 Linux with glibc, and this is "
            f"{platform.platform()}: use another backend, {_OWN_COPY}"
        )


def _failure(what: str, configuration: str, cause: object) -> BackendUnavailableError:
    return BackendUnavailableError(
        f"can't get {what}: check the network, the free disk space and {configuration}, "
        f"then run `hal install mindspore-lite` again. The cause: {str(cause).strip()}"
    )


def _install_python(prefix: Path, scratch: Path, progress: Progress) -> None:
    try:
        from hal_mindspore_lite import conda_forge
    except ImportError as error:
        raise BackendUnavailableError(
            f"installing MindSpore Lite needs the module {error.name}: "
            f"run `pip install 'inference-hal[mindspore-lite]'`, {_OWN_COPY}"
        ) from None
    try:
        asyncio.run(conda_forge.create(prefix, _CONDA_PACKAGES, scratch, progress))
    except Exception as error:  # rattler's errors share no base class.
        raise _failure("Python 3.7 from conda-forge", "the mirror in .condarc", error) from error


def _download_wheels(python: Interpreter, scratch: Path, progress: Progress) -> list[Path]:
    """pip only downloads, so no `user` or `target` in its configuration can send files away."""
    wheels, wanted, log = scratch / "wheels", scratch / "requirements.txt", scratch / "pip.log"
    wheels.mkdir()
    pinned = _WHEELS[machine := platform.machine()]
    wanted.write_text(
        f"mindspore-lite==2.0.0 --hash=sha256:{pinned.mindspore_lite}\n"
        f"numpy==1.21.6 --hash=sha256:{pinned.numpy}\n"
    )
    command = [*python.command, "-m", "pip", "download", "--quiet", "--no-input", "--no-deps"]
    command += ["--no-cache-dir", "--disable-pip-version-check", "--only-binary=:all:"]
    command += [f"--platform=manylinux{year}_{machine}" for year in (2010, 2014, 1)]
    command += ["--require-hashes", "--requirement", str(wanted), "--dest", str(wheels)]
    environment = python.full_environment() | {"TMPDIR": str(wheels), "PIP_REQUIRE_VIRTUALENV": "0"}
    with (
        log.open("wb") as output,
        subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        ) as pip,
    ):
        try:
            while pip.poll() is None:
                done = min(_bytes_under(wheels), pinned.size)
                progress("Downloading MindSpore Lite", done, pinned.size)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    pip.wait(0.2)
        finally:
            pip.kill()
    if pip.returncode:
        last_lines = log.read_text(errors="replace").splitlines()[-6:]
        raise _failure("the MindSpore Lite wheel", "pip's configuration", "\n".join(last_lines))
    return sorted(wheels.glob("*.whl"))


def _bytes_under(folder: Path) -> int:
    total = 0
    with contextlib.suppress(FileNotFoundError):  # pip moves its files as it goes.
        for path in folder.rglob("*.whl"):
            total += path.stat().st_size
    return total


def _unpack(wheels: list[Path], site_packages: Path, progress: Progress) -> None:
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            done, total = 0, sum(member.file_size for member in archive.infolist())
            for member in archive.infolist():
                archive.extract(member, site_packages)
                done += member.file_size
                progress(f"Unpacking {wheel.name.partition('-')[0]}", done, total)
