"""Checks for what OpenVINO would lose without a word: a wide integer, a NaN or an fp16 overflow.

Each is a range for one of the graph's inputs, or for an output that is added for it.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin.graph import Hazards, attribute, constant, origin, subgraphs

_IN_INT32 = {"Add", "CumSum", "Mul", "Sub"}
_IN_FLOAT32 = {"Div", "Einsum", "MatMul", "Mod", "Pow"}  # And the reductions.
_WIDE = (ir.DataType.INT64, ir.DataType.UINT64, ir.DataType.UINT32)
_ELEMENTWISE = {"Celu", "Clip", "Exp", "HardSigmoid", "Max", "Min", "Relu"}
_HIDING_NAN = _ELEMENTWISE | {"ArgMax", "ArgMin", "Attention", "GRU", "GlobalMaxPool", "GridSample"}
_HIDING_NAN |= {"Hardmax", "LSTM", "MaxPool", "NonMaxSuppression", "RNN", "ReduceLogSumExp"}
_HIDING_NAN |= {"ReduceMax", "ReduceMin", "RoiAlign", "QuantizeLinear", "Softmax", "TopK", "Unique"}


class _Checks:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._tape = ir.tape.Tape(graph)
        self.inputs: list[tuple[str, float, float, str]] = []
        self.outputs: list[tuple[int, float, float, str]] = []

    def op(self, op_type: str, *operands: Any, **attributes: Any) -> Any:
        """A Python number stands for a float32 constant, and a list for integers."""
        values = [
            x if x is None or isinstance(x, ir.Value) else self._constant(x) for x in operands
        ]
        return self._tape.op(op_type, values, attributes)

    def _constant(self, numbers: Any) -> ir.Value:
        array = np.array(numbers, np.int64 if isinstance(numbers, list) else np.float32)
        return self._tape.op("Constant", [], {"value": ir.Tensor(array)})

    def floats(self, value: ir.Value) -> Any:
        return self.op("Cast", value, to=int(ir.DataType.FLOAT))

    def add(self, result: ir.Value, low: float, high: float, problem: str) -> None:
        self.outputs.append((len(self._graph.outputs), low, high, problem))
        self._graph.outputs.append(result)

    def bound(self, value: ir.Value, limit: float, problem: str) -> None:
        if value.is_graph_input():
            self.inputs.append((value.name or "", -limit, limit, problem))
        else:
            fine = self.op("LessOrEqual", self.op("Abs", self.floats(value)), limit)
            self.add(self.op("ReduceSum", self.op("Where", fine, 0, 1)), 0, 0, problem)


def _is_float(value: Any) -> bool:
    return value is not None and value.dtype is not None and value.dtype.is_floating_point()


def _floats(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value and _is_float(value)]


def _in_floats(checks: _Checks, node: Any) -> Any:
    """The largest numbers that the node meets, worked out where they can't wrap around."""
    count = 1 if node.op_type.startswith(("Reduce", "CumSum")) else len(node.inputs)
    floats = list(map(checks.floats, node.inputs[:count]))
    if node.op_type in ("Cast", "Div", "Mod"):
        return floats[0]
    return checks.op(node.op_type, *floats, *node.inputs[count:], **node.attributes)


def _guard_integers(checks: _Checks, nodes: list[Any], inputs: list[ir.Value]) -> None:
    data = set(inputs)
    for node in nodes:
        if node.op_type in ("Shape", "Size") or data.isdisjoint(node.inputs):
            continue  # Arithmetic on shapes stays small.
        data.update(node.outputs)
        dtype, rounds = node.outputs[0].dtype, node.op_type.startswith((*_IN_FLOAT32, "Reduce"))
        widens = node.op_type == "Cast" and dtype in _WIDE and _is_float(node.inputs[0])
        if dtype.is_integer() and (rounds or widens or node.op_type in _IN_INT32):
            exact, kind = 2 ** (24 if rounds else 31) - 1, np.iinfo(dtype.numpy())
            low, high = max(kind.min, -exact), min(kind.max, exact)
            problem = f"a value in node {node.name!r} doesn't fit {low} to {high}, its limit"
            checks.add(_in_floats(checks, node), low, high, problem)


