"""`hal.backends()` and `hal install`: what this machine can run, and getting the rest."""

import contextlib
import os
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import filelock

from hal.config import registry
from hal.errors import BackendUnavailableError, Error
from hal.progress import Progress, silent
from hal.runtime.connect import (
    Installation,
    fix,
    locate,
    private_copy,
    private_home,
    probe,
    require_private,
)
from hal.runtime.local import LocalRuntime
from hal.runtime.remote import RemoteRuntime
from hal.runtime.worker.process import Launch
from hal.storage import files

_PROBE_SECONDS = 120
_PREFIX = "copy-"


@dataclass(frozen=True)
class BackendInfo:
    name: str
    available: bool
    version: str | None = None
    devices: list[str] = field(default_factory=list)
    reason: str | None = None
    """Why it is missing, or some of its devices are, and the command that fixes it."""
    emulated_devices: list[str] = field(default_factory=list)
    """Those that only software stands for. None is used unless it is asked for by name."""
    formats: list[str] = field(default_factory=list)
    """The kinds of model file that it takes, by extension, if it is available."""


def examine(plugin: registry.Plugin, installation: Installation) -> BackendInfo:
    # In a worker where there are any: a runtime that crashes at import must not take the caller.
    launch = Launch(plugin.name, installation.interpreter, plugin.backend.driver)
    here = installation.here and os.name != "posix"
    runtime = LocalRuntime(plugin.backend) if here else RemoteRuntime(launch, _PROBE_SECONDS)
    with contextlib.closing(runtime):
        found = probe(plugin, installation, runtime)
    problems = "; ".join(found.get("problems", ())) or None
    emulated = list(found.get("emulated_devices", ()))
    devices, formats = list(found["devices"]), list(plugin.backend.formats)
    return BackendInfo(plugin.name, True, found["version"], devices, problems, emulated, formats)


def backend_info(name: str) -> BackendInfo:
    try:
        plugin = registry.plugin(name)
        return examine(plugin, locate(plugin))
    except Error as error:
        return BackendInfo(name, False, reason=str(error))


def backends() -> list[BackendInfo]:
    """Every backend that has a plugin, whether or not it works here."""
    found = [backend_info(name) for name in registry.names()]
    return found + [BackendInfo(name, False, reason=why) for name, why in registry.shadowed()]


def install(name: str, *, force: bool = False, progress: Progress = silent) -> BackendInfo:
    """A private copy, which counts only once it works. Only `force` replaces a working one."""
    plugin = registry.plugin(name)
    if not plugin.implements("hal_install"):
        try:
            return examine(plugin, locate(plugin))
        except Error:
            raise BackendUnavailableError(
                f"{plugin.name} has no private copy to install: {fix(plugin)}"
            ) from None
    home = private_home(plugin.name)
    try:
        files.make_private_folder(home)
        require_private(home)
        progress("Waiting for any other install")
        with filelock.FileLock(home / "lock", mode=0o600):
            _remove_others(plugin.name)  # What a killed install left may be what fills the disk.
            try:
                return (not force and _working(plugin)) or _install_anew(plugin, home, progress)
            finally:
                _remove_others(plugin.name)
    except OSError as error:
        raise BackendUnavailableError(f"can't install {plugin.name} in {home}: {error}") from error


def _remove_others(name: str) -> None:
    for folder in private_home(name).glob(f"{_PREFIX}*"):
        if folder != private_copy(name):
            shutil.rmtree(folder, ignore_errors=True)


def _examine(plugin: registry.Plugin, folder: Path) -> BackendInfo:
    return examine(plugin, Installation(plugin.hook.hal_interpreter(folder=folder)))


def _working(plugin: registry.Plugin) -> BackendInfo | None:
    folder = private_copy(plugin.name)
    try:
        return _examine(plugin, folder) if folder else None
    except Error:
        return None


def _install_anew(plugin: registry.Plugin, home: Path, progress: Progress) -> BackendInfo:
    # Environments can't be moved once made, so a pointer is switched instead of the folder.
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=home))
    plugin.hook.hal_install(folder=folder, progress=progress)
    progress("Checking that it works")
    files.bar_other_writers(folder)
    info = _examine(plugin, folder)
    with files.replacing(home / "current", mode=0o644) as pointer:
        pointer.write(folder.name.encode())
    return info
