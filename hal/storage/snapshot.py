"""Files as they were when they were read, whatever happens to them later."""

import contextlib
import functools
import os
import shutil
import sys
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hal.errors import ModelError
from hal.storage import files
from hal.storage.cache import Build, Cache, CacheEntry
from hal.system import forking

MAX_IN_MEMORY = 16 << 20
MAX_COPIED = 1 << 30


def _stamp(path: Path) -> object:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _can_hold_open(count: int) -> bool:
    if sys.platform == "win32":  # There it would keep the caller from replacing them.
        return False
    return count < os.sysconf("SC_OPEN_MAX") // 4


def _copy_open_file(source: int, target: Path) -> None:
    if sys.platform == "win32":
        raise NotImplementedError
    with target.open("wb") as file:  # By offset, since forked processes share the position.
        while chunk := os.pread(source, 1 << 20, file.tell()):
            file.write(chunk)


class Snapshot:
    """Gives the original files until one changes. After `keep`, it then gives copies."""

    def __init__(self, name: str) -> None:
        self.digests: dict[str, str] = {}
        self._name = name
        self._paths: dict[str, Path] = {}
        self._stamps: dict[Path, object] = {}
        self._writers: dict[str, Callable[[Path], object]] = {}
        self._copies: CacheEntry | None = None
        self._cache = Cache(None)
        self._lock = forking.Lock()

    def add(self, key: str, path: Path) -> None:
        """`key` is its relative path among the copies, or "" for the main file."""
        try:
            self._stamps[path] = _stamp(path)
            self._paths[key], self.digests[key] = path, files.digest_file(path)
        except OSError as error:
            raise ModelError(f"can't read {path}: {error.strerror}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self._name,), {"digests": self.digests, "_paths": dict(self.paths())}

    def keep(self, cache: Cache) -> Callable[[], object]:
        """Protect the files until the function returned is called.

        Small ones are held in memory, and larger ones copied once into the cache. The largest are
        only held open, which protects them from all but being overwritten in place.
        """
        if self._writers or not self.paths():
            return lambda: None
        held, self._cache = contextlib.ExitStack(), cache
        close = weakref.finalize(self, held.close)
        with contextlib.suppress(OSError, ModelError):  # With no room, a model still runs.
            size = sum(path.stat().st_size for path in self._paths.values())
            for key, path in self._paths.items():
                if size <= MAX_IN_MEMORY:
                    self._writers[key] = functools.partial(Path.write_bytes, data=path.read_bytes())
                elif _can_hold_open(len(self._paths)):
                    file = files.hold_open(path, held)
                    self._writers[key] = functools.partial(_copy_open_file, file)
                else:
                    self._writers[key] = functools.partial(shutil.copyfile, path)
            if MAX_IN_MEMORY < size <= MAX_COPIED:
                self._copies = self._fetch_copies(check=False)  # They are checked when needed.

        def release() -> None:
            self._writers, self._copies = {}, None
            close()

        return release

    def guarded(self, build: Build) -> Build:
        """`build` starts again if a file changes under it, or the cache would get another model."""

        def attempt(folder: Path) -> dict[str, Any]:
            while True:
                before = self.paths()
                try:
                    record = build(folder)
                    if self.paths(by_content=True) is before:
                        return record
                except Exception:
                    if self.paths() is before:
                        raise
                for item in folder.iterdir():
                    (shutil.rmtree if item.is_dir() else os.unlink)(item)

        return attempt

    def paths(self, by_content: bool = False) -> Mapping[str, Path]:
        """Raises ModelError if the files can't be had. Time stamps are trusted by default."""
        with self._lock:
            if changed := self._changed(self._paths, by_content):
                lost = f"{changed} has changed since it was loaded: load the model again"
                if self._writers.keys() != self._paths.keys():
                    raise ModelError(lost)
                try:
                    self._copies = self._fetch_copies(check=True)
                except ModelError as error:
                    raise ModelError(lost) from error
                self._paths = self._in(self._copies.folder.resolve())
            return self._paths

    def _changed(self, paths: Mapping[str, Path], by_content: bool = False) -> Path | None:
        for key, path in paths.items():
            try:
                stamp = _stamp(path)
                suspect = by_content or stamp != self._stamps.get(path)
                if suspect and files.digest_file(path) != self.digests[key]:
                    return path
            except OSError:
                return path
            self._stamps[path] = stamp
        return None

    def _in(self, folder: Path) -> dict[str, Path]:
        return {key: folder / "files" / (key or self._paths[""].name) for key in self._paths}

    def _fetch_copies(self, check: bool) -> CacheEntry:
        def build(folder: Path) -> dict[str, object]:
            for key, copy in self._in(folder).items():
                files.make_private_folder(copy.parent)
                self._writers[key](copy)
            if self._changed(self._in(folder)):
                raise ModelError(f"{self._name} was overwritten in place")
            return {}

        key = files.digest_json(["copy", self._paths[""].name, self.digests])
        return self._cache.fetch(key, build, model=self._name, backend="", check=check)
