"""Where hal keeps things, and writing and hashing files safely."""

import contextlib
import errno
import functools
import json
import os
import re
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import platformdirs
import xxhash

_APPLICATION = "inference-hal"
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH
_PARTIAL_FILE = re.compile(r"\..*\.[0-9a-f]{12}\.partial", re.DOTALL)
_OWN_DESCRIPTORS = "/proc/self/fd"

ABANDONED_AFTER = 3600
"""Seconds after which something half written, with no sign of its writer, is removed."""
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def data_folder() -> Path:
    if home := os.environ.get("HAL_HOME"):
        return Path(home).expanduser().absolute()
    return platformdirs.user_data_path(_APPLICATION)


def cache_folder() -> Path:
    if os.environ.get("HAL_HOME"):
        return data_folder() / "cache"
    return platformdirs.user_cache_path(_APPLICATION)


def reserve_standard_descriptors() -> None:
    """Open the null device for any that is closed, or what is printed would land in our files."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def hold_open(path: Path, held: contextlib.ExitStack, flags: int = 0) -> int:
    """A descriptor that closes with `held`, unless a daemon has closed it and reused its number."""
    descriptor = os.open(path, os.O_RDONLY | flags)
    opened = os.fstat(descriptor)

    @held.callback
    def close() -> None:
        with contextlib.suppress(OSError):
            if os.path.samestat(opened, os.fstat(descriptor)):
                os.close(descriptor)

    return descriptor


def make_private_folder(folder: Path) -> None:
    """Like `mkdir -p`, but other users get no access to what it makes, whatever the umask."""
    if not folder.is_dir():
        make_private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def bar_other_writers(folder: Path) -> None:
    """Undo what a loose umask, or an archive's own modes, did to everything in a folder."""
    for path in folder.rglob("*"):
        mode = path.lstat().st_mode
        if mode & _OTHERS_WRITE and not stat.S_ISLNK(mode):
            path.chmod(mode & ~_OTHERS_WRITE)


def _is_own_group(group: int) -> bool:
    """Many systems give each user a group of their own, and a umask that lets it write."""
    if sys.platform == "win32":
        return False
    import grp
    import pwd

    with contextlib.suppress(KeyError):
        user, found = pwd.getpwuid(os.geteuid()).pw_name, grp.getgrgid(group)
        return found.gr_name == user and set(found.gr_mem) <= {user}
    return False


def other_writers(folder: Path, sticky_is_enough: bool = False) -> str:
    """How another user, root aside, could change what is in a folder, or "" if none can."""
    if sys.platform == "win32":
        return ""
    status = folder.stat()
    if status.st_uid not in (0, os.geteuid()):
        return f"{folder} belongs to another user"
    if sticky_is_enough and status.st_mode & stat.S_ISVTX:
        return ""
    by_group = status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    if by_group or status.st_mode & stat.S_IWOTH:
        return f"other users can write to {folder}"
    return ""


@functools.lru_cache(maxsize=256)
def sweep_once(folder: Path) -> None:
    """Remove what killed writers left."""
    long_ago = time.time() - ABANDONED_AFTER
    with contextlib.suppress(OSError), os.scandir(folder) as items:
        for item in items:
            if _PARTIAL_FILE.fullmatch(item.name) and item.stat().st_mtime < long_ago:
                os.unlink(item)


def _create(partial: Path, mode: int) -> int:
    """A file with no name yet where the system has them, so that a kill seldom leaves one."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OWN_DESCRIPTORS):
        with contextlib.suppress(OSError):
            return os.open(partial.parent, os.O_TMPFILE | os.O_WRONLY, mode)
    return os.open(partial, os.O_CREAT | os.O_EXCL | os.O_WRONLY | getattr(os, "O_BINARY", 0), mode)


@contextlib.contextmanager
def replacing(path: Path, follow_link: bool = True, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Write a file so that, whatever happens, readers find the old one or the new one, whole.

    It keeps the old one's permissions. A new one gets `mode`, less the umask.
    """
    target = Path(os.path.realpath(path)) if follow_link else path
    if target.exists() and not target.is_file():
        with target.open("wb") as device:
            yield device
        return
    partial = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.partial")
    old_mode = target.stat().st_mode & 0o777 if target.exists() else None
    sweep_once(target.parent)
    try:
        with open(_create(partial, mode if old_mode is None else old_mode), "wb") as file:
            yield file
            file.flush()
            number = file.fileno()
            os.fsync(number)
            if not partial.exists():
                # The descriptor argument only makes Python use the call that follows links.
                os.link(f"{_OWN_DESCRIPTORS}/{number}", partial, src_dir_fd=number)
        if old_mode is not None:
            partial.chmod(old_mode)
        partial.replace(target)
    except OSError as error:
        if error.errno in NO_ROOM or str(partial) in (str(error.filename), str(error.filename2)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def digest_bytes(content: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def digest_json(value: object) -> str:
    return digest_bytes(json.dumps(value, sort_keys=True, default=str).encode())


def digest_file(path: Path) -> str:
    digest, chunk = xxhash.xxh3_128(), bytearray(1 << 18)
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(chunk):
            digest.update(memoryview(chunk)[:size])
    return digest.hexdigest()
