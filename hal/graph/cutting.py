"""Cutting models out of a model. They have its own nodes, under its own opsets and names."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from hal.graph.building.inference import type_proto
from hal.graph.nodes import constant, dimensions, is_tensor, origin
from hal.graph.reading.reader import Weights, in_order
from hal.graph.reading.simplify import read
from hal.model import Model, embedded
from hal.model.onnx_format import all_tensors, is_random, nested, node_name
from hal.model.protos import free_names
from hal.tensors import Shapes, TensorSpec

_LARGEST_INLINE = 1 << 30
_SMALLEST_EXTERNAL = 1 << 10
_PAGE = 1 << 12


@dataclass(frozen=True)
class Step:
    """A top-level node that the outputs depend on, once constants and shapes are folded."""

    index: int
    name: str
    op_type: str
    reads: tuple[str, ...]
    """Without constants, and with what its subgraphs read."""
    writes: tuple[str, ...]
    random: bool
    idle: bool
    """It is simplified away, as an Identity is."""


class Cutter:
    def __init__(
        self, model: Model, shapes: Shapes | None = None, *, verbatim: bool = False
    ) -> None:
        """With `verbatim`, nothing is folded."""
        self.model = model
        self._proto = model.proto()
        self.draft, scope = read(model, self._proto, shapes, verbatim=verbatim)
        """The simplified graph, which the caller may change."""
        self._constants = {name: v for name, v in scope.items() if v.const_value is not None}
        self._types = {name: type_proto(v) for name, v in scope.items() if v.type is not None}
        self._specs = {name: _spec(name, v) for name, v in scope.items() if is_tensor(v)}
        self.steps = self._live_steps()

    def _live_steps(self) -> list[Step]:
        graph, functions = self._proto.graph, self._proto.functions
        busy = {origin(node).index for node in self.draft.nodes}
        random_calls = {f.name for f in functions if self.model.description.random}
        needed, steps = {output.name for output in graph.output}, []
        for index in reversed(in_order(graph.node)):
            node = graph.node[index]
            if needed.isdisjoint(node.output):
                continue
            names = sorted(set(free_names(node)) - {""})
            reads = tuple(name for name in names if name not in self._constants)
            needed.update(reads)
            steps.append(
                Step(
                    index,
                    node_name(node, index),
                    node.op_type,
                    reads,
                    writes=tuple(filter(None, node.output)),
                    random=any(is_random(n) or n.op_type in random_calls for n in nested([node])),
                    idle=index not in busy,
                )
            )
        return steps[::-1]

    def can_cross(self, name: str) -> bool:
        """Whether this value can be one model's output and another's input."""
        return name in self._specs

    def spec(self, name: str) -> TensorSpec:
        """As far as it can be inferred."""
        return self._specs.get(name) or TensorSpec(name, None, None)

    def cut(
        self,
        steps: Iterable[Step],
        outputs: Iterable[str],
        specs: Mapping[str, TensorSpec] | None = None,
    ) -> onnx.ModelProto:
        """A model of these steps, which come in running order. `specs` outrank what is inferred."""
        whole, wanted = self._proto, list(outputs)
        piece = onnx.ModelProto(
            ir_version=max(whole.ir_version, 4),  # Before 4, weights have to be inputs too.
            opset_import=whole.opset_import or [onnx.helper.make_opsetid("", 1)],
            functions=whole.functions,
            metadata_props=[item for item in whole.metadata_props if item.key != embedded.KEY],
        )
        graph, read_names = piece.graph, dict[str, None]()
        graph.name = whole.graph.name or "main"
        for step in steps:
            graph.node.append(whole.graph.node[step.index])
            graph.node[-1].name = step.name
            read_names |= dict.fromkeys(
                [*graph.node[-1].input, *sorted(free_names(graph.node[-1]))]
            )
        self._inline_external_data(piece)
        written = {name for node in graph.node for name in node.output}
        for name in read_names | dict.fromkeys(wanted):
            if not name or name in written:
                continue
            if (array := constant(self._constants.get(name))) is not None:
                graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            else:
                graph.input.append(self._declared(name, specs or {}))
        graph.output.extend(self._declared(name, specs or {}) for name in wanted)
        # Nothing else can tell what an operator from another domain gives.
        foreign = {name for node in graph.node if node.domain for name in node.output}
        hidden = sorted(foreign.intersection(self._types).difference(wanted))
        graph.value_info.extend(self._declared(name, {}) for name in hidden)
        return piece

    def _declared(self, name: str, specs: Mapping[str, TensorSpec]) -> onnx.ValueInfoProto:
        if (spec := specs.get(name)) and spec.dtype is not None and spec.kind == "tensor":
            number = onnx.helper.np_dtype_to_tensor_dtype(spec.dtype)
            return onnx.helper.make_tensor_value_info(name, number, spec.shape)
        if name not in self._specs:
            for declared in (*self._proto.graph.input, *self._proto.graph.output):
                if declared.name == name:
                    return declared  # type: ignore[no-any-return, unused-ignore]
        return onnx.ValueInfoProto(name=name, type=self._types.get(name))

    def _inline_external_data(self, piece: onnx.ModelProto) -> None:
        weights = Weights(self.model.external_files)
        for tensor in all_tensors(piece) if self.model.external_files else ():
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.CopyFrom(onnx.numpy_helper.from_array(weights.dense(tensor), tensor.name))


def _spec(name: str, value: ir.Value) -> TensorSpec:
    return TensorSpec(name, None if value.dtype is None else value.dtype.numpy(), dimensions(value))


def save(piece: onnx.ModelProto, path: Path) -> None:
    """Weights that are too many for one ONNX file move out of `piece`, into a file beside it."""
    tensors = piece.graph.initializer
    if sum(tensor.ByteSize() for tensor in tensors) > _LARGEST_INLINE:
        data = path.with_name(f"{path.name}.data")
        with data.open("wb") as file:
            for tensor in tensors:
                if len(content := tensor.raw_data) >= _SMALLEST_EXTERNAL:
                    offset = file.seek(-file.tell() % _PAGE, 1)
                    length = file.write(content)
                    onnx.external_data_helper.set_external_data(tensor, data.name, offset, length)
                    tensor.ClearField("raw_data")
    path.write_bytes(piece.SerializeToString())
