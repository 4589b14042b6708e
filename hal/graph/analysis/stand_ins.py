"""Standard nodes with the shapes and the flow of data of `com.microsoft` operators.

They let an analysis of which values reach which pass through those operators. They don't compute
the same numbers, and they read alike in every opset.
"""

from collections.abc import Iterator

import onnx

# For each operator, its first inputs and a stand-in. Further inputs must be constants.
_STAND_INS = {
    **dict.fromkeys(("BiasGelu", "FastGelu", "Gelu", "QuickGelu"), ("x", "y = Identity(x)")),
    "MatMulIntegerToFloat": (
        "x w scale",
        "p = MatMulInteger(x, w) \n f = Cast<to=1>(p) \n y = Mul(f, scale)",
    ),
    "MatMulNBits": (
        "x",
        """deep = Constant<value = int64[2] {{{K}, 1}}>() \n a = ConstantOfShape(deep)
        wide = Constant<value = int64[1] {{{N}}}>() \n b = ConstantOfShape(wide)
        sums = MatMul(x, a) \n y = Add(sums, b)""",
    ),
}


def _expand(node: onnx.NodeProto, constants: set[str]) -> Iterator[onnx.NodeProto]:
    listed, text = _STAND_INS.get(node.op_type, ("", ""))
    inputs = listed.split()
    sizes = {"K": 1, "N": 1} | {attribute.name: attribute.i for attribute in node.attribute}
    fits = len(node.output) == 1 and constants.issuperset(node.input[len(inputs) :])
    if not (text and fits and node.domain == "com.microsoft"):
        yield node
        return
    names = dict(zip(inputs, node.input, strict=False)) | {"y": node.output[0]}
    for part in onnx.parser.parse_graph(f"g () => () {{ {text.format(**sizes)} }}").node:
        part.name = node.name
        for values in (part.input, part.output):
            values[:] = [names.get(name, f"{node.output[0]}/stand-in/{name}") for name in values]
        yield part


def with_stand_ins(proto: onnx.ModelProto) -> onnx.ModelProto:
    """It changes the model, and gives it back."""
    graph = proto.graph
    if any(node.domain for node in graph.node):
        constants = {"", *(tensor.name for tensor in graph.initializer)}
        nodes = [part for node in graph.node for part in _expand(node, constants)]
        graph.ClearField("node")
        graph.node.extend(nodes)
    return proto
