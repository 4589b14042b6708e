"""Where each output came from. There is no other record of a job's progress."""

import struct
from typing import NamedTuple, Self

_MARK = b"hal run 1"
_FIELD_ID = 0x6C68
_FIELD = struct.Struct(f"<HH{len(_MARK)}s16s16s16s")
_ZIP_HEADER = struct.Struct("<4s22xH2x")


class Provenance(NamedTuple):
    """Three digests, in a zip extra field at the head of the file, which survives a cut."""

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
