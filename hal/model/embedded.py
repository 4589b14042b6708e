"""hal's own metadata entry in an ONNX file.

It is added and cut out at the level of protobuf's wire format, so that every other byte of the
model stays as it was, and the model's identity with it.
"""

from collections.abc import Iterator

import onnx

KEY = "hal.tuning"
_METADATA_FIELD = onnx.ModelProto.DESCRIPTOR.fields_by_name["metadata_props"].number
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


def without_tuning(content: bytes) -> bytes:
    def is_ours(number: int, span: slice) -> bool:
        if number != _METADATA_FIELD:
            return False
        return bool(onnx.ModelProto.FromString(content[span]).metadata_props[0].key == KEY)

    view = memoryview(content)
    return b"".join(view[span] for number, span in _fields(content) if not is_ours(number, span))


def with_tuning(content: bytes, text: str) -> bytes:
    addition = onnx.ModelProto(metadata_props=[onnx.StringStringEntryProto(key=KEY, value=text)])
    return without_tuning(content) + bytes(addition.SerializeToString())
