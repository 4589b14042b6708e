"""Where to look for an overflow of fp16, when the infinity that it gives travels as IEEE says."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from hal.graph.analysis.hazards import Hazards
from hal.graph.nodes import PRODUCTS, RESHAPES, is_float

_GROWING = {*PRODUCTS, "Add", "AveragePool", "Div", "GlobalAveragePool", "LayerNormalization"}
_GROWING |= {"Mul", "PRelu", "Sub"}
# NaN or infinity in an operand leaves one of them in the result. A divisor is the exception.
_SHOWING = {*_GROWING, *RESHAPES, "Abs", "BatchNormalization", "Concat", "Expand", "Gelu", "Log"}
_SHOWING |= {"HardSwish", "Identity", "InstanceNormalization", "LeakyRelu", "Neg", "Pad", "Sqrt"}
_SHOWING |= {"Cast", "ReduceMean", "ReduceSum", "Tile", "Transpose"}


def overflow_witnesses(
    graph: ir.Graph, hazards: Hazards, halved: Collection[ir.Node], also: Collection[ir.Node]
) -> Iterator[ir.Value]:
    """Few values, which are all finite unless one of the `halved` nodes overflowed.

    `also` are further nodes that show an overflow in their operand. `hazards` has noted all nodes.
    """

    def shows(node: ir.Node, place: int) -> bool:
        usual = not node.domain and node.op_type in _SHOWING and (node.op_type, place) != ("Div", 1)
        return (usual or node in also) and is_float(node.outputs[0])

    carrying: dict[ir.Value | None, bool] = {}
    for node in graph:
        grows = node in halved and node.op_type in _GROWING
        if grows or any(x in carrying and shows(node, n) for n, x in enumerate(node.inputs)):
            carrying[node.outputs[0]] = node in halved or not hazards.doubtful(node.outputs[0])
    seen = set()
    for value, is_finite in reversed(carrying.items()):
        uses = value.uses() if value else ()
        if any(shows(node, place) and node.outputs[0] in seen for node, place in uses):
            seen.add(value)
        elif value and is_finite:
            seen.add(value)
            yield value
