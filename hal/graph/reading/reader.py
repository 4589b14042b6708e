"""Reading ONNX's nodes into a Builder: those of a model, a subgraph or a function's body.

It inlines and sorts as it goes, so that each node is inferred and folded before the next is read.
Unrolling and the rewrites through function bodies need that, so onnx-ir's passes could only run
ahead of it. With the version converter, they gain one node case in 2,228, and take longer than all
of `simplify`.
"""

import collections
import dataclasses
import graphlib
import math
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from hal.errors import ModelError
from hal.graph.building import inference
from hal.graph.building.builder import Builder, NotApplicableError, constant_value
from hal.graph.building.defaults import decoded
from hal.graph.nodes import OPSET, static_shape, subgraphs
from hal.graph.reading import control_flow
from hal.graph.reading.upgrades import NodeSpec, upgrade
from hal.model.protos import free_names
from hal.tensors import Array

Scope = MutableMapping[str, ir.Value]
STANDARD = ("", "ai.onnx")
_CONSTANT_TYPES = {"value_float": "float32", "value_int": "int64", "value_string": "object"}


class Weights:
    """Stored tensors as arrays. External data is mapped rather than read."""

    def __init__(self, external_files: Mapping[str, Path]) -> None:
        self._files = external_files
        self._mapped: dict[str, Array] = {}

    def dense(self, tensor: onnx.TensorProto) -> Array:
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(tensor)
            if tensor.data_type == onnx.TensorProto.STRING:  # onnx would drop trailing NULs.
                texts = [text.decode() for text in tensor.string_data]
                return np.array(texts, object).reshape(tensor.dims)
            return onnx.numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError, OSError) as error:
            raise ModelError(f"tensor {tensor.name!r} is damaged ({error})") from None

    def sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        array = np.zeros(tuple(tensor.dims), values.dtype)
        if indices.ndim == 1:
            array.flat[indices] = values
        else:
            array[tuple(indices.T)] = values
        return array

    def _external(self, tensor: onnx.TensorProto) -> Array:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        dtype, shape = ir.DataType(tensor.data_type), tuple(tensor.dims)
        size = math.ceil(math.prod(shape) * dtype.bitwidth / 8)
        if not size:
            return np.empty(shape, dtype.numpy())
        location, start = fields["location"], int(fields.get("offset", 0))
        if start < 0 or int(fields.get("length", size)) < size:
            raise ValueError("its place in the external data doesn't fit its shape")
        if location not in self._mapped:
            self._mapped[location] = np.asarray(np.memmap(self._files[location], mode="r"))
        raw = self._mapped[location][start : start + size]
        if dtype.bitwidth >= 8:
            return raw.view(dtype.numpy()).reshape(shape)
        packed = onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=raw.tobytes())
        return onnx.numpy_helper.to_array(packed)


def in_order(nodes: Sequence[onnx.NodeProto]) -> list[int]:
    """The indices of the nodes, in an order in which they can run. Some tools don't sort them."""
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if makers.setdefault(name, index) != index:
                raise ModelError(f"two nodes both make the value {name!r}")
    needs = {
        i: [makers[n] for n in free_names(node) if n in makers] for i, node in enumerate(nodes)
    }
    if all(maker < index for index, its in needs.items() for maker in its):
        return list(needs)
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError:
        raise ModelError("its nodes form a cycle") from None


def opset_of(imports: Sequence[onnx.OperatorSetIdProto], default: int) -> int:
    return max((item.version for item in imports if item.domain in STANDARD), default=default)


def look_up(scope: Scope, name: str) -> ir.Value:
    if name not in scope:
        raise ModelError(f"nothing makes the value {name!r}")
    return scope[name]


