"""A private MindSpore Lite: conda-forge's Python 3.7, with the official wheel inside it."""

import asyncio
import contextlib
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from hal.plugin import BackendUnavailableError, Interpreter, Progress

_CONDA_PACKAGES = ("python ==3.7.12 *_cpython", "pip ==24.0")
_WHEELS = {
    "mindspore-lite==2.0.0": "199cd0605cc985b88eddb273db9dfe9000a585ba10ca2292b6b36ebfff07b3ec",
    "numpy==1.21.6": "a6be4cb0ef3b8c9250c19cc122267263093eee7edd4e3fa75395dfda8c17a8e2",
}
_WHEEL_BYTES = 184352312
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
    if (sys.platform, platform.machine(), platform.libc_ver()[0]) != ("linux", "x86_64", "glibc"):
        raise BackendUnavailableError(
            "MindSpore Lite's only package on PyPI is for x86-64 Linux with glibc, and this is "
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
    wanted.write_text("".join(f"{pin} --hash=sha256:{sha}\n" for pin, sha in _WHEELS.items()))
    command = [*python.command, "-m", "pip", "download", "--quiet", "--no-input", "--no-deps"]
    command += ["--no-cache-dir", "--disable-pip-version-check", "--only-binary=:all:"]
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
                done = min(_bytes_under(wheels), _WHEEL_BYTES)
                progress("Downloading MindSpore Lite", done, _WHEEL_BYTES)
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
