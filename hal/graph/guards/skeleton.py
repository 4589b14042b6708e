"""The guards of a model that isn't ONNX, whose skeleton goes through the same analysis."""

from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.errors import UnsupportedError, printable
from hal.graph.analysis.hazards import Hazards
from hal.graph.building.builder import constant_value
from hal.graph.nodes import Origin, constant
from hal.model.guards import Guard
from hal.model.skeleton import Operator, Skeleton

Domain = tuple[float, float]
"""The numbers that a kernel is right for. NaN is never among them."""

_FINITE = (-Hazards.FINITE, Hazards.FINITE)
_FLOATS = {
    "float16": ir.DataType.FLOAT16,
    "float32": ir.DataType.FLOAT,
    "float64": ir.DataType.DOUBLE,
}
_EPSILON = ir.AttrFloat32("epsilon", 1e-5)  # That of a normalisation is taken to be positive.
_COMPOSITES: dict[str, Callable[..., ir.Value]] = {
    "Embedding": lambda op, indices, table: op("Gather", table, indices),
    "Relu6": lambda op, x: op("Clip", x, 0, 6),
    "Rsqrt": lambda op, x: op("Pow", x, -0.5),
    "Scale": lambda op, x, scale, bias=0: op("Add", op("Mul", x, scale), bias),
    "Square": lambda op, x: op("Mul", x, x),
    "SquaredDifference": lambda op, a, b: op("Pow", op("Sub", a, b), 2),
}
_LOOKUPS = ("Embedding", "Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")


class _Mirror:
    """An ONNX node for each operator, shown to `Hazards` in order."""

    def __init__(
        self, skeleton: Skeleton, keep_nan: Container[str], domains: Mapping[str, Domain]
    ) -> None:
        self._skeleton, self._keep_nan, self._domains = skeleton, keep_nan, domains
        self._hazards = Hazards(ir.Graph([], [], nodes=[]))
        self._values: dict[int, ir.Value] = {}
        # A value's tensor, or else the operator that has the value inside it.
        self._places: dict[ir.Value, int | Operator] = {}
        self._ranges: list[tuple[ir.Value, float, float, str]] = []
        for operator in skeleton.operators:
            self._add(operator)

    def _value(self, index: int) -> ir.Value:
        if index not in self._values:
            tensor = self._skeleton.tensors[index]
            known = tensor.values if tensor.dtype in _FLOATS else None
            self._hold(index, ir.Value() if known is None else constant_value(known))
        return self._values[index]

    def _hold(self, index: int, value: ir.Value) -> None:
        tensor = self._skeleton.tensors[index]
        value.name = tensor.name
        value.type = ir.TensorType(_FLOATS.get(tensor.dtype, ir.DataType.INT32))
        self._values[index], self._places[value] = value, index

    def _add(self, operator: Operator) -> None:
        operands = [self._value(index) for index in operator.inputs if index >= 0]
        if self._skeleton.onnx_names.get(operator.kind) == "Cast" and operands:
            first = self._skeleton.tensors[operator.outputs[0]]
            if constant(operands[0]) is not None and first.dtype == "float32":
                self._values[operator.outputs[0]] = operands[0]  # Weights stored in fp16.
                return
        steps = [self._nodes(operator, operator.kind, operands)]
        if operator.activation:
            steps.append(self._nodes(operator, operator.activation, [steps[0][1][-1].outputs[0]]))
        for index, value in zip(operator.outputs, steps[-1][1][-1].outputs, strict=True):
            self._hold(index, value)
        for op_type, nodes in steps:
            for value in () if op_type in self._keep_nan else operands:
                self._require(value, nodes[0], *self._domains.get(op_type, _FINITE))
            for node in nodes:
                self._hazards.note(node)
            operands = [nodes[-1].outputs[0]]

    def _nodes(self, at: Operator, kind: str, operands: list[Any]) -> tuple[str, list[ir.Node]]:
        op_type, nodes = self._skeleton.onnx_names.get(kind, "Unknown"), []

        def op(op_type: str, *inputs: Any) -> ir.Value:
            values = [constant_value(x, np.float32) if np.isscalar(x) else x for x in inputs]
            nodes.append(
                node := ir.Node("", op_type, values, [_EPSILON], num_outputs=len(at.outputs))
            )
            node.meta["origin"] = Origin(-1, *at.node)
            dtype = _FLOATS.get(self._skeleton.tensors[at.outputs[0]].dtype, ir.DataType.INT32)
            node.outputs[0].type, self._places[node.outputs[0]] = ir.TensorType(dtype), at
            return node.outputs[0]

        _COMPOSITES[op_type](op, *operands) if op_type in _COMPOSITES else op(op_type, *operands)
        return op_type, nodes

    def _require(self, value: ir.Value, node: ir.Node, low: float, high: float) -> None:
        if value.dtype == ir.DataType.INT32:
            return
        if low == -high:
            self._hazards.require(value, node, high)
            return
        self._hazards.rely_on(value, node)
        bounds = self._hazards.range_of(value)
        if bounds.nan or not low <= bounds.low <= bounds.high <= high:
            at = node.meta["origin"]
            problem = (
                f"node {at.name!r} ({at.op_type}) got {{value}}, and can't take NaN or a number"
            )
            self._ranges.append((value, low, high, f"{problem} outside {low:.2g} to {high:.2g}"))
            self._hazards.assume_not_nan(value)

    def guards(self) -> Iterator[Guard]:
        watches = [(x.value, -x.limit, x.limit, x.problem) for x in self._hazards.watches]
        order = {value: position for position, value in enumerate(self._places)}
        for value, low, high, problem in sorted(watches + self._ranges, key=lambda x: order[x[0]]):
            place = self._places[value]
            if isinstance(place, int):
                yield Guard(place, low, high, problem)
            else:
                yield from self._inside(place, Guard(0, low, high, problem))

    def _inside(self, operator: Operator, guard: Guard) -> Iterator[Guard]:
        """Guard what enters a fused activation or, failing that, all that it could come from."""
        if operator.activation and (index := self._skeleton.unfuse(operator)) is not None:
            yield guard._replace(tensor=index)
        elif operator.activation and self._skeleton.onnx_names.get(operator.kind) == "Div":
            raise UnsupportedError(printable(f"the activation in {operator.place} would hide 0/0"))
        else:
            operands = {x: self._skeleton.tensors[x].values for x in operator.inputs if x >= 0}
            gain = sum(np.abs(x).sum(dtype=float) for x in operands.values() if x is not None)
            limit = min(Hazards.SAFE_MAGNITUDE, Hazards.FINITE / 2 / (float(gain) or 1))
            varying = (x for x, values in operands.items() if values is None)
            yield from (Guard(x, -limit, limit, guard.problem) for x in varying)
            yield guard._replace(tensor=operator.outputs[0])


