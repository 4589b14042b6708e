"""The cache of converted networks: one folder for each key, whole or absent.

An entry is built under a temporary name and then renamed. Whoever uses it holds a shared lock on
its folder, which is how eviction knows to spare it.
"""

import contextlib
import errno
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hal.errors import ContextError, Error, ModelError, RunTimeoutError
from hal.storage import files, locking

DEFAULT_LIMIT_MB = 10_240
MAX_ENTRIES = 2000
# Only these and hal's temporary folders are ever deleted, so `cache_dir` may hold other things too.
_ENTRY = ".hal-entry"
_SHARED = ".hal-shared"  # A runtime fills it for all models, so it has no manifest.
_MANIFEST = "manifest.json"
_NEARLY_FULL = 1 << 30
_LAST_BLOCK = 4096

Build = Callable[[Path], dict[str, Any]]


def _write_checksummed(path: Path, value: object) -> None:
    with files.replacing(path, mode=0o600) as file:
        file.write(json.dumps([files.digest_json(value), value]).encode())


def _read_checksummed(path: Path) -> Any:
    """What `_write_checksummed` wrote, or None if it is missing or has changed."""
    with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
        checksum, value = json.loads(path.read_bytes())
        if checksum == files.digest_json(value):
            return value
    return None


def _valid_manifest(folder: Path, check: bool = True) -> Any:
    """None unless the folder has just what was stored under its name."""
    manifest = _read_checksummed(folder / _MANIFEST)
    with contextlib.suppress(OSError, LookupError, TypeError):
        digests = manifest["files"].items() if check else ()
        if manifest["folder"] == folder.name and all(
            files.digest_file(folder / name) == digest for name, digest in digests
        ):
            return manifest
    return None


class CacheEntry:
    """A folder of prepared files, kept from eviction until it is released."""

    def __init__(self, lock: locking.FolderLock, persistent: bool) -> None:
        self._lock = lock
        self.release = lock.release
        self.folder = lock.folder
        self.persistent = persistent
        self.record: dict[str, Any] = {}

    def check_unchanged(self) -> None:
        """For a network that is opened again, perhaps long after its entry was fetched."""
        if not (_valid_manifest(self.folder) if self.persistent else self.folder.exists()):
            raise ModelError(f"{self.folder} was changed or removed: load the model again")

    def read_note(self, name: str) -> Any:
        """Notes are what is learnt about an entry after it was built."""
        files.sweep_once(self.folder)  # A note that is complete is never written again.
        return _read_checksummed(self.folder / f"{name}.note")

    def write_note(self, name: str, value: object) -> None:
        if self.persistent:
            with contextlib.suppress(OSError):  # Losing a note only means learning it again.
                _write_checksummed(self.folder / f"{name}.note", value)


@dataclass(frozen=True)
class Listing:
    key: str
    model: str
    backend: str
    bytes: int
    last_used: float


