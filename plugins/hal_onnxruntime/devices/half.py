"""Computing in fp16 where that pays: in products, and in the light nodes that follow them.

Anything else stays in fp32, as does a node whose weights don't fit, so none is ever clamped.
Weights only get a Cast, which the runtime folds as it loads.
"""

from typing import Any

import onnx_ir as ir

from hal_onnxruntime.devices.weights import LARGEST_HALF, Weights

PRODUCTS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})
SHAPES = frozenset({"Shape", "Size"})
_FOLLOWERS = SHAPES | frozenset(
    """Add AveragePool Clip Concat Div Erf Expand Flatten Gather Gelu GlobalAveragePool HardSigmoid
    HardSwish Identity LayerNormalization LeakyRelu MaxPool Mul PRelu Pad Relu Reshape Sigmoid Slice
    Softmax Split Squeeze Sub Tanh Transpose Unsqueeze""".split()  # noqa: SIM905
)
_SMALLEST_NORMAL = 2.0**-14
_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def _fits(node: ir.Node, weights: Weights) -> bool:
    """A bias may vanish beside the sum, but not the weights or a divisor."""
    for place, size in enumerate(map(weights.largest, node.inputs)):
        if size and not (0 if place > 1 else _SMALLEST_NORMAL) <= size <= LARGEST_HALF:
            return False
    return True


def _follows(node: ir.Node, halves: set[ir.Value], weights: Weights) -> bool:
    others = [value for value in node.inputs if value is not None and value not in halves]
    one_result = len(node.outputs) == 1 or node.op_type == "Split"
    return (
        node.op_type in _FOLLOWERS
        and one_result
        and not halves.isdisjoint(node.inputs)
        and all(
            (value.dtype and value.dtype.is_integer()) or weights.largest(value) is not None
            for value in others
        )
        and (node.op_type != "Div" or node.inputs[1] in others)
    )


def choose_nodes(graph: ir.Graph, weights: Weights) -> list[ir.Node]:
    chosen: list[ir.Node] = []
    halves: set[ir.Value] = set()
    for node in graph:
        if node.op_type in PRODUCTS:
            gains = any(x and (x.dtype == _FLOAT or x in halves) for x in node.inputs)
        else:
            gains = _follows(node, halves, weights)
        if gains and not node.domain and _fits(node, weights):
            chosen.append(node)
            halves.update(() if node.op_type in SHAPES else node.outputs)
    return chosen


def _cast(value: ir.Value, to: ir.DataType, name: str) -> ir.Node:
    result = ir.Value(name=name, type=ir.TensorType(to), shape=value.shape)
    return ir.node("Cast", [value], {"to": int(to)}, outputs=[result], name=f"hal:{name}")


def halve(graph: ir.Graph, chosen: list[ir.Node]) -> None:
    """Each value keeps its name and its type for whatever still reads it in fp32."""
    halves: dict[Any, ir.Value] = {}
    widenings = []
    for node in chosen:
        if node.op_type == "Relu":  # A GPU's Relu makes 0 of NaN, which would hide an overflow.
            node.op_type = "LeakyRelu"
            node.attributes["alpha"] = ir.AttrFloat32("alpha", 0.0)
        for place, value in enumerate(node.inputs):
            if value is None or (value.dtype and value.dtype.is_integer()):
                continue
            if value not in halves:
                graph.insert_before(node, cast := _cast(value, _HALF, f"{value.name}:fp16"))
                halves[value] = cast.outputs[0]
            node.replace_input_with(place, halves[value])
        for value in () if node.op_type in SHAPES else node.outputs:
            name, value.name = value.name or "", f"{value.name}:fp16"
            uses = list(value.uses())
            graph.insert_after(node, cast := _cast(value, _FLOAT, name))
            (wide,) = cast.outputs
            for user, place in uses:
                user.replace_input_with(place, wide)
            if value.is_graph_output():
                graph.outputs[:] = [wide if item is value else item for item in graph.outputs]
            value.type, halves[wide] = ir.TensorType(_HALF), value
            widenings.append(cast)
    idle = [x for x in widenings if not (x.outputs[0].uses() or x.outputs[0].is_graph_output())]
    graph.remove(idle, safe=True)
