"""Guards for the values of a finished graph, however deep in subgraphs they are.

An alarm is a float32 scalar that counts a value's offending items. It becomes a further output of
each If, Loop or Scan around it and then of the graph, where a guard demands that it is 0.
"""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.graph.building.builder import Builder, constant_value
from hal.graph.building.draft import prune
from hal.graph.building.editing import Editor, Splicer, all_nodes
from hal.graph.guards.indices import index_ranges
from hal.graph.nodes import constant, origin, subgraphs
from hal.model.guards import Guard


def outside(b: Builder, value: ir.Value, low: float, high: float) -> ir.Value:
    """Marks the items that are NaN or out of range."""
    if value.dtype is not None and value.dtype.is_integer():
        kind = np.iinfo(value.dtype.numpy())
        return b.Or(b.Less(value, max(low, kind.min)), b.Greater(value, min(high, kind.max)))
    x = b.Cast(value, to=ir.DataType.FLOAT)
    if low == -high:
        return b.Not(b.LessOrEqual(b.Abs(x), high))
    return b.Not(b.And(b.GreaterOrEqual(x, low), b.LessOrEqual(x, high)))


class Alarms(Editor):
    """Guards values of a lowered graph, however deep in subgraphs, by adding outputs to it."""

    def __init__(self, graph: ir.Graph) -> None:
        super().__init__(graph)
        self.guards: list[Guard] = []
        """For `Preparation.guard`, once all alarms are set."""

    def bound(self, value: ir.Value, low: float, high: float, problem: str) -> None:
        """Have a run fail if the value holds NaN, or a number outside `low` to `high`."""
        if value.is_graph_input() and value.graph is self.graph:
            self.guards.append(Guard(value.name or "", low, high, problem))
        else:
            b = self.builder()
            self.forbid(b, outside(b, value, low, high), value.graph, problem)

    def forbid(self, b: Builder, marks: ir.Value, graph: Any, problem: str) -> None:
        """Have a run fail if any of the marks is true. `b` built them, to go into `graph`."""
        if (known := constant(marks)) is None or known.any():
            ones = b.Where(marks, np.float32(1), np.float32(0))
            graph.extend(self.name(prune(b.nodes, [ones])))
            self.sound(self._total(graph, ones), problem)

    def sound(self, alarm: Any, problem: str) -> None:
        """Have a run fail unless this scalar, which a node of any subgraph makes, is always 0."""
        while alarm.graph is not self.graph:
            alarm = self._carry_out(alarm)
        self.guards.append(Guard(len(self.graph.outputs), 0, 0, problem))
        self.graph.outputs.append(alarm)

    def _total(self, graph: ir.Graph, value: ir.Value) -> ir.Value:
        return _scalar(Splicer(self, graph).ReduceSum(value, keepdims=0))

    def _carry_out(self, alarm: Any) -> ir.Value:
        body = alarm.graph
        node: Any = self.owners[body]
        for graph in subgraphs(node):
            silent = graph is not body
            graph.outputs.append(
                self._total(graph, constant_value([0], np.float32)) if silent else alarm
            )
        for name in ("scan_output_axes", "scan_output_directions"):
            if name in node.attributes:
                node.attributes[name] = ir.AttrInt64s(name, [*node.attributes[name].value, 0])
        if node.op_type == "Loop":
            self._end_loop(body, alarm)
        node.resize_outputs(len(node.outputs) + 1)
        carried = node.outputs[-1]
        carried.name, carried.type = self.fresh(f"{node.name}_alarm"), alarm.type
        return _scalar(carried) if node.op_type == "If" else self._total(node.graph, carried)

    def _end_loop(self, body: ir.Graph, alarm: ir.Value) -> None:
        """A loop that waits for a value that has gone wrong might never end."""
        going: Any = body.outputs[0]
        maker = going.producer()
        source = maker.inputs[0] if maker and maker.op_type == "Identity" else going
        if source is not body.inputs[1] and source.const_value is None:
            b = Splicer(self, body)
            both = body.outputs[0] = b.And(going, b.Less(alarm, 0.5))
            both.type, both.shape = going.type, going.shape


def _scalar(value: ir.Value) -> ir.Value:
    value.type, value.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape([])
    return value


def _guard_indices(alarms: Alarms, node: Any) -> None:
    b = alarms.builder()
    marks = [outside(b, *each) for each in index_ranges(b, node)]
    bad = functools.reduce(b.Or, marks) if marks else None
    if bad is None or ((known := constant(bad)) is not None and not known.any()):
        b.discard()
        return
    if node.op_type.startswith(("Gather", "Scatter")):  # The run has to survive until the check.
        node.graph.insert_before(node, alarms.name(b.nodes))
        alarms.amend_input(node, 1, lambda b, indices: b.Where(bad, 0, indices))
        b = alarms.builder()
    problem = f"an index is out of range for a {node.op_type} in node {origin(node).name!r}"
    alarms.forbid(b, bad, node.graph, problem)


def guard_inner_indices(alarms: Alarms) -> None:
    """Check the indices in subgraphs. `lower` has seen to those of the graph itself."""
    for node in all_nodes(alarms.graph):
        if node.graph is not alarms.graph:
            _guard_indices(alarms, node)
