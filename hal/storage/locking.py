"""Lock-protected directories. A killed process's locks are released, which marks its leftovers."""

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


def _lock(folder: Path, exclusive: bool = False) -> contextlib.ExitStack:
    """Closing the result releases the lock."""
    with contextlib.ExitStack() as held:
        if sys.platform != "win32":  # There, a folder with open files can't be renamed anyway.
            import fcntl

            descriptor = files.hold_open(folder, held, os.O_DIRECTORY)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
        return held.pop_all()


def remove(folder: Path) -> None:
    """It is renamed first, so that nobody finds half of it."""
    renamed = folder.with_name(_THIS_MACHINE + os.urandom(8).hex() + _TEMPORARY)
    folder.rename(renamed)
    shutil.rmtree(renamed, ignore_errors=True)


def remove_if_idle(folder: Path) -> bool:
    with contextlib.suppress(OSError), _lock(folder, exclusive=True):
        remove(folder)
        return True
    return False


def _release(folder: Path, held: contextlib.ExitStack) -> None:
    held.close()
    if folder.name.endswith(_TEMPORARY):
        remove_if_idle(folder)  # After a fork, only the last process to release it can.


class FolderLock:
    """A shared lock, which keeps a folder from being removed until it is released or collected."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.release = weakref.finalize(self, _release, folder, _lock(folder))


def sweep(parent: Path) -> None:
    """Remove the temporary folders that killed processes left."""
    for folder in parent.glob(f"*{_TEMPORARY}"):
        with contextlib.suppress(OSError):
            # Another machine's locks may not show on a shared disk.
            local = folder.name.startswith(_THIS_MACHINE) and sys.platform != "win32"
            old = folder.stat().st_mtime < time.time() - files.ABANDONED_AFTER
            if (local or old) and not folder.is_symlink():
                remove_if_idle(folder)


def new_folder(parent: Path) -> FolderLock:
    """An empty, private folder, which goes when it is released unless it has been renamed."""
    sweep(parent)
    while True:  # Another process's sweep may take it before it is held.
        folder = Path(tempfile.mkdtemp(_TEMPORARY, _THIS_MACHINE, parent))
        with contextlib.suppress(FileNotFoundError):
            lock = FolderLock(folder)
            if folder.exists():
                return lock


def temporary_places() -> Iterator[Path]:
    """The temporary folder and then, as that is often on the disk that is full, memory."""
    with contextlib.suppress(FileNotFoundError):
        yield Path(tempfile.gettempdir())
    if (memory := Path("/dev/shm")).is_dir():
        yield memory


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """Like `tempfile.TemporaryDirectory`, but if this process is killed a later one removes it."""
    lock = new_folder(Path(tempfile.gettempdir()))
    try:
        yield lock.folder
    finally:
        lock.release()
