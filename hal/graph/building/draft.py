"""A graph while it is being worked on, and its assembly into a model."""

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from hal.graph.building.allowance import Allowance
from hal.graph.building.builder import Builder, detach
from hal.graph.nodes import OPSET, Origin, is_tensor, nested, origin, reads, subgraphs


@dataclass
class Draft:
    """Nodes in the order to run them. They belong to no graph yet, and names may be missing."""

    inputs: list[ir.Value]
    nodes: list[ir.Node]
    outputs: dict[str, ir.Value]
    origins: dict[str, Origin]
    """The model's node behind each output, even one that was simplified away."""
    allowance: Allowance = field(default_factory=Allowance)


def prune(nodes: Sequence[ir.Node], results: Iterable[ir.Value | None]) -> list[ir.Node]:
    """The nodes that the results depend on. The rest are discarded."""
    needed, kept = set(results), []
    for node in reversed(nodes):
        if needed.isdisjoint(node.outputs):
            for inner in nested(node):
                detach(inner)
        else:
            needed.update(reads(node))
            kept.append(node)
    return kept[::-1]


def copy_of(b: Builder, value: ir.Value) -> ir.Value:
    """An Identity that stays, for an output that needs a value of its own."""
    (copy,) = b.add(ir.Node("", "Identity", [value]))
    copy.type = ir.TensorType(value.dtype) if is_tensor(value) and value.dtype else value.type
    copy.shape = value.shape
    return copy


class Names:
    """Hands out names that are all different."""

    def __init__(self, taken: Iterable[str | None] = ()) -> None:
        self._taken = set(taken)
        self._counts: collections.Counter[str] = collections.Counter()

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name


def assemble(draft: Draft) -> ir.Model:
    """The model, for a draft in which each output comes from a node and has only one name."""
    for name, value in draft.outputs.items():
        value.name = name
    nodes = [inner for node in draft.nodes for inner in nested(node)]
    read = dict.fromkeys(value for node in nodes for value in node.inputs if value is not None)
    weights = [value for value in read if value.const_value is not None]
    named = {*draft.inputs, *draft.outputs.values()}
    node_names, value_names = Names(), Names(value.name for value in named)
    for node in nodes:
        source = origin(node)
        same = source.op_type == node.op_type
        node.name = node_names.fresh(source.name if same else f"{source.name}/{node.op_type}")
        for value in (*node.outputs, *(v for graph in subgraphs(node) for v in graph.inputs)):
            if value not in named:
                value.name = value_names.fresh(value.name or f"{node.name}_output")
    for value in weights:
        value.name = value_names.fresh(value.name or "constant")
    graph = ir.Graph(
        [value for value in draft.inputs if value in read],
        list(draft.outputs.values()),
        nodes=draft.nodes,
        initializers=weights,
        opset_imports={"": OPSET},
        name="main",
    )
    return ir.Model(graph, ir_version=onnx.IR_VERSION)
