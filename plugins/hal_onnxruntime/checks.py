"""Adding nodes and guarded outputs to a model in its own opset, in subgraphs too."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import Guard
from hal.plugin.graph import Hazards, subgraphs
from hal_onnxruntime.adapt import ORIGIN

FLOAT = ir.DataType.FLOAT
_SHRINK = np.float32(2.0**-64)
_HOLDERS = ("If", "Loop", "Scan", "SequenceMap")


class Splicer:
    """Adds nodes to the end of a graph. They are given in their newest form, as to a `Builder`."""

    def __init__(self, checks: "Checks", graph: ir.Graph, serves: ir.Node | None) -> None:
        """`serves` is the model's node that the time of the new ones counts towards."""
        self._checks = checks
        self._graph = graph
        self._origin = serves.metadata_props.get(ORIGIN, "0") if serves else "0"

    def _add(self, op_type: str, count: int, inputs: Sequence[Any], attrs: Any) -> list[ir.Value]:
        values = [x if isinstance(x, ir.Value | None) else self._constant(x) for x in inputs]
        outputs = [ir.val(self._checks.fresh_name()) for _ in range(count)]
        node = ir.node(op_type, values, attrs, outputs=outputs, name=outputs[0].name)
        node.metadata_props[ORIGIN] = self._origin
        self._graph.append(node)
        return outputs

    def _constant(self, array: Any) -> ir.Value:
        return self.op("Constant", value=ir.tensor(np.asarray(array)))

    def op(self, op_type: str, /, *inputs: Any, **attrs: Any) -> ir.Value:
        """An input is a value or an array."""
        opset = self._checks.opset
        if op_type == "IsNaN" and opset < 20:  # Before, it lacks some types or isn't there at all.
            x, one = self.floats(inputs[0]), np.array(1, np.float32)
            if opset < 9:
                either = self.op("Or", self.op("Less", x, one), self.op("Greater", x, -one))
                return self.op("Not", either)
            inputs = (x,)
        if op_type == "ReduceSum" and len(inputs) > 1 and opset < 13:
            inputs, attrs["axes"] = inputs[:1], inputs[1].tolist()
        if op_type == "Expand" and opset < 8:
            unit = self.op("Tile", np.ones(1, np.int64), self.op("Shape", inputs[1]))
            one = self.op("Reshape", np.ones(1, np.float32), unit)
            return self.op("Mul", inputs[0], self.op("Tile", one, inputs[1]))
        if op_type == "Cast":
            attrs["to"] = int(attrs["to"])
        return self._add(op_type, 1, inputs, attrs)[0]

    def again(self, node: ir.Node, /, *inputs: Any, op_type: str = "") -> list[ir.Value]:
        count = 1 if op_type else len(node.outputs)
        return self._add(op_type or node.op_type, count, inputs, dict(node.attributes))

    def floats(self, value: ir.Value) -> ir.Value:
        known = value.dtype == FLOAT and not value.meta.get("guessed")
        return value if known else self.op("Cast", value, to=FLOAT)

    def total(self, value: Any) -> ir.Value:
        """The sum of a float32 tensor, with the shape [1]."""
        total = self.op("ReduceSum", self.op("Reshape", value, np.array([-1], np.int64)))
        total.dtype, total.shape = FLOAT, ir.Shape([1])
        return total


class Checks:
    def __init__(self, model: ir.Model) -> None:
        self.opset = model.opset_imports.get("", 1)
        self.guards: list[Guard] = []
        self.changed = False
        self._graph = model.graph
        self._numbers = itertools.count()
        self._holders = {body: node for node in model.graph.all_nodes() for body in subgraphs(node)}

    def fresh_name(self) -> str:
        self.changed = True
        return f"hal:check_{next(self._numbers)}"

    def at(self, node: ir.Node) -> Splicer:
        return Splicer(self, node.graph or self._graph, node)

    def _beside(self, value: Any) -> Splicer:
        graph = self._graph if value.graph is None else value.graph
        return Splicer(self, graph, value.producer() or next(iter(value.consumers()), None))

    def is_reachable(self, node: ir.Node) -> bool:
        """The runtime's own operators with subgraphs fix what those may give."""
        holder = self._holders.get(node.graph)  # type: ignore[arg-type]
        return holder is None or (holder.op_type in _HOLDERS and self.is_reachable(holder))

    def _lifted(self, total: Any) -> ir.Value:
        """Make a subgraph's total one more output of the node that holds it, and sum that."""
        holder = self._holders[total.graph]
        for body in subgraphs(holder):
            other = Splicer(self, body, holder)
            mine = body is total.graph
            body.outputs.append(total if mine else other.total(np.zeros(1, np.float32)))
        for name in {"scan_output_axes", "scan_output_directions"} & holder.attributes.keys():
            holder.attributes[name] = ir.AttrInt64s(name, [*holder.attributes[name].value, 0])
        holder.resize_outputs(len(holder.outputs) + 1)
        result, b = holder.outputs[-1], self.at(holder)
        result.name = self.fresh_name()
        if holder.op_type == "SequenceMap":
            items = b.op("SequenceInsert", result, np.zeros(1, np.float32))
            result = b.op("ConcatFromSequence", items, axis=0)
        return b.total(result)

    def guard_sum(self, value: ir.Value, low: float, high: float, problem: str) -> ir.Value:
        """Guard the sum of a float32 tensor that has no negative number. Gives the new output."""
        total = self._beside(value).total(value)
        while total.graph is not self._graph:
            total = self._lifted(total)
        self.guards.append(Guard(len(self._graph.outputs), low, high, problem))
        self._graph.outputs.append(total)
        return total

    def bound(self, value: ir.Value, limit: float, problem: str) -> None:
        """Have a run fail if the value holds NaN, or a number of a size over the limit."""
        graph = self._graph
        if value.graph is graph and value.is_graph_input() and value.const_value is None:
            self.guards.append(Guard(value.name or "", -limit, limit, problem))
        elif value.graph is graph and value.is_graph_output():
            self.guards.append(Guard(list(graph.outputs).index(value), -limit, limit, problem))
        else:
            b = self._beside(value)
            sizes = b.op("Abs", b.floats(value))
            if Hazards.FINITE <= limit < math.inf:  # The sum of finite numbers must be finite.
                sizes = b.op("Mul", sizes, _SHRINK)
            self.guard_sum(sizes, 0, limit, problem)
