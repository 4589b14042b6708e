"""The output folder: one job at a time, whole files only, and nobody else's files touched."""

import contextlib
import os
import stat
import struct
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, Self

from hal.errors import InputError, RunError
from hal.storage import files
from hal.tools.folders.listing import InputFolder

_MARK = b"hal run 1"
_FIELD_ID = 0x6C68
_FIELD = struct.Struct(f"<HH{len(_MARK)}s16s16s16s")
_ZIP_HEADER = struct.Struct("<4s22xH2x")
_LOCK = ".hal-run.lock"
_HEAD_BYTES = 2048

Write = Callable[[IO[bytes]], object]
"""Puts an output into a file."""


class Provenance(NamedTuple):
    """Where an output came from. There is no other record of a job's progress.

    It is three digests, in a zip extra field at the head of the file, which survives a cut.
    """

    setup: str
    """Of the model and how it was run."""
    input: str
    name: str
    """Of the file's name, since a copy that someone made under another is theirs."""

    def label(self) -> bytes:
        return _FIELD.pack(_FIELD_ID, _FIELD.size - 4, _MARK, *map(bytes.fromhex, self))

    @classmethod
    def at_head(cls, head: bytes) -> Self | None:
        try:
            signature, name_length = _ZIP_HEADER.unpack_from(head)
            field_id, _, mark, *digests = _FIELD.unpack_from(head, _ZIP_HEADER.size + name_length)
        except struct.error:
            return None
        if (signature, field_id, mark) != (b"PK\x03\x04", _FIELD_ID, _MARK):
            return None
        return cls(*[digest.hex() for digest in digests])


def name_digest(name: str) -> str:
    return files.digest_bytes(os.fsencode(os.path.basename(name)))


class OutputFolder:
    def __init__(self, folder: Path, inputs: InputFolder) -> None:
        self.path = Path(os.path.realpath(folder))
        self._root = os.path.join(self.path, "")
        self._inputs = inputs
        self.used_before = os.path.exists(self._root + _LOCK)
        self._ready: str | None = None
        # Always the same, so that a resumed job replaces the one that a kill left. But a job whose
        # folder is inside this one holds another lock, and so needs another name.
        self._partial = f".hal-run.{files.digest_bytes(os.fsencode(self.path))[:12]}.partial"

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        import filelock

        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise RunError(
                f"another job is writing to {self.path}: wait for it, or name another folder"
            ) from None
        with lock:
            yield

    def provenance(self, name: str) -> Provenance | None:
        """That of the output under this name, if any. It raises if something else is there."""
        path = self._root + name
        try:
            status = os.lstat(path)
        except FileNotFoundError:
            return None
        if stat.S_ISREG(status.st_mode):
            if not status.st_size:
                return None  # As a power cut leaves an output. There is nothing in it to lose.
            with open(path, "rb", buffering=0) as file:
                provenance = Provenance.at_head(file.read(_HEAD_BYTES))
            if provenance and provenance.name == name_digest(name):
                return provenance
        raise InputError(
            "its output would replace a file that hal didn't write there: "
            "move that file, or name another output folder"
        )

    def is_whole(self, name: str) -> bool:
        try:
            with zipfile.ZipFile(self._root + name) as archive:
                return bool(archive.filelist) and archive.testzip() is None
        except Exception:  # Whatever the damage, the answer is to make it again.
            return False

    def prepare(self, name: str) -> None:
        """Raise if a link or the way that the folders nest would put this among the inputs."""
        folder = os.path.dirname(name)
        if folder != self._ready:
            real = Path(os.path.realpath(self._root + folder))
            read_from = os.path.realpath(self._inputs.path / folder)
            if self._inputs.holds(real) or str(real) == read_from:
                raise InputError("its output would land among the inputs: name another folder")
            self._ready = folder

    def write(self, name: str, write: Write) -> None:
        """With no fsync, which would cost more than a small run: `is_whole` makes up for it."""
        self.provenance(name)  # Again, as someone may have put a file there since.
        folder = os.path.dirname(self._root + name)
        partial = os.path.join(folder, self._partial)
        try:
            try:
                file = open(partial, "xb")  # noqa: SIM115 - closed below
            except (FileNotFoundError, FileExistsError):
                os.makedirs(folder, exist_ok=True)
                Path(partial).unlink(missing_ok=True)
                file = open(partial, "xb")  # noqa: SIM115
            with file:
                write(file)
            os.replace(partial, self._root + name)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            raise

    def remove(self, name: str) -> None:
        with contextlib.suppress(InputError):
            if self.provenance(name):
                os.unlink(self._root + name)

    def count_beyond(self, expected: int) -> int:
        """How many more outputs are here, from whichever job."""
        if sum(1 for _ in self._names("")) <= expected:
            return 0
        found = 0
        for name in self._names(""):
            with contextlib.suppress(InputError, OSError):
                found += self.provenance(name) is not None
        return max(0, found - expected)

    def _names(self, prefix: str) -> Iterator[str]:
        with contextlib.suppress(OSError, RecursionError), os.scandir(self._root + prefix) as found:
            for entry in found:
                if entry.name.endswith(".npz") and entry.is_file(follow_symlinks=False):
                    yield prefix + entry.name
                elif entry.is_dir(follow_symlinks=False) and Path(entry) != self._inputs.path:
                    yield from self._names(prefix + entry.name + os.sep)
