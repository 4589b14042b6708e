"""Dropping the shapes that a model declares for what it computes.

The runtime believes them, even with its optimiser off. They go stale when a model's inputs are
edited, and those that are true it can mostly infer again.
"""

from collections.abc import Iterable

from hal.plugin import Model
from hal.plugin.protos import bodies, pb, remove_where

_LOOP_CONTROLS = 2  # The runtime shapes a body's counter and condition as they are declared.


def _forget(values: Iterable[pb.ValueInfoProto], keep_rank: bool = False) -> None:
    for value in values:
        declared = value.type
        while (kind := declared.WhichOneof("value")) in ("optional_type", "sequence_type"):
            declared = getattr(declared, kind).elem_type
        if keep_rank:
            for size in declared.tensor_type.shape.dim:
                size.Clear()
        elif kind == "tensor_type":
            declared.tensor_type.ClearField("shape")


def _forget_in_graph(graph: pb.GraphProto) -> None:
    given = {value.name for value in (*graph.input, *graph.initializer)}
    remove_where(graph.value_info, lambda value: value.name in given)
    _forget(graph.value_info)
    _forget_in_subgraphs(graph.node)


def _forget_in_subgraphs(nodes: Iterable[pb.NodeProto]) -> None:
    for node in nodes:
        for body in bodies(node.attribute):
            inputs, outputs = body.input[:], body.output[:]
            if node.op_type == "Loop":
                # After no iterations, only its declaration gives a scan output a shape.
                read = {name for inner in body.node for name in inner.input}
                carried = len(inputs) - 1
                outputs[carried:] = [value for value in outputs[carried:] if value.name in read]
                del inputs[:_LOOP_CONTROLS]
            _forget([*inputs, *outputs], keep_rank=node.op_type == "Scan")  # It insists on one.
            _forget_in_graph(body)


def without_shapes(model: Model) -> pb.ModelProto:
    """Only those of its inputs stay, as far as hal holds the caller to them.

    Defaults become constants, which the runtime can fold and pack. A request that overrides one
    runs on another copy of the model.
    """
    proto = model.proto()
    inputs = {value.name: value for value in proto.graph.input}
    for spec in model.description.inputs:
        if spec.kind != "tensor":
            _forget([inputs[spec.name]])
        sizes = inputs[spec.name].type.tensor_type.shape.dim
        for size, enforced in zip(sizes, spec.shape or (), strict=False):
            if enforced is None:  # The runtime would take two sizes named "?" to be equal.
                size.Clear()
    _forget(proto.graph.output)
    for value in proto.graph.output:
        if value.name in inputs:
            value.type.CopyFrom(inputs[value.name].type)
    defaults = {spec.name for spec in model.description.overridable}
    remove_where(proto.graph.input, lambda value: value.name in defaults)
    _forget_in_graph(proto.graph)
    for function in proto.functions:
        _forget(function.value_info)
        _forget_in_subgraphs(function.node)
    return proto
