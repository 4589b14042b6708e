"""Guarded outputs for a model in its own opset, made as cheaply as ONNX Runtime allows."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import Guard
from hal.plugin.graph import Alarms, Hazards, Splicer

FLOAT = ir.DataType.FLOAT
_SMALL = 1024
_SHRINK = 2.0**-64


class Checks(Alarms):
    def __init__(self, graph: ir.Graph, on_cpu: bool) -> None:
        super().__init__(graph)
        self._on_cpu = on_cpu

    def _beside(self, value: ir.Value) -> Splicer:
        return Splicer(self, self.graph if value.graph is None else value.graph, value.producer())

    def is_reachable(self, node: Any) -> bool:
        """The runtime's own operators with subgraphs fix what those may give."""
        owner = self.owners.get(node.graph)
        return owner is None or (not owner.domain and self.is_reachable(owner))

    def _total(self, graph: ir.Graph, value: ir.Value) -> ir.Value:
        if (node := value.producer()) and node.op_type == "SequenceMap":
            value.type, b = None, self.at(node)
            items = b.SequenceInsert(value, np.float32(0))  # It may have none.
            value = b.ConcatFromSequence(items, axis=0, new_axis=1)
        return super()._total(graph, value)

    def guard_sum(self, value: ir.Value, low: float, high: float, problem: str) -> None:
        """Guard the sum of a float32 tensor that has no negative number."""
        b = self._beside(value)
        total = b.ReduceSum(b.Reshape(value, [-1]))
        if total.graph is self.graph:  # hal compares, which spares a device the nodes for that.
            total.dtype, total.shape = FLOAT, ir.Shape([1])
            self.guards.append(Guard(len(self.graph.outputs), low, high, problem))
            self.graph.outputs.append(total)
        else:
            bad = b.Or(b.IsNaN(total), b.Greater(total, np.float32(high)))
            self.sound(self._total(b.graph, b.Cast(bad, to=FLOAT)), problem)

    def _is_cheap_to_give(self, value: ir.Value) -> bool:
        """For a small tensor, or a batch of them, the nodes of a sum would cost more."""
        if not (self._on_cpu and value.producer() and value.dtype == FLOAT and value.shape):
            return False
        sizes: list[Any] = [size for size in value.shape if isinstance(size, int)]
        return len(value.shape) - len(sizes) <= 1 and math.prod(sizes) <= _SMALL

    def bound_size(self, value: ir.Value, limit: float, problem: str) -> None:
        """Have a run fail if the value holds NaN, or a number of a size over the limit."""
        graph = self.graph
        if value.graph is graph and value.is_graph_input() and value.const_value is None:
            self.guards.append(Guard(value.name or "", -limit, limit, problem))
        elif value.graph is graph and (value.is_graph_output() or self._is_cheap_to_give(value)):
            if not value.is_graph_output():
                graph.outputs.append(value)
                self.changed = True
            self.guards.append(Guard(list(graph.outputs).index(value), -limit, limit, problem))
        else:
            b = self._beside(value)
            sizes = b.Abs(b.floats(value))
            if Hazards.FINITE <= limit < math.inf:  # The sum of finite numbers must be finite.
                sizes = b.Mul(sizes, _SHRINK)
            self.guard_sum(sizes, 0, limit, problem)
