"""Constants of a shape: what depends only on sizes that recur, such as a resized position table.

An If gives the stored result while the sizes are those of the samples, and computes it otherwise.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir

from hal.graph.nodes import SHAPES, static_shape, subgraphs
from hal.graph.optimizations.edits import insert, replace
from hal.tensors import Array

Observe = Callable[[ir.Model, Sequence[ir.Value]], Iterator[Sequence[Array]]]
"""Runs a model on each sample in turn, and gives these of its values."""

_COSTLY = {"Conv", "Cos", "Einsum", "GridSample", "MatMul", "Resize", "ScatterND", "Sin"}
_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
_MAX_KEY = 8
_WORTH_STORING = range(2**14, 2**24)


def _reads_only(node: ir.Node, known: Any) -> bool:
    if node.domain or subgraphs(node) or node.op_type.startswith(_RANDOM):
        return False
    return all(x is None or x.const_value is not None or x in known for x in node.inputs)


def _keys(graph: ir.Graph) -> list[ir.Value]:
    """The small values that follow from shapes alone, if something costly does too."""
    derived: dict[ir.Value, str] = {}
    for node in graph:
        if node.op_type in SHAPES or _reads_only(node, derived):
            derived |= dict.fromkeys(node.outputs, node.op_type)
    if _COSTLY.isdisjoint(derived.values()):
        return []
    shapes = {value: static_shape(value) for value in derived}
    return [
        x for x, shape in shapes.items() if shape is not None and 0 < math.prod(shape) <= _MAX_KEY
    ]


def _needed_for(value: Any, region: list[ir.Node]) -> list[ir.Node]:
    """The nodes of the region that the value needs, in order."""
    needed = [value.producer()]
    for node in reversed(region):
        if node not in needed and any(user in needed for user in node.successors()):
            needed.append(node)
    return needed[::-1]


def _branch(name: str, nodes: list[ir.Node], like: ir.Value, result: ir.Value) -> ir.Graph:
    result.type = like.type
    return ir.Graph([], [result], nodes=nodes, name=name)


def _store(value: ir.Value, array: Array, nodes: list[ir.Node], keys: dict[Any, Array]) -> None:
    last, copies, general = nodes[-1], dict[Any, ir.Value](), []
    for node in nodes:
        inputs = [copies.get(x, x) for x in node.inputs]
        general.append(
            ir.node(node.op_type, inputs, node.attributes, num_outputs=len(node.outputs))
        )
        copies |= dict(zip(node.outputs, general[-1].outputs, strict=True))
    tests = []
    for key in dict.fromkeys(x for node in nodes for x in node.inputs if x in keys):
        equal = insert(last, "Cast", insert(last, "Equal", key, keys[key]), to=ir.DataType.FLOAT)
        tests.append(insert(last, "ReduceMin", equal, keepdims=0))
    same = insert(last, "Cast", insert(last, "Min", *tests), to=ir.DataType.BOOL)
    stored = ir.node("Constant", [], {"value": ir.tensor(array)})
    branches = {
        "then_branch": _branch("stored", [stored], value, stored.outputs[0]),
        "else_branch": _branch("computed", general, value, copies[value]),
    }
    replace(value, insert(last, "If", same, **branches))


def store_recurring(model: ir.Model, observe: Observe) -> int:
    graph = model.graph
    if graph.opset_imports[""] < 11 or not (candidates := _keys(graph)):
        return 0
    seen = [[(x.shape, x.tobytes()) for x in arrays] for arrays in observe(model, candidates)]
    if not seen:
        return 0
    usual = max(seen, key=seen.count)
    keys = [
        x for i, x in enumerate(candidates) if 2 * sum(s[i] == usual[i] for s in seen) > len(seen)
    ]
    known, region = set(keys), []
    for node in graph:
        # What spreads a result over the batch stays outside, so that any batch size gains.
        spreads = node.op_type in ("Expand", "Tile") and node.inputs[0] not in keys
        large = not any(x in candidates for x in node.outputs) and node.op_type not in SHAPES
        if large and not spreads and _reads_only(node, known) and not known.isdisjoint(node.inputs):
            region.append(node)
            known.update(node.outputs)
    leaving = [x for node in region for x in node.outputs if set(x.consumers()) - set(region)]
    needs = {x: _needed_for(x, region) for x in leaving if isinstance(x.type, ir.TensorType)}
    costly = [x for x, nodes in needs.items() if any(n.op_type in _COSTLY for n in nodes)]
    if not costly:
        return 0
    runs = zip(seen, observe(model, [*keys, *costly]), strict=True)
    arrays = next(arrays for found, arrays in runs if found == usual)
    values, count = dict(zip(keys, arrays, strict=False)), 0
    for value, array in reversed(list(zip(costly, arrays[len(keys) :], strict=True))):
        if array.size in _WORTH_STORING:
            _store(value, array, needs[value], values)
            count += 1
    return count
