"""The skeleton of a `.ms` file, which is a FlatBuffer."""

import json
import re
import struct
from pathlib import Path
from typing import Any

from flatbuffers.table import Table

from hal.plugin import store_weights
from hal_mindspore_lite.own_formats.primitives import Primitives, tensor

_NUMBERED = """1 Abs 2 Activation 5 Add 8 AddN 11 ArgMax 12 ArgMin 17 AvgPool 23 BiasAdd
27 BroadcastTo 28 Cast 29 Ceil 31 Concat 35 Conv2D 36 Conv2dTranspose 37 Cos 39 Crop 45 DepthToSpace
47 Div 51 Elu 53 Equal 54 EmbeddingLookup 55 Exp 56 ExpandDims 61 Flatten 63 Floor 67 FullConnection
68 FusedBatchNorm 69 Gather 70 GatherNd 71 Greater 72 GreaterEqual 74 InstanceNorm 75 LayerNorm
76 LeakyRelu 77 Less 78 LessEqual 79 Log 89 MatMul 90 Maximum 92 MaxPool 96 Minimum 99 Mul 101 Neg
103 NotEqual 107 Pad 110 Pow 112 PReLU 116 Reciprocal 117 RealDiv 118 Reduce 119 Reshape 120 Resize
122 ReverseV2 125 Round 126 Rsqrt 127 Scale 130 Shape 133 Sin 135 Slice 138 Softmax 142 SpaceToDepth
145 Split 146 Sqrt 147 Squeeze 148 Square 149 SquaredDifference 150 Stack 151 StridedSlice 152 Sub
160 Tile 161 TopK 162 Transpose 165 Unsqueeze 166 Unstack 168 Where 170 Select 171 ScatterNdUpdate
178 Erf 189 LogSoftmax 210 GatherD 217 ScatterElements"""
_KINDS = {int(number): kind for number, kind in re.findall(r"(\d+) (\w+)", _NUMBERED)}
# The number of an attribute's field, for each operator that has it.
_ACTIVATION_FIELDS = {
    **dict.fromkeys(("Activation", "Add", "Div", "Mul", "Sub"), 0),
    **{"Scale": 1, "MatMul": 2, "FullConnection": 3, "AvgPool": 7, "MaxPool": 7},
    **{"Conv2D": 10, "Conv2dTranspose": 11},
}
_ATTRIBUTES = {
    "activation_type": ("b", _ACTIVATION_FIELDS),
    "axis": ("<q", {"ScatterElements": 0}),
    "mode": ("b", {"Reduce": 1}),
}
_SMALLEST_WEIGHT = 256
_TYPES = {34: "int32", 35: "int64", 42: "float16", 43: "float32", 44: "float64"}


class _Flat:
    """A FlatBuffers table, whose fields go by their number in the schema."""

    def __init__(self, content: bytes, pointer: int) -> None:
        self.table: Any = Table(content, pointer + struct.unpack_from("<I", content, pointer)[0])

    def vector(self, field: int) -> tuple[int, int]:
        offset = self.table.Offset(4 + 2 * field)
        return (self.table.Vector(offset), self.table.VectorLen(offset)) if offset else (0, 0)

    def number(self, field: int, kind: str) -> int:
        offset = self.table.Offset(4 + 2 * field)
        return int(
            offset and struct.unpack_from(kind, self.table.Bytes, self.table.Pos + offset)[0]
        )

    def numbers(self, field: int) -> list[Any]:
        start, count = self.vector(field)
        return list(struct.unpack_from(f"<{count}i", self.table.Bytes, start))

    def data(self, field: int) -> memoryview:
        start, count = self.vector(field)
        return memoryview(self.table.Bytes)[start : start + count]

    def child(self, field: int) -> "_Flat":
        return _Flat(self.table.Bytes, self.table.Pos + self.table.Offset(4 + 2 * field))

    def children(self, field: int) -> list["_Flat"]:
        start, count = self.vector(field)
        return [_Flat(self.table.Bytes, start + 4 * index) for index in range(count)]


class MsGraph(Primitives):
    def __init__(self, content: bytes) -> None:
        super().__init__()
        self._content, self._root = content, (root := _Flat(content, 0))
        self.inputs, self.outputs = root.numbers(3), root.numbers(4)
        for x in root.children(7):
            dtype = _TYPES.get(x.number(1, "<i"), "")
            self.tensors.append(tensor(bytes(x.data(9)), x.numbers(2), dtype, x.data(6)))
        nodes, self._main = root.children(6), root.children(8)[:1]
        for node in [nodes[index] for index in self._main[0].numbers(3)] if self._main else nodes:
            code = (primitive := node.child(2)).number(0, "B")
            kind = _KINDS.get(code, f"operator {code}")
            attributes = {
                name: primitive.child(1).number(fields[kind], form)
                for name, (form, fields) in _ATTRIBUTES.items()
                if kind in fields
            }
            self.add(bytes(node.data(0)), kind, node.numbers(3), node.numbers(4), attributes)

    def with_outputs(self, added: list[int]) -> bytes:
        """The new list goes at the end of the file, so nothing else moves."""
        changed = bytearray(self._content + bytes(-len(self._content) % 4))
        for flat, field in [(self._root, 4), *((graph, 2) for graph in self._main)]:
            pointer = flat.table.Pos + flat.table.Offset(4 + 2 * field)
            struct.pack_into("<I", changed, pointer, len(changed) - pointer)
        outputs = self._root.numbers(4) + added
        return bytes(changed) + struct.pack(f"<{len(outputs) + 1}I", len(outputs), *outputs)


def share_weights(path: Path) -> str:
    """Take the weights out of a converted file, to store them once for all the model's shapes.

    Gives the file that takes its place: a list of byte ranges, for the driver to join again.
    """
    content = path.read_bytes()
    spans = {tensor.vector(6) for tensor in _Flat(content, 0).children(7)}
    spans = {(start, size) for start, size in spans if size >= _SMALLEST_WEIGHT}
    weights = {start: memoryview(content)[start : start + size] for start, size in sorted(spans)}
    places = store_weights(path.parent, list(weights.values()))
    rest_file, ranges, end = path.with_suffix(".rest"), [], 0
    with rest_file.open("wb") as rest:
        for (start, weight), place in zip(weights.items(), places, strict=True):
            ranges += [(rest_file.name, rest.tell(), rest.write(content[end:start]))]
            ranges += [(*place, len(weight))]
            end = start + len(weight)
        ranges += [(rest_file.name, rest.tell(), rest.write(content[end:]))]
    path.unlink()
    (listing := path.with_suffix(".ranges")).write_text(json.dumps(ranges))
    return listing.name
