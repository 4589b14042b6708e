"""Guards for a runtime that computes integers in int32 or float32, whatever their dtype.

Most redo the node in float32, where nothing wraps around, and check the size of the result.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.graph.building.builder import Builder
from hal.graph.guards.alarms import Alarms, outside
from hal.graph.nodes import attribute, constant, integers, operand, origin, subgraphs

_INT32 = 2**31 - 512  # With room for the rounding in float32.
_FLOAT32 = 2**24 - 1
_BEYOND_INT32 = (ir.DataType.INT64, ir.DataType.UINT32, ir.DataType.UINT64)
_NEVER_WRAPPED = (ir.DataType.INT16, ir.DataType.UINT16, ir.DataType.UINT32, ir.DataType.UINT64)
# A size in these inputs that overflowed would be that of a tensor too large to make.
_SIZES = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Shape": 0, "Size": 0, "Tile": 1}

_Rule = Callable[[Builder, Any], ir.Value | None]
"""Marks where the node's result is wrong, or gives None if it can't be."""


def _floats(b: Builder, value: ir.Value) -> ir.Value:
    return b.Cast(value, to=ir.DataType.FLOAT)


def _unfit(b: Builder, node: Any, value: ir.Value, limit: int) -> ir.Value:
    kind = np.iinfo(node.outputs[0].dtype.numpy())
    return outside(b, value, max(kind.min, -limit), min(kind.max, limit))


def _redone(limit: int, positions: tuple[int, ...], sizes: bool = False) -> _Rule:
    """`sizes` drops the operands' signs, for sums that lose digits before their terms cancel."""

    def rule(b: Builder, node: Any) -> ir.Value:
        inputs = list(node.inputs)
        for index, value in enumerate(inputs):
            if value is not None and (index in positions or not positions):
                inputs[index] = b.Abs(_floats(b, value)) if sizes else _floats(b, value)
        if node.op_type == "ReduceMean":
            return _unfit(b, node, b.ReduceSum(*inputs, **node.attributes), limit)
        return _unfit(b, node, b.again(node, *inputs)[0], limit)

    return rule


def _difference(b: Builder, node: Any) -> ir.Value:
    marks = _redone(_INT32, ())(b, node)
    assert marks is not None
    return marks if node.outputs[0].dtype.is_signed() else b.Or(marks, b.Less(*node.inputs))


def _negation(b: Builder, node: Any) -> ir.Value | None:
    lowest = max(np.iinfo(node.outputs[0].dtype.numpy()).min, -(2**31))
    return b.Equal(node.inputs[0], lowest) if lowest else None


def _quotient(b: Builder, node: Any) -> ir.Value:
    """The remainder shows whether it is right."""
    x, divisor, quotient = (b.Cast(v, to=ir.DataType.INT32) for v in (*node.inputs, *node.outputs))
    rest = b.Mul(b.Sub(x, b.Mul(quotient, divisor)), b.Sign(x))
    wrapped = b.And(b.Equal(quotient, -(2**31)), b.Less(divisor, 0))
    return b.Or(wrapped, b.Or(b.Less(rest, 0), b.GreaterOrEqual(rest, b.Abs(divisor))))


def _remainder(b: Builder, node: Any) -> ir.Value:
    large = (outside(b, x, -_FLOAT32, _FLOAT32) for x in (node.inputs[0], node.outputs[0]))
    return functools.reduce(b.Or, large, b.Equal(node.inputs[1], 0))


def _scattered(b: Builder, node: Any) -> ir.Value | None:
    combines = attribute(node, "reduction") in ("add", "mul")
    return _redone(_INT32, (0, 2))(b, node) if combines else None


def _range(b: Builder, node: Any) -> ir.Value | None:
    if integers(node.inputs[0]) == [0]:
        return None
    return outside(b, b.Sub(*(_floats(b, x) for x in node.inputs[:2])), -_INT32, _INT32)


def _fill(b: Builder, node: Any) -> ir.Value | None:
    fill = operand(node, 2)
    return None if fill is None else outside(b, fill, -_FLOAT32, _FLOAT32)


