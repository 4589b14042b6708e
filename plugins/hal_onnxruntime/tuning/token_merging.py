"""Token merging (Bolya et al., 2023): each layer of a vision transformer averages similar tokens.

It suits a fixed number of tokens of which only the first, the class token, is read in the end.
"""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import UnsupportedError
from hal.plugin.graph import SHAPES, dimensions, integers
from hal.plugin.optimizations import insert, made_by, only_reader, set_size

_MIN_TOKENS, _MIN_OPSET = 64, 18
_UNMERGED_SHARE = 0.25
"""Tokens in the first layers say too little of what they show to be matched."""


def _attention(softmax: ir.Node, later: list[ir.Node]) -> tuple[ir.Value, Any] | None:
    """Its keys, and the next normalisation, which reads the tokens that it has been added to."""
    scores = softmax.inputs[0]
    while scaling := made_by(scores, "Div", "Mul"):
        scores = scaling.inputs[0]
    product = made_by(scores, "MatMul")
    norm = next((node for node in later if node.op_type == "LayerNormalization"), None)
    if not (product and norm and only_reader(softmax.outputs[0], "MatMul")):
        return None
    keys, tokens = product.inputs[1], norm.inputs[0]
    ranks = len(dimensions(keys) or ()), len(dimensions(tokens) or ())
    return (keys, norm) if ranks == (4, 3) and made_by(tokens, "Add") else None


def _reads_class_token_alone(tokens: ir.Value, count: int) -> bool:
    """Whether all that follows would also work on fewer tokens, in another order."""

    def has_tokens(value: ir.Value) -> bool:
        return value.shape is None or count in value.shape

    assert tokens.graph
    flow = {tokens}
    for node in tokens.graph:
        if flow.isdisjoint(node.inputs) or node.op_type in SHAPES:
            continue
        others = [x for x in node.inputs if x is not None and x not in flow]
        if node.op_type == "Conv" or any(map(has_tokens, others)):
            return False
        first = node.op_type in ("Gather", "Slice") and integers(node.inputs[1]) == [0]
        if any(map(has_tokens, node.outputs)):
            flow.update(node.outputs)
        elif not (first or node.op_type == "MatMul"):
            return False
    return not any(value.is_graph_output() for value in flow)


def _merge(
    before: ir.Node, tokens: ir.Value, keys: ir.Value, sizes: Any, count: int, fewer: int
) -> tuple[ir.Value, ir.Value]:
    """Merge odd tokens into the even ones nearest to them. `sizes` counts what each stands for."""

    def op(operator: str, *inputs: Any, **attributes: Any) -> Any:
        arrays = (np.array(x) if isinstance(x, list) else x for x in inputs)
        return insert(before, operator, *arrays, **attributes)

    def halves(value: ir.Value) -> list[ir.Value]:
        return [op("Slice", value, [first], [count], [1], [2]) for first in (0, 1)]

    metric = op("Transpose", op("ReduceMean", keys, [1], keepdims=0), perm=[0, 2, 1])
    even, odd = halves(op("Div", metric, op("Max", op("ReduceL2", metric, [2]), np.float32(1e-20))))
    targets = np.arange((count + 1) // 2)
    similarity = op("MatMul", odd, op("Transpose", even, perm=[0, 2, 1]))
    similarity = op("Add", similarity, np.float32(-9 * (targets == 0)))  # Not the class token.
    ranking = op("TopK", op("ReduceMax", similarity, [2]), [count // 2], axis=1).producer()
    ranking.resize_outputs(2)
    merged = op("Slice", ranking.outputs[1], [0], [fewer], [1])
    kept = op("Slice", ranking.outputs[1], [fewer], [count], [1])
    rows = functools.partial(op, "GatherND", batch_dims=1)
    nearest = op("Transpose", rows(op("ArgMax", similarity, axis=2), merged), perm=[0, 2, 1])
    routes = op("Cast", op("Equal", nearest, targets[:, None]), to=ir.DataType.FLOAT)

    def summed(value: ir.Value) -> Any:
        even, odd = halves(value)
        grown = op("Add", even, op("MatMul", routes, rows(odd, merged)))
        return op("Concat", grown, rows(odd, kept), axis=1)

    if sizes is None:
        sizes = op("Expand", np.float32(1), op("Concat", op("Shape", tokens, end=2), [1], axis=0))
    totals = summed(sizes)
    return op("Div", summed(op("Mul", tokens, sizes)), totals), totals


def merge_tokens(model: ir.Model, share: float) -> None:
    """Lose this share of the tokens by the last layer."""
    nodes = list(model.graph)
    found = {n: _attention(n, nodes[i:]) for i, n in enumerate(nodes) if n.op_type == "Softmax"}
    layers = list(filter(None, found.values()))
    layers = layers[int(_UNMERGED_SHARE * len(layers)) : -1]
    count = layers and (dimensions(layers[0][1].inputs[0]) or ())[1]
    if not (
        isinstance(count, int)
        and count >= _MIN_TOKENS
        and all(found.values())
        and model.opset_imports[""] >= _MIN_OPSET
        and _reads_class_token_alone(layers[0][1].inputs[0], count)
    ):
        raise UnsupportedError("it isn't a transformer that reads only a class token")
    fewer = max(1, min(int(share * count / len(layers)), count // (len(layers) + 2)))
    keys_before, left, sizes = {norm: keys for keys, norm in layers}, count, None
    for node in nodes[nodes.index(layers[0][1]) :]:
        shape = dimensions(node.outputs[0]) or ()
        if node in keys_before:
            tokens: Any = node.inputs[0]
            readers = [use for use in tokens.uses() if use.node.op_type not in SHAPES]
            first = min((use.node for use in readers), key=nodes.index)
            merged, sizes = _merge(first, tokens, keys_before[node], sizes, left, fewer)
            left -= fewer
            for reader, index in readers:
                reader.replace_input_with(index, merged)
        elif node in found:  # A merged token draws the attention of all that it stands for.
            row = insert(node, "Reshape", insert(node, "Log", sizes), np.array([-1, 1, 1, left]))
            node.replace_input_with(0, insert(node, "Add", node.inputs[0], row))
        elif node.op_type == "Reshape" and count in shape:
            set_size(node, shape.index(count), left)
    for node in nodes[nodes.index(layers[0][1]) :]:
        for value in node.outputs:
            value.shape = value.shape if value.is_graph_output() else None