def nan_guards(
    skeleton: Skeleton, keep_nan: Container[str], domains: Mapping[str, Domain]
) -> list[Guard]:
    """Keep NaN from the kernels that would hide it. Each guard goes by its tensor's number.

    Operators go by their ONNX names. Any that is in neither table needs finite numbers.
    """
    return list(_Mirror(skeleton, keep_nan, domains).guards())


def _index_ranges(
    skeleton: Skeleton, operator: Operator, op_type: str
) -> Iterator[tuple[int, int]]:
    """Tensors of indices, each with the size of the axis that it points into."""
    table, indices = operator.inputs[1::-1] if op_type == "Embedding" else operator.inputs[:2]
    sizes, picks = skeleton.tensors[table].shape, skeleton.tensors[indices]
    if not op_type.endswith("ND"):
        if (axis := operator.options.get("axis", 0)) in range(-len(sizes), len(sizes)):
            yield indices, sizes[axis]
    elif picks.shape and (sizes := sizes[: max(picks.shape[-1], 0)]) and min(sizes) >= 0:
        yield indices, max(sizes)
        for number, size in enumerate(sizes):
            if size < max(sizes) and (column := skeleton.column(indices, number, operator)):
                yield column, size


def index_guards(skeleton: Skeleton, from_end: bool) -> list[Guard]:
    """For each lookup in a table of known size. `from_end` allows negative indices."""
    guards = []
    for operator in list(skeleton.operators):
        if (op_type := skeleton.onnx_names.get(operator.kind)) in _LOOKUPS:
            for indices, size in _index_ranges(skeleton, operator, op_type):
                low = -size if from_end else 0
                problem = f"{operator.place} got an index outside {low} to {size - 1}: {{value}}"
                guards += [Guard(indices, low, size - 1, problem)] if size >= 0 else []
    return guards
