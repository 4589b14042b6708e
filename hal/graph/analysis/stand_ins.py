"""Standard nodes with the shapes and the flow of data of `com.microsoft` operators.

They let an analysis of which values reach which pass through those operators. They don't compute
the same numbers, and they read alike in every opset.
"""

import itertools
from collections.abc import Iterator

import onnx

# For each operator: its inputs, its outputs and a stand-in. Inputs that have no role here must be
# constants, and the first input takes the place of any that is absent.
_STAND_INS = {
    **dict.fromkeys(("BiasGelu", "FastGelu", "Gelu", "QuickGelu"), ("x", "y", "y = Identity(x)")),
    "MatMulIntegerToFloat": (
        "x w scale",
        "y",
        "p = MatMulInteger(x, w) \n f = Cast<to=1>(p) \n y = Mul(f, scale)",
    ),
    "MatMulNBits": (
        "x",
        "y",
        """deep = Constant<value = int64[2] {{{K}, 1}}>() \n a = ConstantOfShape(deep)
        wide = Constant<value = int64[1] {{{N}}}>() \n b = ConstantOfShape(wide)
        sums = MatMul(x, a) \n y = Add(sums, b)""",
    ),
    "SkipLayerNormalization": ("x skip", "y", "s = Add(x, skip) \n y = Softmax<axis=-1>(s)"),
    "EmbedLayerNormalization": (
        "ids types words _ _ _ _ mask",
        "y lengths",
        """both = Add(ids, types) \n y = Gather(words, both) \n f = Cast<to=1>(mask)
        longest = ArgMax<axis=1, keepdims=0>(f) \n lengths = Cast<to=6>(longest)""",
    ),
    "Attention": (
        "x _ _ mask",
        "y",
        """rows = Constant<value = int64[3] {{0, 1, -1}}>() \n m = Reshape(mask, rows)
        f = Cast<to=1>(m) \n each = ArgMax<axis=2>(f) \n seen = Cast<to=9>(each)
        across = Softmax<axis=1>(x) \n mixed = Softmax<axis=2>(across)
        y = Where(seen, mixed, x)""",
    ),
}


def _expand(node: onnx.NodeProto, constants: set[str]) -> Iterator[onnx.NodeProto]:
    inputs, outputs, text = _STAND_INS.get(node.op_type, ("", "", ""))
    pairs = list(itertools.zip_longest(inputs.split(), node.input))
    left_out = [name for role, name in pairs if role in (None, "_") and name]
    has_more_outputs = any(node.output[len(outputs.split()) :])
    known = text and node.domain == "com.microsoft"
    if not known or has_more_outputs or not constants.issuperset(left_out):
        yield node
        return
    sizes = {"K": 1, "N": 1} | {attribute.name: attribute.i for attribute in node.attribute}
    names = {role: name or node.input[0] for role, name in pairs}
    names |= {role: name for role, name in zip(outputs.split(), node.output, strict=False) if name}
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
