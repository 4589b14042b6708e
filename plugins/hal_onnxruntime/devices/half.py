"""Computing in fp16 where that pays: in products, and in the light nodes that follow them.

Anything else stays in fp32, as does a node whose weights don't fit, so none is ever clamped.
Weights only get a Cast, which the runtime folds as it loads.
"""

from typing import Any

import onnx_ir as ir

from hal.plugin.graph import PRODUCTS, SHAPES, Editor, is_used, take_over
from hal_onnxruntime.edits.loading import stored

LARGEST_HALF = 65504.0
_FOLLOWERS = SHAPES | frozenset(
    """Add AveragePool Clip Concat Div Erf Expand Flatten Gather Gelu GlobalAveragePool HardSigmoid
    HardSwish Identity LayerNormalization LeakyRelu MaxPool Mul PRelu Pad Relu Reshape Sigmoid Slice
    Softmax Split Squeeze Sub Tanh Transpose Unsqueeze""".split()  # noqa: SIM905
)
_SMALLEST_NORMAL = 2.0**-14
_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def largest(value: ir.Value | None) -> float | None:
    """The largest magnitude in a float32 constant."""
    if (array := stored(value)) is None or array.dtype != _FLOAT.numpy():
        return None
    return float(max(array.max(initial=0), -array.min(initial=0)))


def _fits(node: ir.Node) -> bool:
    """A bias may vanish beside the sum, but not the weights or a divisor."""
    for place, size in enumerate(map(largest, node.inputs)):
        if size and not (0 if place > 1 else _SMALLEST_NORMAL) <= size <= LARGEST_HALF:
            return False
    return True


def _follows(node: ir.Node, halves: set[ir.Value]) -> bool:
    others = [value for value in node.inputs if value is not None and value not in halves]
    one_result = len(node.outputs) == 1 or node.op_type == "Split"
    return (
        node.op_type in _FOLLOWERS
        and one_result
        and not halves.isdisjoint(node.inputs)
        and all(
            (value.dtype and value.dtype.is_integer()) or largest(value) is not None
            for value in others
        )
        and (node.op_type != "Div" or node.inputs[1] in others)
    )


def choose_nodes(graph: ir.Graph) -> list[ir.Node]:
    chosen: list[ir.Node] = []
    halves: set[ir.Value] = set()
    for node in graph:
        if node.op_type in PRODUCTS:
            gains = any(x and (x.dtype == _FLOAT or x in halves) for x in node.inputs)
        else:
            gains = _follows(node, halves)
        if gains and not node.domain and _fits(node):
            chosen.append(node)
            halves.update(() if node.op_type in SHAPES else node.outputs)
    return chosen


def halve(editor: Editor, chosen: list[ir.Node]) -> None:
    """Each value keeps its name and its type for whatever still reads it in fp32."""
    halves: dict[Any, ir.Value] = {}
    widened: list[Any] = []
    for node in chosen:
        if node.op_type == "Relu":  # A GPU's Relu makes 0 of NaN, which would hide an overflow.
            node.op_type = "LeakyRelu"
            node.attributes["alpha"] = ir.AttrFloat32("alpha", 0.0)
        for place, value in enumerate(node.inputs):
            if value is None or (value.dtype and value.dtype.is_integer()):
                continue
            if value not in halves:
                halves[value] = editor.before(node).Cast(value, to=_HALF)
            node.replace_input_with(place, halves[value])
        for value in () if node.op_type in SHAPES else node.outputs:
            uses = list(value.uses())
            take_over(value, wide := editor.at(node).Cast(value, to=_FLOAT), uses)
            value.type, halves[wide] = ir.TensorType(_HALF), value
            widened.append(wide)
    editor.graph.remove([x.producer() for x in widened if not is_used(x)], safe=True)
