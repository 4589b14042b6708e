"""How large an ONNX model becomes once its functions are inlined and its constants computed.

Runtimes do both while they load, and a file of a kilobyte can ask for terabytes. So this is worked
out first, from shapes alone, visiting each of the file's nodes once.
"""

import collections
import math
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass

import onnx
from onnx import helper

from hal.errors import ModelError

MAX_DEPTH = 30  # Protobuf itself stops at about 32 subgraphs.
MAX_INLINED_NODES = 200_000
TOO_DEEP = f"nests its subgraphs or functions more than {MAX_DEPTH} deep, which is the limit"

_MOST_AXES = 64  # NumPy's limit.
_LARGEST_PARAMETER = 64
_Constants = MutableMapping[str, onnx.TensorProto | onnx.TypeProto]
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
    width = helper.tensor_dtype_to_np_dtype(data_type).itemsize if data_type else 0
    return width * abs(math.prod(sizes))


def _type(constant: onnx.TensorProto | onnx.TypeProto) -> onnx.TypeProto:
    if isinstance(constant, onnx.TypeProto):
        return constant
    return helper.make_tensor_type_proto(constant.data_type, constant.dims)


def _is_parameter(tensor: onnx.TensorProto) -> bool:
    return math.prod(tensor.dims) <= _LARGEST_PARAMETER and not tensor.data_location


def _literal(node: onnx.NodeProto) -> onnx.TensorProto | None:
    """A Constant node's value, where it has a form that can give a shape."""
    for attribute in node.attribute:
        if attribute.name == "value_ints":
            return helper.make_tensor(
                "", onnx.TensorProto.INT64, [len(attribute.ints)], attribute.ints
            )
        if attribute.name == "value_float":
            return helper.make_tensor("", onnx.TensorProto.FLOAT, [], [attribute.f])
        if attribute.name == "value_int":
            return helper.make_tensor("", onnx.TensorProto.INT64, [], [attribute.i])
        if attribute.HasField("t"):
            tensor: onnx.TensorProto = attribute.t
            return tensor
    return None


class _Survey:
    def __init__(self, model: onnx.ModelProto, name: str) -> None:
        self._name = name
        self._imports = list(model.opset_import)
        self._opsets = {item.domain.removeprefix("ai.onnx"): item.version for item in self._imports}
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._measured: dict[_FunctionKey, Extent] = {}
        self._calling: list[_FunctionKey] = []
        self.written_nodes = 0

    def graph(self, graph: onnx.GraphProto, outer: _Constants, level: int) -> Extent:
        stored = sum(_bytes(tensor.data_type, tensor.dims) for tensor in graph.initializer)
        stored += sum(_bytes(t.values.data_type, t.dims) for t in graph.sparse_initializer)
        weights: _Constants = {tensor.name: tensor for tensor in graph.initializer}
        extent = self._nodes(graph.node, collections.ChainMap(weights, outer), level)
        extent.constant_bytes += stored
        return extent

    def _nodes(self, nodes: Iterable[onnx.NodeProto], constants: _Constants, level: int) -> Extent:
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
        self, attributes: Iterable[onnx.AttributeProto], constants: _Constants, level: int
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

    def _computed(self, node: onnx.NodeProto, constants: _Constants) -> Iterator[int]:
        """The size of each output, if all the inputs are constant and ONNX can tell from them."""
        if node.op_type == "Constant" and node.output:
            if (value := _literal(node)) is not None:
                constants[node.output[0]] = value
            return
        names = list(filter(None, node.input))
        if not names or not all(name in constants for name in names):
            return
        inputs = {name: constants[name] for name in names}
        tensors = {name: v for name, v in inputs.items() if isinstance(v, onnx.TensorProto)}
        try:
            made = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self._opsets.get("", 1)),
                node,
                {name: _type(value) for name, value in inputs.items()},
                {name: tensor for name, tensor in tensors.items() if _is_parameter(tensor)},
                opset_imports=self._imports,
            )
        except Exception:  # ONNX has no one type of error. What is wrong is the backend's to say.
            return
        for name, declared in made.items():
            constants[name], tensor = declared, declared.tensor_type
            yield _bytes(tensor.elem_type, [size.dim_value for size in tensor.shape.dim])


def checked_extent(model: onnx.ModelProto, name: str) -> Extent:
    """Raise if the model nests or inlines past the limits."""
    survey = _Survey(model, name)
    extent = survey.graph(model.graph, {}, 0)
    if extent.depth > MAX_DEPTH:
        raise ModelError(f"{name} {TOO_DEEP}")
    if extent.nodes - survey.written_nodes > MAX_INLINED_NODES:
        raise ModelError(
            f"{name} has functions that would add more than {MAX_INLINED_NODES:,} nodes to it, "
            "which is the limit"
        )
    return extent
