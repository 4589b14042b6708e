"""Reading a model from a path or from memory."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import os
import stat
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, TypeAlias

from hal.config import registry
from hal.errors import BackendUnavailableError, ModelError
from hal.model.description import Description
from hal.storage import files
from hal.storage.cache import Cache
from hal.storage.fingerprint import own_code
from hal.storage.snapshot import Snapshot

if TYPE_CHECKING:
    import onnx

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto"

MAX_ONNX_BYTES = 2**31 - 1  # Protobuf's limit. Larger models keep their weights in external data.
MAX_CONSTANT_BYTES = 2 << 30
MAX_GROWTH = 64
"""A model's constants may take that many bytes, and this many more for each byte of its files."""
_DESCRIBERS = {"onnx": "hal.model.onnx_format", "tflite": "hal.model.tflite_format"}
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer, not the model: run `git lfs pull` to fetch it",
    b"<!doctype html": "a web page, not a model: download the raw file",
    b"<html": "a web page, not a model: download the raw file",
    b"pk\x03\x04": "a zip archive, such as a PyTorch checkpoint: unpack it or export it to ONNX",
}


@dataclass(frozen=True)
class SideFile:
    """What a recipe wrote in place of an ONNX model. Its checksum has been checked."""

    path: Path
    """Where it was read from. Use `content`, which can't change."""
    content: bytes = field(repr=False)
    digest: str

    @property
    def format(self) -> str:
        """The recipe's `side_file`."""
        return self.path.suffix.removeprefix(".")


@dataclass(frozen=True)
class Model:
    """A model that has been read and checked, from a file or from memory."""

    format: str
    """`onnx`, `tflite`, or the extension of a runtime's own format."""
    origin: Path | None
    """The path that the caller gave. To open the model, use `path`."""
    content: bytes | None = field(repr=False)
    """The model, if it was given in memory. Otherwise there is a `path`."""
    snapshot: Snapshot = field(repr=False)
    description: Description = field(default_factory=Description, repr=False)
    """Empty for a runtime's own format, which only its driver can describe."""
    size: int = 0
    """In bytes, with the external data."""
    side_file: SideFile | None = None
    """Set if the tuned entry in use came from a recipe of this backend's that writes one."""

    @property
    def name(self) -> str:
        """For messages."""
        return str(self.origin) if self.origin else "the model given in memory"

    @property
    def path(self) -> Path | None:
        """The caller's file or, if that has changed since it was read, a copy of what it held."""
        return self.snapshot.paths().get("")

    @property
    def external_files(self) -> Mapping[str, Path]:
        """The real file behind each location of external data."""
        return {location: path for location, path in self.snapshot.paths().items() if location}

    @property
    def digests(self) -> Mapping[str, str]:
        """Of the model itself under "", and of its external data by location."""
        return self.snapshot.digests

    @property
    def digest(self) -> str:
        """A checksum of the model, its external data and its side file."""
        return files.digest_json(
            [self.digests, side.digest] if (side := self.side_file) else self.digests
        )

    @property
    def identity(self) -> str:
        """Like `digest`, but unchanged by metadata, such as embedded tuning."""
        own = self.description.digest_without_metadata or self.digests[""]
        return files.digest_json({**self.digests, "": own})

    @property
    def file_mode(self) -> int:
        """For a file with its weights, which no one may read who can't read the model itself."""
        try:
            return self.origin.stat().st_mode & 0o666 | 0o600 if self.origin else 0o600
        except OSError:
            return 0o600

    def read(self) -> bytes:
        """The model's own bytes, without its external data."""
        try:
            return path.read_bytes() if (path := self.path) else self.content or b""
        except OSError as error:
            raise ModelError(f"can't read {self.name}: {error.strerror}") from None

    def metadata(self, description: Description) -> dict[str, str]:
        """Values that are too long for its description are read from the model again."""
        kept = {key: text for key, text in description.metadata.items() if text is not None}
        if len(kept) == len(description.metadata):
            return kept
        from hal.model.onnx_format import metadata_of

        return metadata_of(self.proto())

    def proto(self) -> onnx.ModelProto:
        """A fresh copy of an ONNX model. Its external data stays in `external_files`."""
        from hal.model.onnx_format import parse

        return parse(self.read(), self.name)

    def with_side_file(self, path: Path) -> Model:
        if _peek(path)[1] > MAX_ONNX_BYTES:
            raise ModelError(f"{path} is over the 2 GiB limit for a side file")
        try:
            content = path.read_bytes()
        except OSError as error:
            raise ModelError(f"can't read {path}: {error.strerror}") from None
        side_file = SideFile(path, content, files.digest_bytes(content))
        return dataclasses.replace(self, side_file=side_file)

    def check_unchanged(self) -> None:
        """Raise if reading the files again would give another model than the one loaded."""
        self.snapshot.paths(by_content=True)


