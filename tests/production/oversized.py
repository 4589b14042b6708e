"""Small models that would grow without bound if they were taken at their word."""

import numpy as np
import onnx
from onnx import helper

import graphs

SIGNATURE = "(float[1] x) => (float[1] y)"
HUGE = np.array([1 << 20, 1 << 18])
LARGE = np.array([1 << 11, 1 << 12])  # 32 MB as floats, which is folded without a thought.


def _summed(lines, names, **weights):
    """Adds x to each of the named values, so that none can be dropped or reduced ahead."""
    for i, name in enumerate(names):
        lines += [f"a{i} = Add({name}, {f's{i - 1}' if i else 'x'})"]
        lines += [f"s{i} = ReduceMax<keepdims=0>(a{i})"]
    lines += [f"y = Add(x, s{len(names) - 1})"]
    return graphs.model(f"{SIGNATURE} {{ {' '.join(lines)} }}", **weights)


def constant_of_shape():
    return _summed(["c = ConstantOfShape(shape)"], ["c"], shape=HUGE)


def expand():
    return _summed(["c = Expand(one, shape)"], ["c"], shape=HUGE, one=np.float32(1))


def sparse_tensor():
    model = _summed([], ["c"])
    values, indices = map(onnx.numpy_helper.from_array, (np.float32([1]), np.array([0])), "ci")
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, HUGE))
    return model


def doubling():
    lines = [f"c{i + 1} = Concat<axis=0>(c{i}, c{i})" for i in range(40)]
    return _summed(lines, ["c40"], c0=np.float32([1, 2]))


def many_constants(count=400, source="shape"):
    lines = ["hidden = Abs(shape)"] + [
        f"c{i} = ConstantOfShape<value=float[1] {{{i + 1}}}>({source})" for i in range(count)
    ]
    return _summed(lines, [f"c{i}" for i in range(count)], shape=LARGE)


def _function(name, *nodes, attributes=()):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]
    return helper.make_function("own", name, ["x"], ["y"], nodes, opsets, attributes)


def _call(name, source="x", target="y", **attributes):
    return helper.make_node(name, [source], [target], domain="own", **attributes)


def _calling(functions, **attributes):
    model = graphs.model(f"{SIGNATURE} {{ y = Neg(x) }}")
    model.graph.node[0].CopyFrom(_call(functions[-1].name, **attributes))
    model.opset_import.add(domain="own", version=1)
    model.functions.extend(functions)
    return model


def called_twice(depth=28, body=None):
    """Each function calls the one before it twice."""
    functions = [_function("f0", *body or [helper.make_node("Add", ["x", "x"], ["y"])])]
    for i in range(depth):
        twice = _call(f"f{i}", "x", "t"), _call(f"f{i}", "t", "y")
        functions.append(_function(f"f{i + 1}", *twice))
    return _calling(functions)


def weights_in_a_function():
    weights = onnx.numpy_helper.from_array(graphs.random(1 << 18))
    body = [
        helper.make_node("Constant", [], ["w"], value=weights),
        helper.make_node("Add", ["x", "w"], ["a"]),
        helper.make_node("ReduceMax", ["a"], ["y"]),
    ]
    return called_twice(14, body)


def call_chain(depth=2000):
    first = _function("f0", helper.make_node("Neg", ["x"], ["y"]))
    return _calling([first, *(_function(f"f{i + 1}", _call(f"f{i}")) for i in range(depth))])


def recursion():
    return _calling([_function("f", _call("g")), _function("g", _call("f"))])


def _branch(*nodes):
    result = helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, [1])
    return helper.make_graph(nodes, "branch", [], [result])


def graph_arguments(depth=8):
    """Each function passes on a graph that holds its own argument eight times."""

    def choice(target):
        node = helper.make_node("If", ["b"], [target])
        for name in ("then_branch", "else_branch"):
            node.attribute.add(name=name, ref_attr_name="g", type=onnx.AttributeProto.GRAPH)
        return node

    test = helper.make_node("Cast", ["x"], ["b"], to=onnx.TensorProto.BOOL)
    functions = [_function("f0", test, choice("y"), attributes=["g"])]
    for i in range(depth):
        call = _call(f"f{i}", g=_branch(test, *map(choice, "stuv")))
        functions.append(_function(f"f{i + 1}", call, attributes=["g"]))
    return _calling(functions, g=_branch(helper.make_node("Neg", ["x"], ["n"])))


def nested_branches(depth=300):
    """-x where x isn't 0. It is built in place, as protobuf refuses to copy what is so deep."""
    model = graphs.model(f"{SIGNATURE} {{ b = Cast<to=9>(x) }}")
    graph, name = model.graph, "y"
    for level in range(depth):
        other = _branch(helper.make_node("Identity", ["x"], [f"e{level}"]))
        node = graph.node.add()
        node.CopyFrom(helper.make_node("If", ["b"], [name], else_branch=other))
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = name = f"t{level}"
        graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]))
    graph.node.append(helper.make_node("Neg", ["x"], [name]))
    return model


def nested_loops(depth=4):
    """Loops of 2,000 steps inside each other, whose bodies leave no node behind."""
    body = f"v{depth}_out = Identity(v{depth})"
    for i in range(depth, 0, -1):
        body = f"""v{i - 1}_out = Loop<body = g (int64 i{i}, bool c{i}, float[1] v{i})
            => (bool c{i}_out, float[1] v{i}_out) {{ c{i}_out = Identity(c{i}) {body} }}
            >(steps, yes, v{i - 1})"""
    text = f"{SIGNATURE} {{ v0 = Neg(x) {body} y = Neg(v0_out) }}"
    return graphs.model(text, steps=np.int64(2000), yes=True)


def long_sequence():
    text = (
        """(float[1000000000] x) => (float[1] y) { s = SplitToSequence(x) y = SequenceAt(s, i) }"""
    )
    return graphs.model(text, i=np.int64(0))


def wide_window():
    lines = ["c = ConstantOfShape(shape)", "p = MaxPool<kernel_shape=[1000, 1000]>(c)"]
    return _summed(lines, ["p"], shape=np.array([1, 1, 2000, 2000]))


def weights_that_are_not_there():
    model = _summed([], ["c"], c=np.float32([1]))
    model.graph.initializer[0].dims[:] = HUGE
    return model
