"""The cache of converted networks: one folder for each key, whole or absent.

An entry is built under a temporary name and then renamed. Whoever uses it holds a shared lock on
its folder, which is how eviction knows to spare it.
"""

import contextlib
import functools
import json
import os
import shutil
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hal import files
from hal.errors import ContextError

if sys.platform != "win32":
    import fcntl

DEFAULT_LIMIT_MB = 10_240
MAX_ENTRIES = 2000
# Only folders with these endings are ever deleted, so `cache_dir` may hold other things too.
_ENTRY, _PARTIAL = ".hal-entry", ".hal-partial"
_MANIFEST = "manifest.json"
_ABANDONED_AFTER = 60

Build = Callable[[Path], dict[str, Any]]


def _lock(folder: Path, exclusive: bool = False) -> int | None:
    if sys.platform == "win32":
        return None  # A folder with open files can't be renamed there, which serves as well.
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _unlock(descriptor: int | None) -> None:
    if descriptor is not None:
        os.close(descriptor)


def _remove(folder: Path) -> None:
    doomed = folder.with_name(os.urandom(8).hex() + _PARTIAL)
    folder.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)


def _remove_if_idle(folder: Path) -> bool:
    try:
        descriptor = _lock(folder, exclusive=True)
        try:
            _remove(folder)
        finally:
            _unlock(descriptor)
    except OSError:
        return False
    return True


def _sweep(folder: Path) -> None:
    """Remove what killed processes left half built."""
    for partial in folder.glob(f"*{_PARTIAL}"):
        with contextlib.suppress(OSError):
            if (
                not partial.is_symlink()
                and partial.stat().st_mtime < time.time() - _ABANDONED_AFTER
            ):
                _remove_if_idle(partial)


_sweep_once = functools.cache(_sweep)


def _write_sealed(path: Path, value: object) -> None:
    with files.replacing(path) as file:
        file.write(json.dumps([files.digest_json(value), value]).encode())


def _read_sealed(path: Path) -> Any:
    """What `_write_sealed` wrote, or None if it is missing or has changed."""
    with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
        seal, value = json.loads(path.read_bytes())
        if seal == files.digest_json(value):
            return value
    return None


def _let_go(descriptor: int | None, scratch: Path | None, owner: int) -> None:
    _unlock(descriptor)
    if scratch and os.getpid() == owner:
        _remove_if_idle(scratch)


class Entry:
    """A folder of prepared files, kept from eviction until it is released."""

    def __init__(self, folder: Path, persistent: bool) -> None:
        self.folder = folder
        self.persistent = persistent
        self.record: dict[str, Any] = {}
        scratch = None if persistent else folder
        self.release = weakref.finalize(self, _let_go, _lock(folder), scratch, os.getpid())

    def read_note(self, name: str) -> Any:
        """Notes are what is learnt about an entry after it was built."""
        return _read_sealed(self.folder / f"{name}.note")

    def write_note(self, name: str, value: object) -> None:
        if self.persistent:
            with contextlib.suppress(OSError):  # Losing a note only means learning it again.
                _write_sealed(self.folder / f"{name}.note", value)


@dataclass(frozen=True)
class Listing:
    key: str
    model: str
    backend: str
    bytes: int
    last_used: float


def _size(folder: Path) -> int:
    return sum(
        os.lstat(os.path.join(parent, name)).st_size
        for parent, _, names in os.walk(folder)
        for name in names
    )


def _limit() -> int:
    text = os.environ.get("HAL_CACHE_MB") or str(DEFAULT_LIMIT_MB)
    if not text.isdecimal():
        raise ContextError(f"HAL_CACHE_MB must be a whole number of megabytes, not {text!r}")
    return int(text) << 20


class Cache:
    """With no folder, or one that can't be written, entries last only until they are released."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.problem = ""
        """Why an entry couldn't be stored, if that has happened."""

    def fetch(self, key: str, build: Build, *, model: str, backend: str) -> Entry:
        """The entry for `key`. If there is no sound one, `build` fills an empty folder."""
        if self.folder and (entry := self._find(self.folder / (key + _ENTRY))):
            return entry
        if self.folder and not self.problem:
            try:
                return self._store(self.folder / (key + _ENTRY), build, model, backend)
            except OSError as error:
                self.problem = f"can't write to {self.folder}: {error.strerror or error}"
        _sweep_once(Path(tempfile.gettempdir()))
        entry = Entry(Path(tempfile.mkdtemp(_PARTIAL)), persistent=False)
        try:
            entry.record = build(entry.folder)
        except BaseException:
            entry.release()
            raise
        return entry

    def _find(self, folder: Path) -> Entry | None:
        try:
            entry = Entry(folder, persistent=True)
        except OSError:
            return None
        manifest = _read_sealed(folder / _MANIFEST)
        with contextlib.suppress(OSError):
            if manifest and all(
                files.digest_file(folder / name) == digest
                for name, digest in manifest["files"].items()
            ):
                entry.record = manifest["record"]
                with contextlib.suppress(OSError):
                    os.utime(folder)
                return entry
        entry.release()
        with contextlib.suppress(OSError):
            _remove(folder)
        return None

    def _store(self, target: Path, build: Build, model: str, backend: str) -> Entry:
        limit = _limit()
        files.make_private_folder(target.parent)
        partial = Path(tempfile.mkdtemp(_PARTIAL, dir=target.parent))
        entry = Entry(partial, persistent=True)
        try:
            # Through JSON, so that the first load sees just what later ones will.
            entry.record = json.loads(json.dumps(build(partial)))
            digests = {
                path.relative_to(partial).as_posix(): files.digest_file(path)
                for path in partial.rglob("*")
                if path.is_file()
            }
            manifest = {"model": model, "backend": backend, "files": digests}
            _write_sealed(partial / _MANIFEST, manifest | {"record": entry.record})
            try:
                entry.folder = partial.rename(target)
            except OSError:
                entry.release()
                if rival := self._find(target):
                    return rival
                raise
        except BaseException:
            entry.release()
            raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        self._evict(limit)
        return entry

    def _by_age(self) -> Iterator[tuple[float, Path, int]]:
        found = []
        for folder in self.folder.glob(f"*{_ENTRY}") if self.folder else ():
            with contextlib.suppress(OSError):
                found.append((folder.stat().st_mtime, folder, _size(folder)))
        yield from sorted(found)

    def _evict(self, limit: int) -> None:
        entries = list(self._by_age())
        count, total = len(entries), sum(size for _, _, size in entries)
        for _, folder, size in entries:
            if (total > limit or count > MAX_ENTRIES) and _remove_if_idle(folder):
                count, total = count - 1, total - size
        if self.folder:
            _sweep(self.folder)

    def listings(self) -> Iterator[Listing]:
        """Every entry, least recently used first."""
        for last_used, folder, size in self._by_age():
            manifest = _read_sealed(folder / _MANIFEST) or {"model": "(damaged)", "backend": ""}
            yield Listing(folder.stem, manifest["model"], manifest["backend"], size, last_used)

    def clear(self) -> None:
        """Remove every entry that no session is using."""
        self._evict(-1)
