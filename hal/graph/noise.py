"""Copies of models whose random operators give the same noise on every run and backend.

A seed wouldn't do: each runtime has its own generator, and that moves on with every run.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

_PERIOD = 65521  # A prime, so that no axis of a tensor lines up with it.
_REPLACED = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli")


def _table(node: ir.Node) -> np.ndarray:
    """The same draws for every node, since a derived model may have renamed or reordered them."""
    generator, get = np.random.default_rng(0), node.attributes.get_float
    if "Normal" in node.op_type:
        return generator.normal(get("mean", 0.0), get("scale", 1.0), _PERIOD).astype(np.float32)
    return generator.uniform(get("low", 0.0), get("high", 1.0), _PERIOD).astype(np.float32)


def _replacement(node: ir.Node) -> list[ir.Node]:
    """Nodes that repeat the table over the shape of the node's output."""
    nodes: list[ir.Node] = []

    def add(op_type: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
        nodes.append(ir.node(op_type, inputs, attributes))  # type: ignore[arg-type]
        nodes[-1].outputs[0].name = f"{node.outputs[0].name}/noise/{len(nodes)}"
        return nodes[-1].outputs[0]

    def constant(values: object, dtype: type = np.int64) -> ir.Value:
        return add("Constant", value=ir.tensor(np.array(values, dtype)))

    like = node.inputs[0] if node.inputs else None
    shape = add("Shape", like) if like else constant(node.attributes.get_ints("shape"))
    size = add("ReduceProd", add("Concat", shape, constant([1]), axis=0), keepdims=0)
    places = add("Mod", add("Range", constant(0), size, constant(1)), constant(_PERIOD))
    noise = add("Reshape", add("Gather", constant(_table(node), np.float32), places), shape)
    if like and node.op_type == "Bernoulli":
        noise = add("Less", noise, add("Cast", like, to=int(ir.DataType.FLOAT)))
    known = node.outputs[0].dtype or (like and like.dtype) or ir.DataType.FLOAT
    add("Cast", noise, to=node.attributes.get_int("dtype", int(known)))
    return nodes


def _random_nodes(model: ir.Model) -> Iterator[ir.Node]:
    if model.opset_imports.get("", 0) < 11:  # It has no Range.
        return
    graphs: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    for graph in graphs:
        for node in ir.traversal.RecursiveGraphIterator(graph):
            if node.op_type in _REPLACED and not node.domain:
                yield node


def fix_noise(model: ir.Model) -> None:
    """Replace the random operators with nodes that give the same noise on every run."""
    from onnx_ir.passes.common import ShapeInferencePass

    ShapeInferencePass(strict_mode=False)(model)  # For the types of what the nodes imitate.
    for node in list(_random_nodes(model)):
        nodes, name = _replacement(node), node.outputs[0].name
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], nodes, node.outputs, nodes[-1].outputs
        )
        nodes[-1].outputs[0].name = name


def save_with_fixed_noise(source: Path, target: Path) -> None:
    fix_noise(model := ir.load(source))
    ir.save(model, target, external_data=f"{target.name}.data")
