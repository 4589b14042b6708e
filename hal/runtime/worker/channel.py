"""Messages between two processes: JSON on a pipe, with the tensors in shared memory.

Both ends use this file, so it runs on Python 3.7 and imports nothing from hal.
"""

from __future__ import annotations

import functools
import json
import mmap
import os
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

_HEADER = struct.Struct("<QQ")  # The sizes of the JSON text and of the sender's shared memory.
_REPEAT = _HEADER.pack(0, 0)
_ALIGNMENT = 64
_SMALLEST_REGION = 1 << 12
_SHRINK_ABOVE = 1 << 26
_FIRST_READ = 1 << 12
_LONGEST_TEXT = 1 << 32


@functools.lru_cache(maxsize=None)
def dtype_named(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return extended


@functools.lru_cache(maxsize=None)
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # Cached because NumPy takes microseconds to work it out.


class ProtocolError(EOFError):
    """The data is not a valid message, so nothing more can be read."""


class _Region:
    """Shared memory that one end writes and the other reads."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.size = 0
        self.memory: Any = b""

    def remap(self, size: int) -> None:
        # The old map isn't closed: it goes with the last array that views it.
        self.memory = mmap.mmap(self.descriptor, size)
        self.size = size

    def fit(self, needed: int) -> None:
        if needed > self.size or self.size > max(_SHRINK_ABOVE, 8 * needed):
            size = max(_SMALLEST_REGION, needed + needed // 4)
            os.ftruncate(self.descriptor, size)
            self.remap(size)


def _arrays_in(message: list[Any]) -> Any:
    """The last item's values, if it is a list or a dict of nothing but plain arrays."""
    last = message[-1]
    arrays = last.values() if type(last) is dict else last if type(last) is list else [None]
    for array in arrays:
        if type(array) is not np.ndarray or array.dtype.hasobject:
            return None
    return arrays


class Channel:
    """Carries lists of JSON values, bytes, arrays, paths, and dicts with any keys.

    Runs mostly repeat the last message with other numbers in its arrays. Those are copied to where
    the last ones were and sent with no text, which spares both ends nearly all their work.
    """

    def __init__(self, read_pipe: int, write_pipe: int, incoming: int, outgoing: int) -> None:
        self._read_pipe = read_pipe
        self._write_pipe = write_pipe
        self._incoming = _Region(incoming)
        self._outgoing = _Region(outgoing)
        self._arrays: list[tuple[int, Any]] = []
        self._end = 0
        self._sent_form: Any = None
        self._sent_views: list[Any] = []
        self._received: list[Any] = []

    def send(self, message: list[Any]) -> None:
        arrays, form = _arrays_in(message), None
        if arrays:
            names = list(message[-1]) if type(message[-1]) is dict else None
            form = message[:-1], names, [(array.shape, array.dtype) for array in arrays]
            if form == self._sent_form:
                for view, array in zip(self._sent_views, arrays):
                    view[...] = array
                os.write(self._write_pipe, _REPEAT)
                return
        self._sent_form = None
        self._send_in_full(message)
        self._sent_form = form

    def _send_in_full(self, message: list[Any]) -> None:
        placed = self._arrays = []
        self._end = 0
        text = json.dumps(self._pack(message)).encode()
        self._arrays = []
        region = self._outgoing
        region.fit(self._end + 1)
        self._sent_views = [np.ndarray(a.shape, a.dtype, region.memory, at) for at, a in placed]
        for view, (_, array) in zip(self._sent_views, placed):
            view[...] = array
        data = memoryview(_HEADER.pack(len(text), region.size) + text)
        while data:
            data = data[os.write(self._write_pipe, data) :]

    def receive(self, copy: bool) -> list[Any]:
        """The next message. Without `copy`, its arrays last only until the one after it."""
        data = self._read(_FIRST_READ)
        if data != _REPEAT:
            self._received = self._read_in_full(bytearray(data))
        return _copy_containers(self._received, copy)  # type: ignore[no-any-return]

    def free_memory(self) -> None:
        """Give the system back the pages of the last messages, which both ends are done with."""
        for region in (self._incoming, self._outgoing):
            if region.size and hasattr(mmap, "MADV_REMOVE"):
                region.memory.madvise(mmap.MADV_REMOVE)

    def _read_in_full(self, data: bytearray) -> list[Any]:
        while len(data) < _HEADER.size:
            data += self._read(_FIRST_READ)
        length, size = _HEADER.unpack_from(data)
        if length > _LONGEST_TEXT:
            raise ProtocolError(f"a message of {length} bytes")
        while len(data) < _HEADER.size + length:
            data += self._read(1 << 16)
        try:
            if size != self._incoming.size:
                self._incoming.remap(size)
            return list(self._unpack(json.loads(data[_HEADER.size :].decode())))
        except Exception as error:
            raise ProtocolError(repr(error)) from None

    def _read(self, most: int) -> bytes:
        data = os.read(self._read_pipe, most)
        if not data:
            raise EOFError
        return data

    def _place(self, array: Any) -> list[Any]:
        offset = self._end
        self._arrays.append((offset, array))
        self._end += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        return [array.shape, _name_of(array.dtype), offset]

    def _pack(self, value: Any) -> Any:
        if isinstance(value, (np.ndarray, np.generic)):
            if value.dtype.kind in "OU":
                return {"strings": [value.shape, value.ravel().tolist()]}
            return {"array": self._place(value)}
        if isinstance(value, (bytes, bytearray, memoryview)):
            return {"bytes": self._place(np.frombuffer(value, np.uint8))}
        if isinstance(value, Mapping):
            return {"pairs": [[key, self._pack(item)] for key, item in value.items()]}
        if isinstance(value, Sequence) and not isinstance(value, str):
            return [self._pack(item) for item in value]
        return {"path": str(value)} if isinstance(value, Path) else value

    def _unpack(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._unpack(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind == "pairs":
            return {key: self._unpack(item) for key, item in content}
        if kind == "path":
            return Path(content)
        if kind == "strings":
            return np.array(content[1], dtype=object).reshape(content[0])
        shape, name, offset = content
        dtype = dtype_named(name)
        if dtype.hasobject:
            raise ValueError("pointers can't cross between processes")
        if not 0 <= offset <= self._incoming.size:  # NumPy's own check overflows.
            raise ValueError("an array lies outside the shared memory")
        array: Any = np.ndarray(shape, dtype, self._incoming.memory, offset)
        return array.tobytes() if kind == "bytes" else array


def _copy_containers(value: Any, copy: bool) -> Any:
    """The original is kept for a repeat. With `copy`, arrays are copied too."""
    if type(value) is list:
        return [_copy_containers(item, copy) for item in value]
    if type(value) is dict:
        return {key: _copy_containers(item, copy) for key, item in value.items()}
    return value.copy() if copy and type(value) is np.ndarray else value