def _peek(path: Path) -> tuple[bytes, int]:
    """A file's first bytes and its size."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{path} is not a file: name the model's file itself")
        with path.open("rb") as file:
            return file.read(64), status.st_size
    except OSError as error:
        raise ModelError(f"can't read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ModelError(f"can't read {str(path)!r}: {error}") from None


def _format(head: bytes, path: Path | None, name: str, formats: tuple[str, ...]) -> str:
    if not head:
        raise ModelError(f"{name} is empty: download or export it again")
    for start, what in _IMPOSTORS.items():
        if head.lstrip().lower().startswith(start):
            raise ModelError(f"{name} is {what}")
    extension = path.suffix.lower().removeprefix(".") if path else ""
    if head[4:8] == b"TFL3" or extension == "tflite":
        return "tflite"
    like_onnx = head[0] == 8 and head[1:2] != b"\0"  # Its first field is the IR version.
    if like_onnx and (extension == "onnx" or extension not in formats):
        return "onnx"
    if not like_onnx and extension != "onnx" and extension in formats:
        return extension
    found = "onnx"
    for plugin in registry.names():  # Only now, since importing every plugin takes time.
        with contextlib.suppress(BackendUnavailableError):
            backend = registry.plugin(plugin).backend
            for kind, identifier in backend.file_identifiers.items():
                if head[4:8] == identifier:
                    return kind
            if extension in {*backend.formats} - {"onnx", *backend.file_identifiers}:
                found = extension
    return found


def _external_file(model: Model, location: str, needed: int) -> tuple[Path, int]:
    what = f"external data {location!r} of {model.name}"
    if model.origin is None:
        raise ModelError(f"{what} can't be found without a folder: load the model by its path")
    written = PureWindowsPath(location)  # Reads both kinds of separator.
    if not location or "\0" in location or written.anchor or ".." in written.parts:
        raise ModelError(f"{what} must be a relative path without '..'")
    # The second folder is where a Hugging Face cache's links lead.
    folders = (model.origin.parent.resolve(), model.origin.resolve().parent)
    path = next((f / location for f in folders if os.path.exists(f / location)), None)
    if path is None:
        raise ModelError(f"{what} is missing: put that file in {model.origin.parent}")
    path = path.resolve()
    if not any(path.is_relative_to(folder) for folder in folders):
        raise ModelError(f"{what} is a link that leads out of the model's folder, to {path}")
    head, size = _peek(path)
    if head.startswith(b"version https://git-lfs"):
        raise ModelError(f"{what} is a Git LFS pointer: run `git lfs pull` to fetch it")
    if size < needed:
        raise ModelError(f"{what} is truncated: it has {size} bytes of {needed}")
    return path, size


def _describe(model: Model, cache: Cache) -> Description:
    def describe() -> Description:
        describer = importlib.import_module(_DESCRIBERS[model.format]).describe
        try:
            description: Description = describer(model.read(), model.name)
            # Protobuf hands over text that isn't UTF-8 as bytes.
            "".join(spec.name for spec in (*description.inputs, *description.outputs))
            "".join(text for node in description.nodes for text in node)
            "".join([*description.operators, *description.external_data, description.tuning or ""])
            Description.from_json(description.to_json())
        except (ValueError, LookupError, TypeError, AttributeError, struct.error) as error:
            raise ModelError(f"{model.name} is truncated or damaged ({error})") from None
        return description

    if cache.folder is None:
        return describe()
    key = files.digest_json([model.digest, own_code()])
    entry = cache.fetch(key, lambda _: describe().to_json(), model=model.name, backend="")
    entry.release()
    return Description.from_json(entry.record)


def _serialised(source: object) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    import onnx

    if not isinstance(source, onnx.ModelProto):
        raise ModelError(
            f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}"
        )
    try:
        return bytes(source.SerializeToString())
    except Exception as error:
        raise ModelError(
            f"the model can't be serialised ({error}): if it is over 2 GiB, "
            "save it with external data and load it by its path"
        ) from None


def read_model(source: ModelSource, cache: Cache, formats: tuple[str, ...] = ()) -> Model:
    """`formats` are the likely ones. A file in no plugin's format is taken to be ONNX."""
    if isinstance(source, str | os.PathLike):
        path, content = Path(os.fsdecode(source)).absolute(), None
        head, size = _peek(path)
    else:
        path, content = None, _serialised(source)
        head, size = content[:64], len(content)
    model = Model("onnx", path, content, Snapshot(str(path)), size=size)
    model = dataclasses.replace(model, format=_format(head, path, model.name, formats))
    if model.format == "onnx" and size > MAX_ONNX_BYTES:
        raise ModelError(f"{model.name} is over ONNX's 2 GiB limit: save it with external data")
    if path:
        model.snapshot.add("", path)
    else:
        model.snapshot.digests[""] = files.digest_bytes(content or b"")
    if model.format not in _DESCRIBERS:
        return model
    description = _describe(model, cache)
    for location, needed in description.external_data.items():
        file, its_size = _external_file(model, location, needed)
        model.snapshot.add(location, file)
        size += its_size
    if description.constant_bytes > MAX_CONSTANT_BYTES + MAX_GROWTH * size:
        raise ModelError(
            f"{model.name} has {size:,} bytes, and its constants would grow past the limit, "
            f"which is {MAX_CONSTANT_BYTES >> 30} GiB and {MAX_GROWTH} times that size"
        )
    return dataclasses.replace(model, description=description, size=size)
