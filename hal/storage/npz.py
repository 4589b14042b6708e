"""Inputs and outputs as NumPy files.

An `.npz` holds only plain arrays, under names that double as paths. Where that loses something (a
type, an odd name, a place in a sequence or a map), the member's comment holds it as JSON, so NumPy
reads these files as any other and `read_arrays` gives back what was written.
"""

import io
import json
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from hal.errors import InputError
from hal.storage import files
from hal.tensors import Array, Feeds, TensorSpec, dtype_kind

MAX_UNPACKED_BYTES = 4 << 30

_DAMAGE = (
    *(ValueError, LookupError, TypeError, AttributeError, EOFError, RuntimeError, OverflowError),
    *(SyntaxError, TokenError, MemoryError, struct.error, zipfile.BadZipFile, zlib.error),
)
_LONGEST_HEADER = 1 << 14
_LONGEST_NAME = 240
_LONGEST_COMMENT = 0xFFFF
_EMPTY: dict[str, Callable[[], Any]] = {"absent": lambda: None, "sequence": list, "map": dict}
_UNSAFE = re.compile(
    r"[\\\x00-\x1f\x7f-\x9f\ud800-\udfff]"
    r"|(?<![^/])(?:/|\.(?=[. ]*/))"  # A leading or doubled slash, and folders such as "..".
    r"|(?<=^.):(?![0-9]+\Z)"  # A Windows drive. TensorFlow's "x:0" is too common to rename.
)

_Place = tuple[Any, ...]
"""A name, then an index for each sequence and a key in a list for each map on the way down."""


def _read_npy(stream: IO[bytes], size: int) -> Array:
    """NumPy allocates whatever a header claims, so the claim is checked against `size` first."""
    head = io.BytesIO(stream.read(_LONGEST_HEADER))
    if not head.getvalue().startswith(npy.MAGIC_PREFIX):
        raise ValueError("it has a member that isn't an array")
    first_version = npy.read_magic(head) == (1, 0)
    read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(head)
    if dtype.hasobject:
        raise ValueError("Python objects are never unpickled, so store text with .astype(str)")
    needed, present = math.prod(shape) * dtype.itemsize, size - head.tell()
    if needed != present or not dtype.itemsize:
        raise ValueError(f"{dtype}{list(shape)} takes {needed} bytes, and {present} are there")
    if size <= _LONGEST_HEADER:  # Parsing the header again would take longer than all the rest.
        order: Any = "F" if fortran else "C"
        return np.frombuffer(head.read(), dtype).reshape(shape, order=order).copy(order)
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)


def _restored(array: Array, note: Mapping[str, Any]) -> Any:
    kind = note.get("type")
    if kind is None:
        return array
    if kind in _EMPTY:
        return _EMPTY[kind]()
    if kind == "object":
        return array.astype(object)
    if kind == "closed text":
        return np.array([text[:-1] for text in array.ravel().tolist()], object).reshape(array.shape)
    import ml_dtypes

    return array.astype(getattr(ml_dtypes, kind))


def _put(values: dict[str, Any], place: Sequence[Any], value: Any) -> None:
    """Members come in the order of their places, so a sequence only ever grows at its end."""
    parent: Any = values
    steps = [[place[0]], *place[1:]]
    if len(place) > 1 and isinstance(place[-1], list) and getattr(value, "shape", None) == ():
        value = value.item()
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        child = value if following is None else {} if isinstance(following, list) else []
        if isinstance(step, list):
            parent = parent.setdefault(step[0], child)
        else:
            if step == len(parent):
                parent.append(child)
            parent = parent[step]
    if parent is not value:
        raise ValueError(f"it holds {place[0]!r} twice")


