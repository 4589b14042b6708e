"""How NaN and infinity travel through a graph on a device, and where they get lost."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from hal_onnxruntime.devices.half import PRODUCTS, SHAPES
from hal_onnxruntime.devices.weights import Weights
from hal_onnxruntime.operators import SKIP_NAN


def _named(text: str) -> frozenset[str]:
    return frozenset(text.split())


_RESHAPES = _named("Expand Flatten Identity Reshape Squeeze Tile Transpose Unsqueeze")
# NaN or infinity in an operand leaves one of them in the result. A divisor is the exception.
PASS_ON = PRODUCTS | _RESHAPES
PASS_ON |= _named("""Abs Add AveragePool BatchNormalization Cast Concat Div Gelu GlobalAveragePool
HardSwish InstanceNormalization LayerNormalization LeakyRelu Log Mul Neg PRelu Pad ReduceMean
ReduceSum Sqrt Sub""")
SOFTMAXES = _named("LogSoftmax Softmax")
_MAGNIFY = PRODUCTS | _named("Exp Mul Pow")
SELECT = _named("Gather GatherElements GatherND Slice Split")
HIDE_NAN = SKIP_NAN | _named("""Celu Clip Elu Erf HardSigmoid Max Min Relu Selu Sigmoid Sign
Softplus Tanh ThresholdedRelu TopK""")
GROW = PRODUCTS | _named("""Add AveragePool Div GlobalAveragePool LayerNormalization Mul PRelu
Sub""")
INDEXERS = _named("Gather GatherElements GatherND ScatterElements ScatterND")


def is_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()


def hidden(
    graph: ir.Graph,
    arises: Callable[[ir.Value], bool],
    hides: Callable[[ir.Node, int], bool],
    shows: Callable[[ir.Node, int], bool],
) -> Iterator[tuple[ir.Value, ir.Node]]:
    """The last values in which trouble that arises can still be seen, each with what hides it."""
    seen = {value for value in graph.outputs if is_float(value)}
    hiders: dict[ir.Value, ir.Node] = {}
    for value in (*(value for node in reversed(graph) for value in node.outputs), *graph.inputs):
        uses = [(node, place) for node, place in value.uses() if node.op_type not in SHAPES]
        if any(shows(node, place) and node.outputs[0] in seen for node, place in uses):
            seen.add(value)
        if value in seen or not is_float(value):
            continue
        later = (hiders[x] for node, _ in uses for x in node.outputs if x in hiders)
        hider = next((node for node, place in uses if hides(node, place)), next(later, None))
        if hider is not None and arises(value):
            seen.add(value)
            yield value, hider
        elif hider is not None:
            hiders[value] = hider


def unreshaped(value: Any) -> Any:
    while (node := value.producer()) is not None and node.op_type in _RESHAPES:
        value = node.inputs[0]
    return value


def is_magnified(value: ir.Value) -> bool:
    """Whether a huge number in it can overflow. One in an attention mask can't."""
    pending, met = [value], set()
    while pending:
        readers = {node for node in pending.pop().consumers() if node not in met}
        if any(node.op_type in _MAGNIFY for node in readers):
            return True
        met |= readers
        pending += [x for node in readers if node.op_type not in SOFTMAXES for x in node.outputs]
    return False


def _is_sum_of_squares(value: Any, weights: Weights) -> bool:
    node = value.producer()
    inner = node and node.op_type in ("ReduceMean", "ReduceSum") and node.inputs[0].producer()
    if inner and inner.op_type == "Pow":
        return bool(np.array_equal(weights.array(inner.inputs[1]), 2))
    return bool(inner and inner.op_type == "Mul" and len(set(inner.inputs)) == 1)


def is_spread(value: Any, weights: Weights) -> bool:
    """Whether it is a normalisation's variance or deviation, which an epsilon keeps above zero."""
    node = value.producer()
    if node and node.op_type == "Sqrt":
        node = node.inputs[0].producer()
    if not (node and node.op_type == "Add" and _is_sum_of_squares(node.inputs[0], weights)):
        return False
    epsilon = weights.array(node.inputs[1])
    return epsilon is not None and bool((epsilon > 0).all())
