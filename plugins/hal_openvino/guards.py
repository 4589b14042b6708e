"""OpenVINO computes with narrower numbers than a model declares. This makes a loss an error."""

from typing import Any

import numpy as np
import onnx_ir as ir

_IN_INT32 = {"Add", "CumSum", "Mul", "Sub"}
_IN_FLOAT32 = {"Div", "Einsum", "MatMul", "Mod", "Pow"}  # And the reductions.
_WIDE = (ir.DataType.INT64, ir.DataType.UINT64, ir.DataType.UINT32)


def _in_floats(tape: Any, node: Any) -> Any:
    """The largest numbers that the node meets, worked out where they can't wrap around."""
    count = 1 if node.op_type.startswith(("Reduce", "CumSum")) else len(node.inputs)
    floats = [tape.op("Cast", [x], {"to": int(ir.DataType.FLOAT)}) for x in node.inputs[:count]]
    if node.op_type in ("Cast", "Div", "Mod"):
        return floats[0]
    return tape.op(node.op_type, [*floats, *node.inputs[count:]], dict(node.attributes))


def guard(model: ir.Model) -> list[tuple[str, int, int]]:
    """Narrow the inputs, which hal then checks, and add an output for each node that can overflow.

    Gives the node and the range allowed for each added output.
    """
    graph: Any = model.graph
    tape, limits, data = ir.tape.Tape(graph), [], set(graph.inputs)
    for node in list(graph):
        if node.op_type in ("Shape", "Size") or data.isdisjoint(node.inputs):
            continue  # Arithmetic on shapes stays small.
        data.update(node.outputs)
        dtype, rounds = node.outputs[0].dtype, node.op_type.startswith((*_IN_FLOAT32, "Reduce"))
        widens = (
            node.op_type == "Cast" and dtype in _WIDE and node.inputs[0].dtype.is_floating_point()
        )
        if dtype.is_integer() and (rounds or widens or node.op_type in _IN_INT32):
            exact, kind = 2 ** (24 if rounds else 31) - 1, np.iinfo(dtype.numpy())
            limits.append((node.name, max(kind.min, -exact), min(kind.max, exact)))
            graph.outputs.append(_in_floats(tape, node))
    for value in [value for value in graph.inputs if value.dtype in _WIDE]:
        cast = ir.node("Cast", [None], {"to": int(value.dtype)})
        value.replace_all_uses_with(cast.outputs[0])
        cast.replace_input_with(0, value)
        graph.insert_before(graph[0], cast)
        value.type = ir.TensorType(ir.DataType.INT32)
    return limits
