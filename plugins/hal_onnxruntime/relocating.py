"""Pointing a changed copy of a model at other files for its external data."""

from collections.abc import Iterator, Mapping
from typing import Any

import onnx


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(inner)


def relocate(content: bytes, locations: Mapping[str, str]) -> bytes:
    model = onnx.ModelProto.FromString(content)
    for tensor in _tensors(model):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = locations.get(entry.value, entry.value)
    return bytes(model.SerializeToString())
