"""Adding nodes and guarded outputs to a model in its own opset, in subgraphs too."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import Guard, UnsupportedError
from hal.plugin.graph import Alarms, Hazards
from hal_onnxruntime.adapt import ORIGIN

FLOAT = ir.DataType.FLOAT
_SMALL = 1024
_SHRINK = np.float32(2.0**-64)
_OLDEST_OPSET = 6  # Before it, Cast and Reshape have other forms.


def require_checkable(opset: int) -> None:
    """The refusal has the model brought up to a newer opset, and prepared again."""
    if 0 < opset < _OLDEST_OPSET:
        raise UnsupportedError(f"it can't be checked in opset {opset}: export it for a newer one")


class Splicer:
    """Adds nodes to the end of a graph. They are given in their newest form, as to a `Builder`."""

    def __init__(self, checks: "Checks", graph: ir.Graph, serves: ir.Node | None) -> None:
        """`serves` is the model's node that the time of the new ones counts towards."""
        self._checks = checks
        self.graph = graph
        self._origin = serves.metadata_props.get(ORIGIN, "0") if serves else "0"

    def _add(self, op_type: str, count: int, inputs: Sequence[Any], attrs: Any) -> list[ir.Value]:
        require_checkable(self._checks.opset)
        values = [x if isinstance(x, ir.Value | None) else self._constant(x) for x in inputs]
        self._checks.changed = True
        outputs = [ir.val(self._checks.fresh("hal:check")) for _ in range(count)]
        node = ir.node(op_type, values, attrs, outputs=outputs, name=outputs[0].name)
        node.metadata_props[ORIGIN] = self._origin
        self.graph.append(node)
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
            seed = self.op("Reshape", np.ones(1, np.float32), unit)
            return self.op("Mul", inputs[0], self.op("Tile", seed, inputs[1]))
        if op_type == "Cast":
            attrs["to"] = int(attrs["to"])
        return self._add(op_type, 1, inputs, attrs)[0]

    def again(self, node: ir.Node, /, *inputs: Any, op_type: str = "") -> list[ir.Value]:
        count = 1 if op_type else len(node.outputs)
        return self._add(op_type or node.op_type, count, inputs, dict(node.attributes))

    def floats(self, value: ir.Value) -> ir.Value:
        known = value.dtype == FLOAT and not value.meta.get("guessed")
        return value if known else self.op("Cast", value, to=FLOAT)


class Checks(Alarms):
    def __init__(self, model: ir.Model, on_cpu: bool) -> None:
        super().__init__(model.graph)
        self._on_cpu = on_cpu
        self.opset = model.opset_imports.get("", 0)
        self.changed = False

    def at(self, node: Any) -> Splicer:
        return Splicer(self, node.graph, node)

    def _beside(self, value: ir.Value) -> Splicer:
        return Splicer(self, self.graph if value.graph is None else value.graph, value.producer())

    def is_reachable(self, node: Any) -> bool:
        """The runtime's own operators with subgraphs fix what those may give."""
        owner = self.owners.get(node.graph)
        return owner is None or (not owner.domain and self.is_reachable(owner))

    def _total(self, graph: ir.Graph, value: ir.Value) -> ir.Value:
        if (node := value.producer()) and node.op_type == "SequenceMap":
            value.type, b = None, self.at(node)
            items = b.op("SequenceInsert", value, np.float32(0))  # It may have none.
            value = b.op("ConcatFromSequence", items, axis=0, new_axis=1)
        return super()._total(graph, value)

    def guard_sum(self, value: ir.Value, low: float, high: float, problem: str) -> None:
        """Guard the sum of a float32 tensor that has no negative number."""
        b = self._beside(value)
        total = b.op("ReduceSum", b.op("Reshape", value, np.array([-1], np.int64)))
        if total.graph is self.graph:  # hal compares, which spares a device the nodes for that.
            total.dtype, total.shape = FLOAT, ir.Shape([1])
            self.guards.append(Guard(len(self.graph.outputs), low, high, problem))
            self.graph.outputs.append(total)
        else:
            bad = b.op("Or", b.op("IsNaN", total), b.op("Greater", total, np.float32(high)))
            self.sound(self._total(b.graph, b.op("Cast", bad, to=FLOAT)), problem)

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
            sizes = b.op("Abs", b.floats(value))
            if Hazards.FINITE <= limit < math.inf:  # The sum of finite numbers must be finite.
                sizes = b.op("Mul", sizes, _SHRINK)
            self.guard_sum(sizes, 0, limit, problem)
