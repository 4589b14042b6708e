"""From an ONNX graph to Arm NN layers. A node is supported if lowering it succeeds."""

from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir

from hal.plugin import Guard, UnsupportedError
from hal.plugin.graph import origin, static_shape
from hal_armnn.lowering.node import Node, dtype_of, shape_of
from hal_armnn.lowering.operators import LOWERINGS
from hal_armnn.lowering.tensor import Refused, Tensor, apply, next_serial, port_shape
from hal_armnn.lowering.writer import write_plan
from hal_armnn.plan import INEXACT, Record


def _input(value: ir.Value) -> Tensor:
    return apply("Input", [], port_shape(shape_of(value))).reshape(*shape_of(value))


def _lowered(
    node: ir.Node, computed: Callable[[ir.Value], Tensor], fp16: bool
) -> dict[ir.Value, Tensor]:
    if node.domain not in ("", "ai.onnx") or node.op_type not in LOWERINGS:
        raise Refused("Arm NN has no layer for it")
    view = Node(node, computed, fp16)
    # Unlike counts and indices, bit patterns routinely fill their type.
    if origin(node).op_type.startswith("Bitwise") and view.integer and view.dtype.itemsize > 2:
        raise Refused(INEXACT)
    results = LOWERINGS[node.op_type](view)
    results = [results] if isinstance(results, Tensor) else results
    if any(map(view.wants, range(len(results), len(node.outputs)))):
        raise Refused(f"Arm NN can't give its output {len(results) + 1}")
    lowered = dict(zip(node.outputs, results, strict=False))
    for value, result in lowered.items():
        dtype_of(value)
        if not result.size:
            raise Refused("Arm NN has no empty tensors")
        if static_shape(value) not in (None, result.shape):
            raise Refused(f"its shape would be {list(result.shape)}, not {value.shape}")
    return lowered


def refusal(node: ir.Node) -> str | None:
    try:
        _lowered(node, _input, fp16=False)
    except Refused as reason:
        return str(reason)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        return f"its inputs and attributes don't fit together: {error}"
    return None


def _port(value: ir.Value, x: Tensor) -> Record:
    return {"name": value.name, "shape": x.shape}


def lower(graph: ir.Graph, folder: Path, fp16: bool) -> list[Guard]:
    """Write the plan of a graph whose nodes have all been accepted, and give its guards."""
    tensors = {value: _input(value) for value in graph.inputs}
    inputs = {
        x.held(): _port(value, x) | {"integer": dtype_of(value).kind in "iu"}
        for value, x in tensors.items()
    }
    nodes = {}
    try:
        for node in graph:
            nodes[next_serial()] = (origin(node).name, origin(node).op_type)
            tensors |= _lowered(node, tensors.__getitem__, fp16)
        results = [(value, tensors[value]) for value in graph.outputs]
        outputs = [
            (x.reshape(*port_shape(x.shape)).layer(), _port(value, x)) for value, x in results
        ]
    except Refused as reason:
        raise UnsupportedError(f"armnn can't run the model: {reason}") from None
    return write_plan(folder, inputs, outputs, nodes)
