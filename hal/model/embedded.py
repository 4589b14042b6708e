"""Changing an ONNX file's metadata.

Entries are added and cut out at the level of protobuf's wire format, so that every other byte of
the model stays as it was, and the model's identity with it.
"""

from collections.abc import Iterator, Mapping

import xxhash

from hal.model.protos import pb

KEY = "hal.tuning"
_METADATA_FIELD = pb.ModelProto.DESCRIPTOR.fields_by_name["metadata_props"].number
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def _varint(content: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while content[at] & 0x80:
        value, shift, at = value | (content[at] & 0x7F) << shift, shift + 7, at + 1
    return value | content[at] << shift, at + 1


def _fields(content: bytes) -> Iterator[tuple[int, slice]]:
    start = 0
    while start < len(content):
        tag, end = _varint(content, start)
        if tag & 7 in (_VARINT, _LENGTH_DELIMITED):
            number, end = _varint(content, end)
            end += number if tag & 7 == _LENGTH_DELIMITED else 0
        else:
            end += _FIXED_SIZES[tag & 7]
        yield tag >> 3, slice(start, end)
        start = end


def digest_without_metadata(content: bytes) -> str:
    """What `files.digest_bytes` would give for the same model with no metadata."""
    digest, view = xxhash.xxh3_128(), memoryview(content)
    for number, span in _fields(content):
        if number != _METADATA_FIELD:
            digest.update(view[span])
    return digest.hexdigest()


def with_metadata(content: bytes, changes: Mapping[str, str | None]) -> bytes:
    """None removes a key."""

    def stays(number: int, span: slice) -> bool:
        if number != _METADATA_FIELD:
            return True
        return pb.ModelProto.FromString(content[span]).metadata_props[0].key not in changes

    added = pb.ModelProto()
    for key, text in changes.items():
        if text is not None:
            added.metadata_props.add(key=key, value=text)
    view = memoryview(content)
    kept = (view[span] for number, span in _fields(content) if stays(number, span))
    return b"".join([*kept, added.SerializeToString()])
