"""`hal install`: a private copy of a runtime, which counts only once it is seen to work."""

import shutil
import tempfile
from pathlib import Path

import filelock

from hal.config import registry
from hal.errors import BackendUnavailableError, Error
from hal.progress import Progress, silent
from hal.runtime.catalogue import BackendInfo, examine
from hal.runtime.locate import (
    Installation,
    fix,
    locate,
    private_copy,
    private_home,
    require_private,
)
from hal.storage import files

_PREFIX = "copy-"


def install(name: str, *, force: bool = False, progress: Progress = silent) -> BackendInfo:
    """Does nothing if a working copy is there already, unless `force` is set."""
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