def _read_npz(file: IO[bytes], size: int, name: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    with zipfile.ZipFile(file) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > max(size, MAX_UNPACKED_BYTES):
            raise InputError(
                f"{name} would unpack to {unpacked:,} bytes, over the limit of "
                f"{MAX_UNPACKED_BYTES >> 30} GiB: split it, or write it without compression"
            )
        for member in archive.infolist():
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                # zipfile unpacks the others without a bound, whatever size they state.
                raise ValueError("its compression isn't NumPy's")
            with archive.open(member) as stream:
                array = _read_npy(stream, member.file_size)
            note = json.loads(member.comment) if member.comment.startswith(b"{") else {}
            place = note.get("place") or [member.filename.removesuffix(".npy")]
            _put(values, place, _restored(array, note))
    return values


def _read(source: Path | bytes, name: str) -> dict[str, Any]:
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            head, size = file.read(6), file.seek(0, io.SEEK_END)
            file.seek(0)
            if head == npy.MAGIC_PREFIX:
                return {"arr_0": _read_npy(file, size)}
            if head.startswith(b"PK"):
                return _read_npz(file, size, name)
    except OSError as error:
        raise InputError(f"can't read {name}: {error.strerror or error}") from None
    except _DAMAGE as error:
        raise InputError(f"{name} is damaged, or holds more than plain arrays: {error}") from None
    problem = "isn't a NumPy file" if size else "is empty"
    raise InputError(f"{name} {problem}: write it with numpy.savez")


def read_arrays(path: Path) -> dict[str, Any]:
    """What `write_arrays` was given. A value that was None may be left out."""
    return _read(path, str(path))


def read_inputs(source: Path | bytes, specs: Sequence[TensorSpec]) -> Feeds:
    """An `.npz` with an array for each input or, for a one-input model, any file of one array."""
    name = "the file" if isinstance(source, bytes) else str(source)
    values = _read(source, name)
    names = [spec.name for spec in specs]
    if list(values) == ["arr_0"] and "arr_0" not in names:
        if len(names) != 1:
            raise InputError(
                f"{name} holds one unnamed array, and the model takes {names}: "
                "write an .npz with those names"
            )
        return {names[0]: values["arr_0"]}
    for spec in specs:
        if spec.kind == "sequence" and spec.name not in values:
            # As someone writes a sequence with numpy.savez.
            while (item := f"{spec.name}/{len(values.get(spec.name, ()))}") in values:
                if item in names:
                    break
                values.setdefault(spec.name, []).append(values.pop(item))
    return values


def _leaves(place: _Place, value: Any) -> Iterator[tuple[_Place, Any]]:
    if isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield from _leaves((*place, index), item)
    elif isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves((*place, [key.item() if isinstance(key, np.generic) else key]), item)
    else:
        yield place, value


def _joined(place: _Place) -> str:
    return "/".join([str(step[0] if isinstance(step, list) else step) for step in place])


def _plain(name: str, value: Any) -> tuple[Array, str | None]:
    """An array that the format can hold, and the type to restore if that isn't the value itself."""
    if value is None or isinstance(value, list | dict):
        kind = "absent" if value is None else "sequence" if isinstance(value, list) else "map"
        return np.empty(0), kind
    array = np.asarray(value, object if isinstance(value, str) else None)
    if array.dtype.hasobject:
        texts = [str(item) for item in array.flat]
        if 4 * len(texts) * max(map(len, texts), default=0) > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{name!r} can't be stored: NumPy pads each text to the longest, which would take "
                f"over {MAX_UNPACKED_BYTES >> 30} GiB"
            )
        if any(text.endswith("\0") for text in texts):  # NumPy would take that for padding.
            return np.array([f"{text}." for text in texts]).reshape(array.shape), "closed text"
        return np.array(texts, str).reshape(array.shape), "object"
    if array.dtype.isbuiltin == 2:
        # The format has no name for bfloat16 and its like, and these hold them exactly.
        wider = np.int8 if dtype_kind(array.dtype) == "int" else np.float32
        return array.astype(wider), array.dtype.name
    return array, None


def flattened(values: Mapping[Any, Any]) -> Iterator[tuple[str, Array]]:
    """Plain arrays by name. The items of a sequence or a map are named `output/key`."""
    for key, value in values.items():
        for place, leaf in _leaves((key,), value):
            if leaf is not None and not isinstance(leaf, list | dict):
                yield (name := _joined(place)), _plain(name, leaf)[0]


def _members(values: Mapping[str, Any]) -> Iterator[tuple[zipfile.ZipInfo, Array]]:
    # An absent value is left out, unless that would leave no member to carry a label.
    present = {name: value for name, value in values.items() if value is not None} or values
    taken: set[str] = set()
    for key, value in present.items():
        for place, leaf in _leaves((key,), value):
            name = _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", _joined(place))
            name = name[:_LONGEST_NAME]
            while name in taken:
                name += f"~{len(taken)}"
            taken.add(name)
            member = zipfile.ZipInfo(f"{name}.npy")
            array, kind = _plain(name, leaf)
            if kind or place != (name,):
                member.comment = json.dumps({"place": place, "type": kind}).encode()
            if len(member.comment) > _LONGEST_COMMENT:
                raise InputError(f"{name!r:.40}... can't be stored: its name is too long")
            member.file_size = array.nbytes  # From which zipfile knows whether it needs 64 bits.
            yield member, array


def write_to(file: IO[bytes], values: Mapping[str, Any], label: bytes = b"") -> None:
    """`label` is a zip extra field for the first member, which puts it at the head of the file."""
    # Not numpy.savez, which would take a tensor named "file" for its own argument.
    with zipfile.ZipFile(file, "w") as archive:
        for member, array in _members(values):
            member.extra, label = label, b""
            with archive.open(member, "w") as stream:
                npy.write_array(stream, array, allow_pickle=False)


def write_arrays(path: Path, values: Mapping[str, Any]) -> None:
    with files.replacing(path) as file:
        write_to(file, values)
