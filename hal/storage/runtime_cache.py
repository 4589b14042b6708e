"""A folder in a cache entry for a runtime's own cache, such as its compiled kernels.

Runtimes load a damaged file without noticing, so only files with a known checksum are left there.
"""

import contextlib
import os
from pathlib import Path

from hal.storage import files
from hal.storage.cache import CacheEntry

_NAME = "runtime-cache"


class RuntimeCache:
    def __init__(self, entry: CacheEntry) -> None:
        self._entry = entry
        self._folder = entry.folder / _NAME
        self._intact: dict[str, str] = {}

    def _files(self) -> dict[str, Path]:
        # Not rglob, which raises if the runtime in another process removes a folder meanwhile.
        found = (Path(parent, name) for parent, _, names in os.walk(self._folder) for name in names)
        return {x.relative_to(self._folder).as_posix(): x for x in found if x.is_file()}

    def checked_folder(self) -> Path | None:
        """Delete the files that have changed. None if the folder is of no use, or isn't safe."""
        self._intact = {}
        if not self._entry.persistent:
            return None
        found = self._files()
        known = (self._entry.read_note(_NAME) if found else None) or {}
        for name, path in found.items():
            try:
                if name in known and files.digest_file(path) == known[name]:
                    self._intact[name] = known[name]
                else:
                    path.unlink()
            except FileNotFoundError:  # Another process has removed it.
                pass
            except OSError:
                return None
        writable = os.access(self._folder if self._folder.exists() else self._entry.folder, os.W_OK)
        return self._folder if self._intact or writable else None

    def record_new_files(self) -> None:
        with contextlib.suppress(OSError):  # They are then written again by the next load.
            found = self._files()
            new = {name: files.digest_file(found[name]) for name in found.keys() - self._intact}
            if new:
                self._entry.write_note(_NAME, self._intact | new)