def _size(folder: Path) -> int:
    """Weights that several entries link to count for a share in each."""
    statuses = (
        os.lstat(os.path.join(parent, name))
        for parent, _, names in os.walk(folder)
        for name in names
    )
    return sum(status.st_size // max(1, status.st_nlink) for status in statuses)


def _limit() -> int:
    text = os.environ.get("HAL_CACHE_MB") or str(DEFAULT_LIMIT_MB)
    if not text.isdecimal():
        raise ContextError(f"HAL_CACHE_MB must be a whole number of megabytes, not {text!r}")
    return int(text) << 20


class _LowSpace(OSError):
    """A build failed on a disk with little room. Runtimes seldom say if that was why."""

    def __init__(self, failure: Error, free: int) -> None:
        super().__init__(errno.ENOSPC, f"only {free >> 20} MiB are free")
        self.failure = failure
        self.free = free


def _build_in(parent: Path, build: Build, persistent: bool) -> CacheEntry:
    entry = CacheEntry(locking.new_folder(parent), persistent)
    try:
        try:
            entry.record = build(entry.folder)
        except Error as error:
            free = shutil.disk_usage(parent).free
            if free < _NEARLY_FULL and not isinstance(error, RunTimeoutError):
                raise _LowSpace(error, free) from error
            raise
        # A runtime that ignores a failed write leaves a short file, and no room for this one.
        if any(entry.folder.iterdir()):
            with tempfile.TemporaryFile(dir=entry.folder, buffering=0) as file:
                file.write(bytes(_LAST_BLOCK))
    except BaseException:
        entry.release()
        raise
    return entry


def _build_temporary(build: Build, model: str) -> CacheEntry:
    failures: dict[Path, OSError] = {}
    for place in locking.temporary_places():
        try:
            return _build_in(place, build, persistent=False)
        except OSError as error:
            failures[place] = error
    places = "; ".join(f"{place}: {error.strerror or error}" for place, error in failures.items())
    for failure in failures.values():
        if isinstance(failure, _LowSpace) and failure.free:
            failure.failure.args = (f"{failure.failure}\nIt may have lacked room ({places})",)
            raise failure.failure
    raise ModelError(
        f"there is nowhere to prepare {model} ({places}): free some space, or set cache_dir or "
        "TMPDIR to a folder that can be written"
    )


class Cache:
    """With no folder, or one that can't be used, entries last only until they are released."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.problem = ""
        """Why an entry couldn't be stored, if that has happened."""

    def fetch(
        self, key: str, build: Build, *, model: str, backend: str, check: bool = True
    ) -> CacheEntry:
        """The entry for `key`. If there is no valid one, `build` fills an empty folder.

        Without `check`, the checksums of its files are left to the caller.
        """
        if self.folder:
            target = self.folder / (key + _ENTRY)
            try:
                files.make_private_folder(self.folder)
                # Checksums show accidents, but whoever can write an entry can write those too.
                if risk := files.other_writers(self.folder, sticky_is_enough=True):
                    self.problem = f"{risk}, so it can't be trusted: use a folder of your own"
                elif entry := self._find(target, check):
                    return entry
                elif not self.problem:
                    return self._store(target, build, model, backend)
            except OSError as error:
                self.problem = f"can't write to {self.folder}: {error.strerror or error}"
        return _build_temporary(build, model)

    def _find(self, folder: Path, check: bool = True) -> CacheEntry | None:
        try:
            if files.other_writers(folder):
                locking.remove(folder)
            entry = CacheEntry(locking.FolderLock(folder), persistent=True)
        except OSError:
            return None
        if manifest := _valid_manifest(folder, check):
            entry.record = manifest["record"]
            with contextlib.suppress(OSError):
                os.utime(folder)
            return entry
        entry.release()
        with contextlib.suppress(OSError):
            locking.remove(folder)
        return None

    def _store(self, target: Path, build: Build, model: str, backend: str) -> CacheEntry:
        limit = _limit()
        entry = _build_in(target.parent, build, persistent=True)
        partial = entry.folder
        try:
            # Through JSON, so that the first load sees just what later ones will.
            entry.record = json.loads(json.dumps(entry.record))
            files.bar_other_writers(partial)
            digests = {
                path.relative_to(partial).as_posix(): files.digest_file(path)
                for path in partial.rglob("*")
                if path.is_file()
            }
            manifest = {"model": model, "backend": backend, "folder": target.name, "files": digests}
            _write_checksummed(partial / _MANIFEST, manifest | {"record": entry.record})
            entry.folder = partial.rename(target)
        except BaseException as error:
            entry.release()
            if isinstance(error, OSError) and (winner := self._find(target)):
                return winner
            raise
        self._evict(limit)
        return entry

    def _by_age(self) -> Iterator[tuple[float, Path, int]]:
        found = []
        for folder in self.folder.glob("*.hal-*") if self.folder else ():
            with contextlib.suppress(OSError):
                if folder.suffix in (_ENTRY, _SHARED):
                    found.append((folder.stat().st_mtime, folder, _size(folder)))
        yield from sorted(found)

    def _evict(self, limit: int) -> None:
        entries = list(self._by_age())
        count, total = len(entries), sum(size for _, _, size in entries)
        for _, folder, size in entries:
            if (total > limit or count > MAX_ENTRIES) and locking.remove_if_idle(folder):
                count, total = count - 1, total - size
        if count < len(entries):  # Their shares of common weights have passed to those that stay.
            self._evict(limit)

    def listings(self) -> Iterator[Listing]:
        """Every entry, least recently used first."""
        for last_used, folder, size in self._by_age():
            name = f"({folder.stem if folder.suffix == _SHARED else 'damaged'})"
            manifest = _read_checksummed(folder / _MANIFEST) or {"model": name, "backend": ""}
            yield Listing(folder.stem, manifest["model"], manifest["backend"], size, last_used)

    def clear(self) -> None:
        """Remove every entry that no session is using."""
        self._evict(-1)
        if self.folder:
            locking.sweep(self.folder)
