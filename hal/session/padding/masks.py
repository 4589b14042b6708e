"""Finding a model's padding mask by what the graph does with it.

Each possible input is taken to be all zeros, then all ones, and the two numbers are pushed through
the graph. A mask is an input for which one of them shuts a position out of attention or of a sum.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hal.model import Model
from hal.tensors import Array

if TYPE_CHECKING:
    import onnx

_NEGLIGIBLE_LOGIT = 50
"""A score that is lower by this much has no weight after a softmax."""
_COPIES = """Cast CastLike Concat Expand Flatten Gather GatherElements GatherND Identity Pad
    ReduceSum Reshape Slice Squeeze Tile Transpose Trilu Unsqueeze""".split()  # noqa: SIM905
# Each function, with what stands in for an operand that isn't known, such as the scores.
_ELEMENTWISE: dict[str, tuple[Callable[..., Any], float | None]] = {
    "Add": (np.add, 0),
    "And": (np.logical_and, 1),
    "Clip": (np.clip, None),
    "Div": (np.divide, 1),
    "Equal": (np.equal, None),
    "Greater": (np.greater, None),
    "GreaterOrEqual": (np.greater_equal, None),
    "Less": (np.less, None),
    "LessOrEqual": (np.less_equal, None),
    "Log": (np.log, None),
    "Max": (np.maximum, -math.inf),
    "Min": (np.minimum, math.inf),
    "Mul": (np.multiply, 1),
    "Neg": (np.negative, None),
    "Not": (np.logical_not, None),
    "Or": (np.logical_or, 0),
    "Sub": (np.subtract, 0),
    "Where": (np.where, 0),
}

Pairs = dict[str, Array]
"""Values by name: what each holds where the input is 0, and where it is 1."""


class Mask(NamedTuple):
    name: str
    padding: int
    """The value that marks padding: 0, or 1 in an inverted mask."""
    unused_inputs: Sequence[str]
    weights: int
    """How many the model multiplies each position by, for the cost model."""


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _varies(pair: Array | None) -> bool:
    return pair is not None and bool(pair[0] < pair[1] or pair[0] > pair[1])


def _scalar(value: Any) -> Array | None:
    import onnx

    if isinstance(value, onnx.TensorProto):
        inline = value.data_location != onnx.TensorProto.EXTERNAL
        if not inline or math.prod(value.dims) != 1 or value.data_type == onnx.TensorProto.STRING:
            return None
        value = onnx.numpy_helper.to_array(value).real.item()
    return np.full(2, value, float) if isinstance(value, int | float) else None


def _evaluate(node: onnx.NodeProto, pairs: Pairs) -> Array | None:
    operands = [pairs.get(name) for name in node.input]
    varying = [pair for pair in operands if _varies(pair)]
    if node.op_type in ("Constant", "ConstantOfShape"):
        from onnx.helper import get_attribute_value

        return _scalar(get_attribute_value(node.attribute[0]) if node.attribute else 0)
    if node.op_type in ("Concat", "ScatterND") and varying:
        return varying[0]
    if node.op_type in _COPIES:
        return operands[0]
    if node.op_type not in _ELEMENTWISE:
        return None
    function, neutral = _ELEMENTWISE[node.op_type]
    if node.op_type == "Where" and operands[0] is None:
        return varying[0] if varying else None
    if any(pair is None for pair in operands) and (neutral is None or not varying):
        return None
    arguments = [neutral if pair is None else pair for pair in operands]
    if node.op_type in ("Max", "Min"):
        return np.asarray(functools.reduce(function, arguments), float)
    if node.op_type == "Clip" and len(arguments) != 3:
        return operands[0]
    return np.asarray(function(*arguments), float)


def _trace(nodes: Iterable[onnx.NodeProto], pairs: Pairs) -> Pairs:
    with np.errstate(all="ignore"):
        for node in nodes:
            if (pair := _evaluate(node, pairs)) is not None:
                pairs[node.output[0]] = pair
    return pairs


def _hidden_from_attention(nodes: Iterable[onnx.NodeProto], pairs: Pairs) -> int | None:
    for node in nodes:
        if node.op_type == "EmbedLayerNormalization":
            names, gap = node.input[7:8], 1
        elif node.op_type.endswith("Attention"):
            names, gap = node.input[3:], 1
        else:
            names, gap = node.input[: node.op_type == "Softmax"], _NEGLIGIBLE_LOGIT
        for name in names:
            if _varies(pair := pairs.get(name)) and pair is not None and np.ptp(pair) >= gap:
                return int(pair.argmin())
    return None


def _hidden_from_a_sum(nodes: Iterable[onnx.NodeProto], pairs: Pairs) -> int | None:
    """As in mean pooling: other values are multiplied by the input, and then added up."""
    gated = {
        node.output[0]: pair
        for node in nodes
        if node.op_type in ("Mul", "Where") and not all(name in pairs for name in node.input)
        if _varies(pair := pairs.get(node.output[0])) and pair is not None and 0 in pair
    }
    for node in nodes:
        if node.op_type == "ReduceSum" and node.input[0] in gated:
            return int(np.abs(gated[node.input[0]]).argmin())
    return None


def find_mask(model: Model) -> Mask | None:
    """The input of shape [batch, positions] that marks padding, if there is one."""
    inputs = model.description.inputs
    candidates = [s.name for s in inputs if s.kind == "tensor" and len(s.shape or "??") == 2]
    if model.format != "onnx" or len(inputs) < 2 or not candidates:
        return None
    proto = model.proto()
    if proto.functions:
        from onnx.inliner import inline_local_functions

        proto = inline_local_functions(proto)
    graphs = list(_graphs(proto.graph))
    nodes = [node for graph in graphs for node in graph.node]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    constants = {t.name: pair for t in tensors if (pair := _scalar(t)) is not None}
    traces = {name: _trace(nodes, {**constants, name: np.arange(2.0)}) for name in candidates}
    read = {name for node in nodes for name in node.input}
    tables = {n.input[0] for n in nodes if n.op_type == "Gather"}
    tables.update(name for n in nodes if n.op_type == "EmbedLayerNormalization" for name in n.input)
    for hidden in (_hidden_from_attention, _hidden_from_a_sum):
        for name, pairs in traces.items():
            if (padding := hidden(nodes, pairs)) is not None:
                weights = sum(math.prod(t.dims) for t in tensors if t.name not in tables)
                return Mask(name, padding, [s.name for s in inputs if s.name not in read], weights)
    return None