@dataclass(frozen=True)
class Reader:
    opset: int = OPSET
    weights: Weights = field(default_factory=lambda: Weights({}))
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto] = field(default_factory=dict)
    arguments: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    """The attributes that the enclosing function was called with."""

    def initializers(self, graph: onnx.GraphProto) -> dict[str, ir.Value]:
        arrays = {tensor.name: self.weights.dense(tensor) for tensor in graph.initializer}
        arrays |= {t.values.name: self.weights.sparse(t) for t in graph.sparse_initializer}
        values = {name: constant_value(array) for name, array in arrays.items()}
        for name, value in values.items():
            value.name = name
        return values

    def graph(
        self, b: Builder, graph: onnx.GraphProto, outer: Scope, inputs: Sequence[ir.Value] = ()
    ) -> list[ir.Value]:
        """Add a subgraph's nodes, and give its outputs."""
        given = {formal.name: value for formal, value in zip(graph.input, inputs, strict=False)}
        scope = collections.ChainMap(self.initializers(graph) | given, outer)
        for index in in_order(graph.node):
            self.node(b, graph.node[index], scope)
        return [look_up(scope, output.name) for output in graph.output]

    def call(
        self,
        b: Builder,
        function: onnx.FunctionProto,
        inputs: Sequence[ir.Value | None],
        attrs: Mapping[str, onnx.AttributeProto],
    ) -> list[ir.Value | None]:
        """Add a function's nodes, and give its outputs."""
        inner = dataclasses.replace(
            self,
            opset=opset_of(function.opset_import, self.opset),
            arguments={default.name: default for default in function.attribute_proto} | dict(attrs),
        )
        scope: dict[str, Any] = dict.fromkeys(function.input)
        scope.update(zip(function.input, inputs, strict=False))
        for node in function.node:
            inner.node(b, node, scope)
        return [scope.get(name) for name in function.output]

    def node(self, b: Builder, node: onnx.NodeProto, scope: Scope) -> None:
        """Add a node, and put its outputs in the scope."""
        b.allowance.nodes -= 1
        names = list(node.output)
        while names and not names[-1]:
            names.pop()
        inputs = [look_up(scope, name) if name else None for name in node.input]
        results = self._results(b, node, inputs, len(names), scope)
        if len(results) < len(names):
            raise ModelError(f"{node.op_type} doesn't have {len(names)} outputs")
        scope.update((name, value) for name, value in zip(names, results, strict=False) if name)

    def _results(
        self, b: Builder, node: onnx.NodeProto, inputs: list[Any], count: int, scope: Scope
    ) -> Sequence[Any]:
        protos = {
            attr.name: self.arguments[attr.ref_attr_name] if attr.ref_attr_name else attr
            for attr in node.attribute
            if not attr.ref_attr_name or attr.ref_attr_name in self.arguments
        }
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            return self.call(b, function, inputs, protos)
        try:
            if node.domain not in STANDARD:
                raise NotApplicableError(f"its domain, {node.domain!r}, isn't standard ONNX")
            if self.opset > OPSET:
                raise NotApplicableError(
                    f"opset {self.opset} is newer than {OPSET}, the last that the installed onnx "
                    "knows: pip install --upgrade onnx"
                )
            if not inference.schema(node.op_type, self.opset):
                raise NotApplicableError(f"opset {self.opset} of ONNX has no such operator")
            attrs = {name: self._attribute(proto) for name, proto in protos.items()}
            spec = NodeSpec(node.op_type, list(inputs), attrs, count)
            upgrade(b, spec, self.opset)
            if any(isinstance(value, onnx.GraphProto) for value in spec.attrs.values()):
                return control_flow.read(
                    b, spec, lambda b, graph, given: self.graph(b, graph, scope, given)
                )
            return _emit(b, spec)
        except NotApplicableError as reason:
            captured = [scope[name] for name in free_names(node) if name not in ("", *node.input)]
            foreign = ir.Node(node.domain, node.op_type, inputs + captured, num_outputs=count)
            foreign.meta["refusal"] = str(reason)
            return b.add(foreign)

    def _attribute(self, proto: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(proto)
        if isinstance(value, onnx.TensorProto):
            return self.weights.dense(value)
        if isinstance(value, onnx.SparseTensorProto):
            return self.weights.sparse(value)
        if isinstance(value, onnx.TypeProto):
            return ir.serde.deserialize_attribute(proto)
        return decoded(value)


def function_body(b: Builder, node: ir.Node) -> list[ir.Value | None] | None:
    """The node as ONNX defines it through other operators, where it does."""
    function = inference.definition(node)
    return function and Reader().call(b, function, node.inputs, {})[: len(node.outputs)]


def _infer_through_body(node: ir.Node, memo: inference.Memo) -> None:
    """For the operators whose own inference says nothing, or less than their definition."""
    given = [value for value in node.inputs if value is not None]
    known = all(static_shape(value) is not None for value in given)
    vague = [v for v in node.outputs if v.shape is None or (known and static_shape(v) is None)]
    if not vague or subgraphs(node) or any(value.type is None for value in given):
        return
    scratch = Builder(memo=memo)
    try:
        for output, result in zip(node.outputs, function_body(scratch, node) or (), strict=False):
            if result is not None and output in vague and result.dtype:
                output.type, output.shape = (
                    ir.TensorType(result.dtype),
                    result.shape or output.shape,
                )
    except ModelError:
        pass  # A definition need not cover every use of its operator.
    finally:
        scratch.discard()


def _emit(b: Builder, spec: NodeSpec) -> Sequence[ir.Value]:
    if spec.op_type == "Constant":
        ((name, value),) = spec.attrs.items()
        return [constant_value(value, _CONSTANT_TYPES.get(name.removesuffix("s")))]
    if spec.op_type == "CastLike" and spec.inputs[1].dtype:
        spec.op_type, spec.attrs["to"] = "Cast", spec.inputs.pop().dtype
    if (items := control_flow.from_sequence(b, spec)) is not None:
        return items
    count = len(b.nodes)
    try:
        results = b.ops(spec.op_type, spec.outputs, *spec.inputs, **spec.attrs)
    except inference.RankError as error:
        raise NotApplicableError(
            f"its inputs have ranks that ONNX doesn't define: {error}"
        ) from None
    for node in b.nodes[count:]:
        _infer_through_body(node, b.memo)
    if (like := spec.reshape_like) is not None:
        return [b.Reshape(results[0], b.Shape(like))]
    return results