def _cast(b: Builder, node: Any) -> ir.Value | None:
    x, target = node.inputs[0], node.outputs[0].dtype
    if x.dtype.is_floating_point() and target in _BEYOND_INT32:
        return _unfit(b, node, x, _INT32)
    handed_back = not node.outputs[0].uses()  # It does wrap the graph's outputs.
    if x.dtype.is_integer() and target in _NEVER_WRAPPED and not handed_back:
        return _unfit(b, node, x, 2**31 - 1)
    return None


def _each(names: str, rule: _Rule) -> dict[str, _Rule]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, _Rule] = {
    "Cast": _cast,
    "CumSum": _redone(_INT32, (0,)),
    "Div": _quotient,
    "Mod": _remainder,
    "Pad": _fill,
    "Range": _range,
    "Sub": _difference,
    **_each("Abs Neg", _negation),
    **_each("Add Mul", _redone(_INT32, ())),
    **_each("ScatterElements ScatterND", _scattered),
    **_each("PRelu Pow Relu", _redone(_FLOAT32, ())),
    **_each("Einsum Gemm MatMul", _redone(_FLOAT32, (), sizes=True)),
    **_each("ReduceMax ReduceMin ReduceProd", _redone(_FLOAT32, (0,))),
    **_each("ReduceL1 ReduceMean ReduceSum ReduceSumSquare", _redone(_FLOAT32, (0,), sizes=True)),
    **_each("ReduceL2 ReduceLogSum ReduceLogSumExp", _redone(_FLOAT32, (0,))),
}


def _sizes_only(graph: ir.Graph, nodes: list[ir.Node]) -> set[ir.Node]:
    """The nodes that only work out one tensor's shape from those of others."""
    graphs = [graph, *(body for node in nodes for body in subgraphs(node))]
    from_data = {value for each in graphs for value in each.inputs}
    for node in nodes:
        reads_data = node.op_type not in ("Shape", "Size") and not from_data.isdisjoint(node.inputs)
        if reads_data or subgraphs(node):
            from_data.update(node.outputs)
    as_data: set[ir.Value | None] = {value for each in graphs for value in each.outputs}
    for node in reversed(nodes):
        if not (as_data.isdisjoint(node.outputs) and from_data.isdisjoint(node.outputs)):
            as_data.update(x for i, x in enumerate(node.inputs) if i != _SIZES.get(node.op_type))
    return {
        node
        for node in nodes
        if from_data.isdisjoint(node.outputs) and as_data.isdisjoint(node.outputs)
    }


def guard_integers(alarms: Alarms, nodes: list[ir.Node]) -> None:
    """Have a run fail if one of these nodes gets an integer wrong. `meta["exact"]` exempts one."""
    harmless = _sizes_only(alarms.graph, nodes)
    for node in nodes:
        dtype, rule = node.outputs[0].dtype, _RULES.get(node.op_type)
        if not (rule and dtype and dtype.is_integer()) or node.meta.get("exact"):
            continue
        if node in harmless and node.op_type not in ("Div", "Mod"):  # Those round from 2**24 on.
            continue
        b = alarms.builder()
        if (marks := rule(b, node)) is not None:
            problem = (
                f"an integer in node {origin(node).name!r} doesn't fit the precision "
                f"in which this backend computes its {node.op_type}"
            )
            zero = ", or a divisor is 0" if node.op_type in ("Div", "Mod") else ""
            alarms.forbid(b, marks, node.graph, problem + zero)


def narrow_inputs(alarms: Alarms) -> None:
    """Make int32 of the wider integer inputs. hal then checks their values on each run."""
    graph: Any = alarms.graph
    for value in [value for value in graph.inputs if value.dtype in _BEYOND_INT32]:
        cast = ir.node("Cast", [None], {"to": int(value.dtype)})
        value.replace_all_uses_with(cast.outputs[0])
        cast.replace_input_with(0, value)
        graph.insert_before(graph[0], alarms.name([cast]))
        value.type = ir.TensorType(ir.DataType.INT32)


def has_constant_beyond_int32(node: ir.Node) -> bool:
    """Whether a runtime that computes integers in 32 bits must refuse the node."""
    # In these a huge number only means "no limit".
    exact = {"Clip": (), "Slice": (), "Loop": node.inputs[1:]}.get(node.op_type, node.inputs)
    return any(
        array is not None and array.dtype.kind in "iu" and (array != array.astype("i4")).any()
        for array in (*map(constant, exact), attribute(node, "value"))
    )
