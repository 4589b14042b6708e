"""How large an ONNX model becomes once its functions are inlined and its constants computed.

Runtimes do both while they load, and a file of a kilobyte can ask for terabytes. So this is worked
out first, from shapes alone, visiting each of the file's nodes once. A rough bound settles most
models, and spares them the import of ONNX's shape inference.
"""

import collections
import contextlib
import math
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

from hal.errors import ModelError
from hal.model.protos import dtype_of, pb

MAX_DEPTH = 30  # Protobuf itself stops at about 32 subgraphs.
MAX_INLINED_NODES = 200_000
TOO_DEEP = f"nests its subgraphs or functions more than {MAX_DEPTH} deep, which is the limit"

_MOST_AXES = 64  # NumPy's limit.
_LARGEST_PARAMETER = 64
_INT64 = pb.TensorProto.INT64
_SURELY_SMALL = 1 << 30
_WIDEST = 16
# No output of these has more items than their inputs have together,
_MOVING = frozenset(
    """Abs Cast CastLike Ceil Concat DequantizeLinear Exp Flatten Floor Identity Log Neg Not
    QuantizeLinear Reciprocal Relu Reshape Sigmoid Slice Split Sqrt Squeeze Tanh Transpose
    Unsqueeze""".split()  # noqa: SIM905
)
# and none of these has more than the product of their inputs' counts.
_BROADCASTING = frozenset(
    {"Add", "And", "Div", "Equal", "Gather", "Greater", "Less", "Max", "Min", "Mul", "Pow", "Sub"}
    | {"Where"}
)
_Constants = MutableMapping[str, Any]
"""A stored tensor, or what a survey knows of a computed one."""
_FunctionKey = tuple[str, str, str]


@dataclass
class Extent:
    nodes: int = 0
    constant_bytes: int = 0
    depth: int = 0
    references: int = 0
    """How often it uses an attribute of the function around it, which may be a whole graph."""

    def add(self, other: "Extent", times: int = 1, deeper: int = 0) -> None:
        self.nodes += times * other.nodes
        self.constant_bytes += times * other.constant_bytes
        self.references += times * other.references
        self.depth = max(self.depth, other.depth + deeper)


def _bytes(data_type: int, sizes: Sequence[int]) -> int:
    if len(sizes) > _MOST_AXES:
        raise ValueError(f"a tensor has {len(sizes)} axes")
    width = dtype_of(data_type).itemsize if data_type else 0
    return width * abs(math.prod(sizes))


def _is_parameter(tensor: pb.TensorProto) -> bool:
    return math.prod(tensor.dims) <= _LARGEST_PARAMETER and not tensor.data_location


def _literal(node: pb.NodeProto) -> pb.TensorProto | None:
    """A Constant node's value, where it has a form that can give a shape."""
    for attribute in node.attribute:
        if attribute.name == "value_ints":
            return pb.TensorProto(
                data_type=_INT64, dims=[len(attribute.ints)], int64_data=attribute.ints
            )
        if attribute.name == "value_float":
            return pb.TensorProto(data_type=pb.TensorProto.FLOAT, float_data=[attribute.f])
        if attribute.name == "value_int":
            return pb.TensorProto(data_type=_INT64, int64_data=[attribute.i])
        if attribute.HasField("t"):
            tensor: pb.TensorProto = attribute.t
            return tensor
    return None


class _NeedsInference(Exception):
    pass


