"""Folders that are in use for as long as someone holds a lock on them.

The system lets go of a killed process's locks, which is how its leftovers are known for what they
are.
"""

import contextlib
import os
import platform
import shutil
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

from hal.storage import files

_TEMPORARY = ".hal-partial"
_THIS_MACHINE = files.digest_json(platform.node())[:8]


def _lock(folder: Path, exclusive: bool = False) -> int | None:
    if sys.platform == "win32":
        return None  # A folder with open files can't be renamed there, which serves as well.
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _unlock(descriptor: int | None) -> None:
    if descriptor is not None:
        os.close(descriptor)


def remove(folder: Path) -> None:
    """It is renamed first, so that nobody finds half of it."""
    doomed = folder.with_name(_THIS_MACHINE + os.urandom(8).hex() + _TEMPORARY)
    folder.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)


def remove_if_idle(folder: Path) -> bool:
    try:
        descriptor = _lock(folder, exclusive=True)
        try:
            remove(folder)
        finally:
            _unlock(descriptor)
    except OSError:
        return False
    return True


def _let_go(folder: Path, descriptor: int | None) -> None:
    _unlock(descriptor)
    if folder.name.endswith(_TEMPORARY):
        remove_if_idle(folder)  # After a fork, the last process to let go is the one that can.


class Hold:
    """Keeps a folder from being removed until it is released, or collected."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.release = weakref.finalize(self, _let_go, folder, _lock(folder))


def sweep(parent: Path) -> None:
    """Remove the temporary folders that killed processes left."""
    for folder in parent.glob(f"*{_TEMPORARY}"):
        with contextlib.suppress(OSError):
            # Another machine's locks may not show on a shared disk.
            locks_tell = folder.name.startswith(_THIS_MACHINE) and sys.platform != "win32"
            old = folder.stat().st_mtime < time.time() - files.ABANDONED_AFTER
            if (locks_tell or old) and not folder.is_symlink():
                remove_if_idle(folder)


def new_folder(parent: Path) -> Hold:
    """An empty, private folder, which goes when it is released unless it has been renamed."""
    sweep(parent)
    while True:  # Another process's sweep may take it before it is held.
        folder = Path(tempfile.mkdtemp(_TEMPORARY, _THIS_MACHINE, parent))
        with contextlib.suppress(FileNotFoundError):
            hold = Hold(folder)
            if folder.exists():
                return hold


def temporary_places() -> Iterator[Path]:
    """The temporary folder and then, as that is often on the disk that is full, memory."""
    with contextlib.suppress(FileNotFoundError):
        yield Path(tempfile.gettempdir())
    if (memory := Path("/dev/shm")).is_dir():
        yield memory


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """Like `tempfile.TemporaryDirectory`, but if this process is killed a later one removes it."""
    hold = new_folder(Path(tempfile.gettempdir()))
    try:
        yield hold.folder
    finally:
        hold.release()
