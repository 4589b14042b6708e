"""The skeleton of a `.mindir` file, which is a Protocol Buffers message."""

import collections
import struct
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from hal_mindspore_lite.own_formats.primitives import Primitives, tensor

_Message = dict[int, list[Any]]
_TYPES = {1: "float32", 6: "int32", 7: "int64", 10: "float16", 11: "float64"}


def _fields(message: bytes) -> _Message:
    """Its fields go by their number in the schema."""
    fields = collections.defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(message)):
        fields[field.field_number].append(field.data)
    return fields


def _field(number: int, content: bytes) -> bytes:
    size, length = len(content), bytearray()
    while size > 127:
        length.append(size & 127 | 128)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + content


def _signed(number: int) -> int:
    return number - (number >> 63 << 64)


def _attributes(messages: list[bytes]) -> dict[str, _Message]:
    return {x[1][0].decode(errors="replace"): x for x in map(_fields, messages)}


class MindIRGraph(Primitives):
    def __init__(self, content: bytes) -> None:
        super().__init__()
        self._content, model = content, _fields(content)
        graph = _fields(model[7][0])
        self._primitives = {x[1][0]: x[3] for x in map(_fields, model[12])}
        # The file's name for a tensor or a tuple of them, and for each tensor that it can name.
        self._meanings: dict[bytes, list[int]] = collections.defaultdict(list)
        self._names: dict[int, bytes] = {}
        for weights in map(_fields, graph[3]):
            self._define(weights[7][0], [self._tensor(weights[7][0], weights)])
        self.inputs = []
        for value in map(_fields, graph[5]):
            declared = _fields(value[2][0])
            self.inputs.append(self._tensor((declared[7] or value[1])[0], declared))
            self._define(value[1][0], self.inputs[-1:])
        for node in map(_fields, graph[1]):
            self._define(node[2][0], self._results(node))
        self.outputs = [x for value in graph[6] for x in self._meanings[_fields(value)[1][0]]]

    def _define(self, name: bytes, tensors: list[int]) -> None:
        self._meanings[name] = tensors
        if len(tensors) == 1:
            self._names.setdefault(tensors[0], name)

    def _tensor(self, name: bytes, declared: _Message) -> int:
        dtype = _TYPES.get(declared[2][0], "") if declared[2] else "float32"
        shape = list(map(_signed, declared[1]))
        self.tensors.append(tensor(name, shape, dtype, b"".join(declared[9])))
        return len(self.tensors) - 1

    def _results(self, node: _Message) -> list[int]:
        primitive, name = node[4][0].removeprefix(b"REF::"), (node[7] or node[2])[0]
        kind = primitive.decode(errors="replace").split(":")[0]
        given = [self._meanings[operand] for operand in node[1]]
        inputs = [index for operand in given for index in operand]
        attributes = _attributes([*self._primitives.get(primitive, ()), *node[5]])
        if kind == "Constant":
            value = attributes["value"]
            number: _Message = collections.defaultdict(list, {2: [7]})
            number[9] = [struct.pack("<Q", *value[3] or [0])]
            return [self._tensor(name, next(map(_fields, value[6] + value[12]), number))]
        if kind == "MakeTuple":
            return inputs
        if kind == "TupleGetItem":
            position: Any = self.tensors[inputs[-1]].values
            return given[0][position.item() :][:1]
        if kind in ("Depend", "Load"):
            return given[0]
        shape = attributes.get("shape") or _fields(b"")
        declared = shape[12] + [x for item in map(_fields, shape[17]) for x in item[12]]
        outputs = [self._tensor(name, _fields(x)) for x in declared or [b""]]
        numbers = {key: _signed(value[3][0]) for key, value in attributes.items() if value[3]}
        self.add(name, kind, inputs, outputs, numbers)
        return outputs

    def with_outputs(self, added: list[int]) -> bytes:
        """A second graph in the file is merged into the first."""
        outputs = (_field(6, _field(1, self._names[index])) for index in added)
        return self._content + _field(7, b"".join(outputs))
