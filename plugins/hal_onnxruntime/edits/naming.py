"""Giving each node a name that leads back to the model's own, for placement and profiles."""

from collections.abc import Sequence

import onnx_ir as ir

from hal_onnxruntime.edits.loading import origin_index

_FUSED_INTO_CONV = {"Add", "BatchNormalization", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu"}
_FUSED_INTO_CONV |= {"Mul", "Relu", "Sigmoid", "Tanh"}


def name_nodes(graph: ir.Graph, nodes: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Gives the model's name for each name that the runtime may start from.

    `nodes` are those of the model's description, and the graph is from `editing`.
    """
    names: dict[str, str] = {}
    for number, node in enumerate(graph):
        own = nodes[origin_index(node)][0]
        node.name = f"{own}/{node.op_type}_{number}" if own in names else own
        names[node.name] = own
    return names


def value_names(graph: ir.Graph, names: dict[str, str]) -> dict[str, str]:
    """The CPU's blocked layout names a convolution after the last value that it was fused up to."""
    heads: dict[ir.Value | None, str] = {}
    found = {}
    for node in graph:
        own = names[node.name or ""]
        head = heads.get(node.inputs[0]) if node.op_type in _FUSED_INTO_CONV else None
        for value in node.outputs:
            if (node.op_type == "Conv" or head) and len(value.uses()) == 1:
                heads[value] = head or own
            found[f"{value.name}_nchwc"] = head or own
    return found