class _Survey:
    def __init__(self, model: pb.ModelProto, name: str) -> None:
        self._name = name
        self._imports = list(model.opset_import)
        self._opsets = {item.domain.removeprefix("ai.onnx"): item.version for item in self._imports}
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._measured: dict[_FunctionKey, Extent] = {}
        self._calling: list[_FunctionKey] = []
        self.written_nodes = 0

    def graph(self, graph: pb.GraphProto, outer: _Constants, level: int) -> Extent:
        stored = sum(_bytes(tensor.data_type, tensor.dims) for tensor in graph.initializer)
        stored += sum(_bytes(t.values.data_type, t.dims) for t in graph.sparse_initializer)
        weights: _Constants = {tensor.name: tensor for tensor in graph.initializer}
        extent = self._nodes(graph.node, collections.ChainMap(weights, outer), level)
        extent.constant_bytes += stored
        return extent

    def _nodes(self, nodes: Iterable[pb.NodeProto], constants: _Constants, level: int) -> Extent:
        if level > MAX_DEPTH:
            raise ModelError(f"{self._name} {TOO_DEEP}")
        extent = Extent()
        for node in nodes:
            self.written_nodes += 1
            given = self._attributes(node.attribute, constants, level)
            key = (node.domain, node.op_type, node.overload)
            if key in self._functions:
                body = self._function(key, level + 1)
                extent.add(Extent(body.nodes, body.constant_bytes, body.depth + given.depth + 1))
                extent.add(given, times=body.references)
            else:
                extent.add(given)
                extent.constant_bytes += sum(self._computed(node, constants))
            extent.nodes += 1
        return extent

    def _attributes(
        self, attributes: Iterable[pb.AttributeProto], constants: _Constants, level: int
    ) -> Extent:
        extent = Extent()
        for attribute in attributes:
            extent.references += bool(attribute.ref_attr_name)
            extent.constant_bytes += 8 * len(attribute.ints) + 4 * len(attribute.floats)
            if attribute.HasField("t"):
                extent.constant_bytes += _bytes(attribute.t.data_type, attribute.t.dims)
            if attribute.HasField("sparse_tensor"):
                sparse = attribute.sparse_tensor
                extent.constant_bytes += _bytes(sparse.values.data_type, sparse.dims)
            for graph in (attribute.g,) if attribute.HasField("g") else attribute.graphs:
                extent.add(self.graph(graph, constants, level + 1), deeper=1)
        return extent

    def _function(self, key: _FunctionKey, level: int) -> Extent:
        if key in self._calling:
            raise ModelError(f"{self._name} has a function, {key[1]!r}, that calls itself")
        if key not in self._measured:
            function = self._functions[key]
            self._calling.append(key)
            body = self._nodes(function.node, {}, level)
            defaults = self._attributes(function.attribute_proto, {}, level)
            body.add(defaults, times=body.references)
            self._measured[self._calling.pop()] = body
        return self._measured[key]

    def _computed(self, node: pb.NodeProto, constants: _Constants) -> Iterator[int]:
        """The size of each output, if all the inputs are constant."""
        if node.op_type == "Constant" and node.output:
            if (value := _literal(node)) is not None:
                constants[node.output[0]] = value
            return
        names = list(filter(None, node.input))
        if names and all(name in constants for name in names):
            yield from self._sizes(node, names, constants)

    def _sizes(self, node: pb.NodeProto, names: list[str], constants: _Constants) -> Iterator[int]:
        import onnx

        inputs = {name: constants[name] for name in names}
        tensors = {name: v for name, v in inputs.items() if isinstance(v, pb.TensorProto)}
        types = {
            name: onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            for name, tensor in tensors.items()
        }
        try:
            made = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self._opsets.get("", 1)),
                node,
                inputs | types,
                {name: tensor for name, tensor in tensors.items() if _is_parameter(tensor)},
                opset_imports=self._imports,
            )
        except Exception:  # ONNX has no one type of error. What is wrong is the backend's to say.
            return
        for name, declared in made.items():
            constants[name], tensor = declared, declared.tensor_type
            yield _bytes(tensor.elem_type, [size.dim_value for size in tensor.shape.dim])


class _RoughSurvey(_Survey):
    """Gives an upper bound. Of a computed constant it knows only the most items that it has."""

    def _sizes(self, node: pb.NodeProto, names: list[str], constants: _Constants) -> Iterator[int]:
        inputs = [constants[name] for name in names]
        counts = [
            x if isinstance(x, int) else math.prod(abs(n) or 1 for n in x.dims) for x in inputs
        ]
        if node.op_type in _MOVING:
            count = sum(counts)
        elif node.op_type in _BROADCASTING:
            count = math.prod(counts)
        elif node.op_type == "Shape":
            count = _MOST_AXES
        else:
            raise _NeedsInference
        if count > _SURELY_SMALL:
            raise _NeedsInference
        for name in node.output:
            constants[name] = count
            yield _WIDEST * count


def _measured(model: pb.ModelProto, name: str) -> tuple[_Survey, Extent]:
    with contextlib.suppress(_NeedsInference):
        survey: _Survey = _RoughSurvey(model, name)
        extent = survey.graph(model.graph, {}, 0)
        if extent.constant_bytes <= _SURELY_SMALL:
            return survey, extent
    survey = _Survey(model, name)
    return survey, survey.graph(model.graph, {}, 0)


def checked_extent(model: pb.ModelProto, name: str) -> Extent:
    """Raise if the model nests or inlines past the limits."""
    survey, extent = _measured(model, name)
    if extent.depth > MAX_DEPTH:
        raise ModelError(f"{name} {TOO_DEEP}")
    if extent.nodes - survey.written_nodes > MAX_INLINED_NODES:
        raise ModelError(
            f"{name} has functions that would add more than {MAX_INLINED_NODES:,} nodes to it, "
            "which is the limit"
        )
    return extent