def _hides_nan(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return _is_float(node.inputs[0]) and not _is_float(node.outputs[0])
    return node.op_type in _HIDING_NAN or attribute(node, "reduction") in ("max", "min")


def _keep_nan(node: Any, operands: list[ir.Value]) -> list[ir.Node]:
    """Add nodes that put these operands' NaNs back into an elementwise node's result."""
    added: list[ir.Node] = []
    for index, x in enumerate(operands):
        test = ir.node("Equal", [x, x])
        choice = ir.node("Where", [test.outputs[0], None, x])
        old, new = node.outputs[0], choice.outputs[0]
        new.type, new.shape, name = old.type, old.shape, old.name
        old.name, test.outputs[0].name = f"{name}/plain{index}", f"{name}/is_number{index}"
        new.name, test.outputs[0].type = name, ir.TensorType(ir.DataType.BOOL)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        choice.replace_input_with(1, old)
        choice.meta["origin"] = origin(node)
        node.graph.insert_after(node, [test, choice])
        node = choice
        added.append(choice)
    return added


def _exposed(node: ir.Node) -> list[Any]:
    """The values in which this node would hide a NaN, once its subgraphs are mended.

    No check can be made inside a subgraph, so its nodes that can't be mended expose all it reads.
    """
    inside = [inner for body in subgraphs(node) for inner in body.all_nodes()]
    for inner in inside:
        if inner.op_type in _ELEMENTWISE:
            _keep_nan(inner, [x for x in _floats(inner) if constant(x) is None])
    if not any(map(_hides_nan, [node, *(x for x in inside if x.op_type not in _ELEMENTWISE)])):
        return []
    read = [value for reader in [node, *inside] for value in _floats(reader)]
    return [value for value in read if value.graph is node.graph]


def _mask_alone(hazards: Hazards, node: Any) -> tuple[Any, ...]:
    """An operation whose result is finite just where the Softmax's operand is. For attention it
    leaves the scores out, so that it is small and the layer's own nodes stay fused."""
    x = node.inputs[0]
    masking, last = x.producer(), (-1, len(x.shape or ()) - 1)
    if masking and masking.op_type in ("Add", "Where") and attribute(node, "axis") in last:
        kept: list[Any] = [
            0 if _is_float(value) and hazards.span(value).within(Hazards.ORDINARY) else value
            for value in masking.inputs
        ]
        if x.dtype == ir.DataType.FLOAT and any(value and value.shape for value in kept):
            return (-1, masking.op_type, *kept)
    return attribute(node, "axis"), "Identity", x


def _is_only_chosen_from(value: ir.Value) -> bool:
    users = value.consumers()
    return bool(users) and all(
        user.op_type == "Where"
        or (user.op_type == "Cast" and _is_only_chosen_from(user.outputs[0]))
        for user in users
    )


def _nan_for_rows_of_zeros(node: Any) -> list[ir.Node]:
    """Divide a Softmax's rows by their sums, which are 1, or 0 where the result should be NaN."""
    old, name = node.outputs[0], node.outputs[0].name
    axes = ir.node(
        "Constant", [], {"value": ir.tensor(np.array([attribute(node, "axis")], np.int64))}
    )
    sums = ir.node("ReduceSum", [None, axes.outputs[0]])
    exact = ir.node("Div", [None, sums.outputs[0]])
    new = exact.outputs[0]
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name, axes.outputs[0].name, sums.outputs[0].name = (
        f"{name}/{x}" for x in ("plain", "axes", "sums")
    )
    new.name, new.type, new.shape, sums.outputs[0].type = name, old.type, old.shape, old.type
    for added in (sums, exact):
        added.replace_input_with(0, old)
        added.meta["origin"] = origin(node)
    node.graph.insert_after(node, [axes, sums, exact])
    return [sums, exact]


def _guard_softmax(checks: _Checks, hazards: Hazards, node: Any, seen: set[object]) -> None:
    """It gives zeros for NaN and infinity. A row of minus infinity rightly gives NaN."""
    x, y = node.inputs[0], node.outputs[0]
    hazards.rely_on(x, node)
    hazards.note(node)
    span, mended = hazards.span(x), any(user.op_type == "Equal" for user in y.consumers())
    if not (span.nan or span.high == math.inf or (span.low == -math.inf and not mended)):
        return
    if _is_only_chosen_from(y):  # The model may choose around such rows.
        for added in _nan_for_rows_of_zeros(node):
            hazards.note(added)
        return
    axis, *operation = _mask_alone(hazards, node)
    if (key := (mended, axis, *operation)) not in seen:
        seen.add(key)
        mask = checks.floats(checks.op(*operation))
        unmasked = checks.op("Where", checks.op("Greater", mask, -math.inf), 1, 0)
        marks = checks.op("Where", checks.op("Less", mask, math.inf), unmasked, math.nan)
        problem = f"node {origin(node).name!r} (Softmax) got NaN, infinity or a row masked whole"
        checks.add(checks.op("ReduceSum", marks, [axis]), 0 if mended else 1, math.inf, problem)
    if not mended:
        hazards.vouch_for(y)


def _guard_elementwise(hazards: Hazards, node: ir.Node) -> None:
    for value in _floats(node):
        if not hazards.span(value).nan:
            hazards.rely_on(value, node)
    hazards.note(node)
    for added in _keep_nan(node, [value for value in _floats(node) if hazards.span(value).nan]):
        hazards.note(added)


def _guard_nan(checks: _Checks, hazards: Hazards, nodes: list[Any]) -> None:
    masks: set[object] = set()
    for node in nodes:
        if node.op_type == "Softmax":
            _guard_softmax(checks, hazards, node, masks)
        elif node.op_type in _ELEMENTWISE:
            _guard_elementwise(hazards, node)
        else:
            limit = Hazards.FINITE if node.op_type == "QuantizeLinear" else Hazards.NOT_NAN
            for value in _exposed(node):
                hazards.require(value, node, limit)
            hazards.note(node)


def _narrow_inputs(graph: Any) -> None:
    """hal then checks their values on each run."""
    for value in [value for value in graph.inputs if value.dtype in _WIDE]:
        cast = ir.node("Cast", [None], {"to": int(value.dtype)})
        value.replace_all_uses_with(cast.outputs[0])
        cast.replace_input_with(0, value)
        graph.insert_before(graph[0], cast)
        value.type = ir.TensorType(ir.DataType.INT32)


def guard(graph: ir.Graph, fp16: bool) -> dict[str, Any]:
    """Add the checks to the graph, and give their ranges as the driver's arguments."""
    nodes, checks, hazards = list(graph), _Checks(graph), Hazards(graph, fp16)
    _guard_nan(checks, hazards, nodes)
    for watch in hazards.watches:
        checks.bound(watch.value, watch.limit, watch.problem)
    _guard_integers(checks, nodes, list(graph.inputs))
    _narrow_inputs(graph)
    return {"input_limits": checks.inputs, "output_limits": checks.outputs}
