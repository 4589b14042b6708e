"""Reading just enough of a `.ms` or `.mindir` file to check its inputs and its table lookups."""

import collections
import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from flatbuffers.table import Table
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from hal.plugin import Guard, Model, ModelError
from hal_mindspore_lite.wiring import Wired, attach, index_guard, ordinary, with_numbers

_MS_OPERATORS = {69: "Gather", 130: "Shape"}
_MS_FLOATS, _MINDIR_FLOATS = (42, 43, 44), (1, 10, 11)


@dataclass(frozen=True)
class _Node:
    name: str
    operator: str
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]


@dataclass(frozen=True)
class _Graph:
    """A tensor goes by whatever its format calls it."""

    inputs: dict[Hashable, tuple[str, bool]]
    """The name of each, and whether it holds floats."""
    outputs: list[Hashable]
    nodes: list[_Node]
    constants: dict[Hashable, tuple[Sequence[int], bytes]]
    """The shape of each, and its first bytes."""
    with_outputs: Callable[[list[Any]], bytes]
    """The file with these outputs added."""


class _Flat:
    """A FlatBuffers table, whose fields go by their number in the schema."""

    def __init__(self, content: bytes, pointer: int) -> None:
        self.table: Any = Table(content, pointer + struct.unpack_from("<I", content, pointer)[0])

    def _list(self, field: int) -> tuple[int, int]:
        offset = self.table.Offset(4 + 2 * field)
        return (self.table.Vector(offset), self.table.VectorLen(offset)) if offset else (0, 0)

    def number(self, field: int, kind: str) -> int:
        offset = self.table.Offset(4 + 2 * field)
        return int(
            offset and struct.unpack_from(kind, self.table.Bytes, self.table.Pos + offset)[0]
        )

    def numbers(self, field: int) -> list[Any]:
        start, count = self._list(field)
        return list(struct.unpack_from(f"<{count}i", self.table.Bytes, start))

    def head(self, field: int) -> bytes:
        start, count = self._list(field)
        return bytes(self.table.Bytes[start : start + min(count, 4096)])

    def child(self, field: int) -> "_Flat":
        return _Flat(self.table.Bytes, self.table.Pos + self.table.Offset(4 + 2 * field))

    def children(self, field: int) -> list["_Flat"]:
        start, count = self._list(field)
        return [_Flat(self.table.Bytes, start + 4 * index) for index in range(count)]


def _text(name: bytes) -> str:
    return name.decode(errors="replace")


def _read_ms(content: bytes) -> _Graph:
    root = _Flat(content, 0)
    tensors, outputs, parts = root.children(7), root.numbers(4), root.children(8)
    nodes = root.children(6)

    def with_outputs(added: list[int]) -> bytes:
        changed = with_numbers(content, root.table, 4, outputs + added)
        return with_numbers(changed, parts[0].table, 2, outputs + added) if parts else changed

    return _Graph(
        {
            index: (_text(tensors[index].head(9)), tensors[index].number(1, "<i") in _MS_FLOATS)
            for index in root.numbers(3)
        },
        outputs,
        [
            _Node(
                _text(node.head(0)),
                _MS_OPERATORS.get(node.child(2).number(0, "B"), ""),
                node.numbers(3),
                node.numbers(4),
            )
            for node in ([nodes[index] for index in parts[0].numbers(3)] if parts else nodes)
        ],
        {index: (x.numbers(2), x.head(6)) for index, x in enumerate(tensors) if x.head(6)},
        with_outputs,
    )


def _fields(message: bytes) -> dict[int, list[Any]]:
    """A Protocol Buffers message, whose fields go by their number in the schema."""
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


def _read_mindir(content: bytes) -> _Graph:
    graph = _fields(_fields(content)[7][0])
    inputs: dict[Hashable, tuple[str, bool]] = {}
    for value in map(_fields, graph[5]):
        tensor = _fields(value[2][0])
        inputs[value[1][0]] = (_text((tensor[7] or value[1])[0]), tensor[2][0] in _MINDIR_FLOATS)
    return _Graph(
        inputs,
        [_fields(value)[1][0] for value in graph[6]],
        [
            _Node(_text(x[7][0]), _text(x[4][0]).removeprefix("REF::").split(":")[0], x[1], x[2])
            for x in map(_fields, graph[1])
        ],
        {x[7][0]: (x[1], b"".join(x[9])[:8]) for x in map(_fields, graph[3])},
        # A second graph in the file is merged into the first.
        lambda added: content + _field(7, b"".join(_field(6, _field(1, name)) for name in added)),
    )


def _lookups(graph: _Graph) -> list[tuple[Hashable, Guard]]:
    """The indices that follow from the inputs' values, for each lookup in a constant table."""
    varying, found = set(graph.inputs), []
    for node in graph.nodes:
        if node.operator == "Shape" or varying.isdisjoint(node.inputs):
            continue
        varying.update(node.outputs)
        if node.operator == "Gather" and {*node.inputs[::2]} <= graph.constants.keys():
            (shape, _), (_, axis) = (graph.constants[tensor] for tensor in node.inputs[::2])
            size = shape[struct.unpack_from("<i", axis)[0]]
            found.append((node.inputs[1], index_guard(node.name, -size, size)))
    return found


def with_checks(model: Model) -> Wired:
    """Only the runtime can name the outputs, so the wiring just counts those that were added."""
    content = model.read()
    try:
        graph = {"ms": _read_ms, "mindir": _read_mindir}[model.format](content)
        limits = _lookups(graph)
    except (DecodeError, LookupError, TypeError, ValueError, struct.error):
        raise ModelError(f"{model.name} is damaged, or no .{model.format} model") from None
    for tensor, (name, floats) in graph.inputs.items():
        limits += [(tensor, ordinary(f"input {name!r} holds"))] if floats else []
    inputs = {tensor: name for tensor, (name, _) in graph.inputs.items()}
    guards, added = attach(limits, inputs, graph.outputs)
    wiring = {"names": list(inputs.values()), "added": len(added)}
    return Wired(graph.with_outputs(added) if added else content, wiring, guards)
