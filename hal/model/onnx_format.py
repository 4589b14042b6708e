"""Parsing and describing ONNX, with protobuf alone. A warm load never imports this."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from hal.errors import ModelError
from hal.model import embedded
from hal.model.attributes import check_attributes
from hal.model.description import Description
from hal.model.element_types import UNKNOWN, typed_nodes
from hal.model.extent import TOO_DEEP, checked_extent
from hal.model.protos import bodies, dtype_of, pb
from hal.tensors import TensorSpec

MAX_METADATA_VALUE = 4 << 20
_NO_VERSION = 2**63 - 1  # As ONNX Runtime reports it.
_FIRST_IR_WITH_DEFAULTS = 4  # Before it, every weight had to be listed as an input.
_RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_RESHAPERS = {"Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_TRAPPING = (pb.TensorProto.INT32, pb.TensorProto.INT64)
_NEVER_MINUS_ONE = {"Exp", "ReduceL2", "Sigmoid", "Softplus", "Sqrt"}
# Exporters write these for "any size", without meaning that two such dimensions are equal.
_NOT_NAMES = {"", "?", "*", "-1", "None"}


def parse(content: bytes, name: str) -> pb.ModelProto:
    try:
        model: pb.ModelProto = pb.ModelProto.FromString(content)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise ModelError(f"{name} {TOO_DEEP}") from None
        raise ModelError(
            f"{name} is truncated, damaged or not an ONNX model: download or export it again"
        ) from None
    if not model.graph.output:
        raise ModelError(f"{name} has no graph with outputs: it is truncated or not an ONNX model")
    if model.ir_version >= 3 and not model.opset_import:
        raise ModelError(f"{name} names no opset, so it may be truncated: export it again")
    return model


def node_name(node: pb.NodeProto, index: int) -> str:
    """What placement and errors call a node, also one that the model left unnamed."""
    return node.name or f"{node.op_type}_{index}"


def nested(nodes: Iterable[pb.NodeProto]) -> Iterator[pb.NodeProto]:
    for node in nodes:
        yield node
        for graph in bodies(node.attribute):
            yield from nested(graph.node)


def all_nodes(model: pb.ModelProto) -> Iterator[pb.NodeProto]:
    """Every node, including those in subgraphs and functions."""
    yield from nested(model.graph.node)
    for function in model.functions:
        yield from nested(function.node)
        for default in bodies(function.attribute_proto):
            yield from nested(default.node)


def all_tensors(model: pb.ModelProto) -> Iterator[pb.TensorProto]:
    """Every stored tensor, wherever it is."""
    attributes = [attribute for node in all_nodes(model) for attribute in node.attribute]
    attributes += [default for function in model.functions for default in function.attribute_proto]
    sparse: list[pb.SparseTensorProto] = []
    for graph in (model.graph, *bodies(attributes)):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        yield from attribute.tensors
        if attribute.HasField("sparse_tensor"):
            sparse.append(attribute.sparse_tensor)
        sparse += attribute.sparse_tensors
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def _external_data(model: pb.ModelProto) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for tensor in all_tensors(model):
        if tensor.data_location == pb.TensorProto.EXTERNAL:
            fields = {entry.key: entry.value for entry in tensor.external_data}
            location = fields.get("location", "")
            end = int(fields.get("offset", 0)) + int(fields.get("length", 0))
            sizes[location] = max(end, sizes.get(location, 0))
    return sizes


def _dimension(dimension: pb.TensorShapeProto.Dimension) -> int | str | None:
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    return None if dimension.dim_param in _NOT_NAMES else dimension.dim_param


def _spec(value: pb.ValueInfoProto) -> TensorSpec:
    declared = value.type
    traits: dict[str, Any] = {}
    if declared.HasField("optional_type"):
        declared, traits["optional"] = declared.optional_type.elem_type, True
    if declared.HasField("sequence_type"):
        declared, traits["kind"] = declared.sequence_type.elem_type, "sequence"
    if declared.HasField("map_type"):
        traits.setdefault("kind", "map")
    tensor = declared.tensor_type
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
    shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return TensorSpec(value.name, dtype, shape, **traits)


def _type_name(declared: pb.TypeProto) -> str:
    """Such as `seq(map(int64,tensor(float)))`."""
    element = pb.TensorProto.DataType.Name
    kind = (declared.WhichOneof("value") or "").removesuffix("_type")
    inner: Any = getattr(declared, f"{kind}_type", declared)
    if kind == "map":
        return f"map({element(inner.key_type).lower()},{_type_name(inner.value_type)})"
    if kind in ("optional", "sequence"):
        return f"{kind.replace('sequence', 'seq')}({_type_name(inner.elem_type)})"
    return f"{kind}({element(inner.elem_type).lower()})" if kind.endswith("tensor") else kind


def _declared(value: pb.ValueInfoProto) -> tuple[str, list[int | str | None]]:
    held = (
        value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    )
    sizes = held.tensor_type.shape.dim
    return _type_name(value.type), [_text(size.dim_param) or _dimension(size) for size in sizes]


def _text(field: str | bytes) -> str:
    """Protobuf hands over text that isn't UTF-8 as bytes."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def _properties(model: pb.ModelProto) -> dict[str, Any]:
    texts = {
        "producer_name": model.producer_name,
        "graph_name": model.graph.name,
        "domain": model.domain,
        "description": model.doc_string,
        "graph_description": model.graph.doc_string,
    }
    version = model.model_version if model.HasField("model_version") else _NO_VERSION
    return {**{name: _text(text) for name, text in texts.items()}, "version": version}


def metadata_of(model: pb.ModelProto) -> dict[str, str]:
    """Without the tuning that hal embeds."""
    entries = (entry for entry in model.metadata_props if entry.key != embedded.KEY)
    return {_text(entry.key): _text(entry.value) for entry in entries}


def is_random(node: pb.NodeProto) -> bool:
    may_train = node.op_type == "Dropout" and len(node.input) > 2 and bool(node.input[2])
    return may_train or node.op_type in _RANDOM


def _names(model: pb.ModelProto, nodes: list[pb.NodeProto]) -> Iterator[str | bytes]:
    for node in nodes:
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
    for graph in (model.graph, *(graph for node in nodes for graph in bodies(node.attribute))):
        values = (*graph.input, *graph.output, *graph.value_info)
        yield from (item.name for item in (graph, *values))
        yield from (size.dim_param for value in values for size in value.type.tensor_type.shape.dim)
    yield from (tensor.name for tensor in all_tensors(model))
    yield from (item.domain for item in model.opset_import)


def _check_unambiguous(model: pb.ModelProto, name: str) -> None:
    """Runtimes let these faults through, and each makes something else of them."""
    standard = {"", "ai.onnx"}
    needs_opset = model.ir_version >= 3 and any(
        node.domain in standard for node in model.graph.node
    )
    if needs_opset and standard.isdisjoint(item.domain for item in model.opset_import):
        raise ModelError(f"{name} names no opset for ONNX's own operators: export it again")
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    types |= {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    for output in model.graph.output:
        declared = output.type.tensor_type.elem_type
        if declared and types.get(output.name, declared) != declared:
            raise ModelError(f"{name} gives its output {output.name!r} two different types")


def _declares_shapes(model: pb.ModelProto, nodes: list[pb.NodeProto]) -> bool:
    """All models declare their outputs'. Those count if a node reads one or is defined by one."""
    graph = model.graph
    if any(x.value_info for x in (graph, *model.functions)) or any(
        any(bodies(node.attribute)) for node in nodes
    ):
        return True
    used = {name for node in graph.node for name in node.input}
    used.update(name for node in graph.node if node.op_type in _RESHAPERS for name in node.output)
    names = [size.dim_param for value in graph.input for size in value.type.tensor_type.shape.dim]
    return (
        any(value.name in used for value in graph.output)
        or any(name and names.count(name) > 1 for name in _NOT_NAMES)
        or any(value.type.HasField("sequence_type") for value in graph.input)
    )


def _may_be_minus_one(tensor: pb.TensorProto) -> bool:
    if tensor.data_type not in _TRAPPING:
        return False
    raw = np.frombuffer(tensor.raw_data, dtype_of(tensor.data_type))  # Alike in either byte order.
    return bool(tensor.data_location) or any(
        -1 in values for values in (raw, tensor.int32_data, tensor.int64_data)
    )


def _divides_integers(model: pb.ModelProto, nodes: list[pb.NodeProto]) -> bool:
    """Whether some divisor may be the integer -1, as far as the node that makes it shows."""
    typed = (
        [(node, UNKNOWN, UNKNOWN) for node in nodes]
        if model.functions
        else typed_nodes(model.graph)
    )
    divisors = {
        name
        for node, dividend, _ in typed
        if node.op_type == "Div" and dividend in (UNKNOWN, *_TRAPPING)
        for name in node.input[1:]
    }
    weights = [tensor for tensor in model.graph.initializer if tensor.name in divisors]
    verdicts = [(tensor.name, _may_be_minus_one(tensor)) for tensor in weights]
    for node in nodes:
        for name in divisors.intersection(node.output):
            tensors = [
                a.t for a in node.attribute if node.op_type == "Constant" and a.HasField("t")
            ]
            suspect = any(map(_may_be_minus_one, tensors)) if tensors else True
            verdicts.append((name, suspect and node.op_type not in _NEVER_MINUS_ONE))
    return any(suspect for _, suspect in verdicts) or divisors != dict(verdicts).keys()


def describe(content: bytes, name: str) -> Description:
    model = parse(content, name)
    _check_unambiguous(model, name)
    nodes = list(all_nodes(model))
    check_attributes(nodes, name)  # First, as measuring the model infers shapes.
    extent, graph = checked_extent(model, name), model.graph
    weights = {tensor.name for tensor in graph.initializer}
    weights.update(tensor.values.name for tensor in graph.sparse_initializer)
    inputs = [value for value in graph.input if value.name not in weights]
    has_defaults = model.ir_version >= _FIRST_IR_WITH_DEFAULTS
    overridable = [value for value in graph.input if value.name in weights and has_defaults]
    tuning = next((e.value for e in model.metadata_props if e.key == embedded.KEY), None)
    return Description(
        inputs=tuple(map(_spec, inputs)),
        outputs=tuple(map(_spec, graph.output)),
        overridable=tuple(map(_spec, overridable)),
        declared={value.name: _declared(value) for value in (*graph.output, *inputs, *overridable)},
        properties=_properties(model),
        nodes=[(node_name(node, index), node.op_type) for index, node in enumerate(graph.node)],
        operators=sorted({node.op_type for node in nodes}),
        external_data=_external_data(model),
        constant_bytes=extent.constant_bytes,
        declares_shapes=_declares_shapes(model, nodes),
        divides_integers=_divides_integers(model, nodes),
        random=any(map(is_random, nodes)),
        control_codes=not all(
            isinstance(text, str) and text.isprintable() for text in _names(model, nodes)
        ),
        metadata={
            key: value if len(value) <= MAX_METADATA_VALUE else None
            for key, value in metadata_of(model).items()
        },
        tuning=tuning,
        digest_without_metadata=(
            embedded.digest_without_metadata(content) if model.metadata_props else None
        ),
    )
