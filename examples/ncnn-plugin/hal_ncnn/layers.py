"""The ncnn layer for each node. A blob has at most four axes, and none is for the batch."""

from itertools import permutations
from math import prod

from hal.plugin import UnsupportedError
from hal.plugin.graph import attributes, constant, integers, operand
from hal.plugin.graph import static_shape as shape

BINARY = {"Add": 0, "Sub": 1, "Mul": 2, "Div": 3, "Max": 4, "Min": 5}
UNARY = {"Abs": 0, "Neg": 1, "Floor": 2, "Sqrt": 5, "Exp": 7, "Log": 8, "Tanh": 16}
PLAIN = {"Erf": "Erf", "Relu": "ReLU", "Reshape": "Noop", "Sigmoid": "Sigmoid"}
REDUCTIONS = {"ReduceSum": 0, "ReduceMean": 3, "ReduceMax": 4, "ReduceMin": 5}


def layer(node):
    """Its type, the shapes of its inputs and its output, its parameters, and any weights."""
    op, given, second = node.op_type, attributes(node), operand(node, 1)
    x, y, w = shape(node.inputs[0]), shape(node.outputs[0]), second and shape(second)
    if op in UNARY or op in PLAIN:
        return PLAIN.get(op, "UnaryOp"), [None, None], {0: UNARY.get(op, 0)}
    if op in BINARY and len(node.inputs) == 2:
        padded = [(1,) * (len(y) - len(each)) + each for each in (x, w, y)]
        views = [[n for n, m in zip(each, y, strict=True) if m > 1] or [1] for each in padded]
        return "BinaryOp", views, {0: BINARY[op]}
    if op in REDUCTIONS and (axes := sorted(axis % len(x) for axis in integers(second) or ())):
        view = [prod(x[: axes[0]]), prod(x[axis] for axis in axes), prod(x[axes[-1] + 1 :])]
        if prod(view) == prod(x):  # The axes are neighbours.
            return "Reduction", [view, view[::2]], {0: REDUCTIONS[op], 1: 0, 3: [1], 5: 1}
    if op == "Concat":
        rows, values = prod(y[: given["axis"]]), (*node.inputs, *node.outputs)
        return "Concat", [[rows, prod(shape(value)) // rows] for value in values], {0: 1}
    if op == "Transpose" and 1 < len(x) <= 4:
        order = list(permutations(range(len(x)))).index(tuple(given["perm"]))
        return "Permute", [x, y], {0: order}
    if op == "Slice":
        starts, ends, axes, steps = (integers(operand(node, n)) or [] for n in range(1, 5))
        sizes = tuple(end - start for start, end in zip(starts, ends, strict=False))
        if axes == list(range(len(x))) and sizes == y and min(starts) >= 0 and set(steps) <= {1}:
            return "Crop", [x, y], {9: starts, 10: ends, 11: axes}
    if op == "MatMul" and len(w) == 2 and constant(second) is not None:
        views = [[prod(x[:-1]), size] if prod(x[:-1]) > 1 else [size] for size in w]
        return "InnerProduct", views, {0: w[1], 2: prod(w)}, constant(second).T
    if op == "MatMul" and len(x) == len(w) > 1 and x[:-2] == w[:-2]:
        return "MatMul", [[prod(y[:-2]), *each[-2:]] for each in (x, w, y)], {}
    if op in ("AveragePool", "Conv", "MaxPool") and len(x) == 4:
        views = [[n * channels, *size] for n, channels, *size in (x, y)]
        window = [*given["kernel_shape"], *given["strides"], *given["pads"], *given["dilations"]]
        weights = [constant(value) for value in node.inputs[1:] if value]
        if op == "Conv" and x[0] == 1 and all(array is not None for array in weights):
            parameters = dict(zip((11, 1, 13, 3, 14, 4, 16, 15, 12, 2), window, strict=True))
            parameters |= {0: w[0], 5: len(weights) - 1, 6: prod(w), 7: given["group"]}
            return "Convolution" + "DepthWise" * (given["group"] > 1), views, parameters, *weights
        if op != "Conv" and window[8:] == [1, 1] and not given["ceil_mode"]:
            parameters = dict(zip((11, 1, 12, 2, 13, 3, 15, 14), window, strict=False))
            parameters |= {0: int(op != "MaxPool"), 5: 1, 6: given.get("count_include_pad", 0)}
            return "Pooling", views, parameters
    return None


def refusal(node):
    if node.op_type == "Expm1":  # Outright, as hal would rewrite it with Tanh.
        raise UnsupportedError("ncnn's Tanh rounds small values to zero")
    if any(shape(x) is None or 0 in shape(x) for x in (*node.inputs, *node.outputs) if x):
        return "a tensor is empty, or its shape depends on the data"
    if any(x.dtype.name != "FLOAT" for x in (*node.inputs[:1], *node.outputs)):
        return "ncnn computes only in float32"
    found = node.inputs and len(node.outputs) == 1 and layer(node)
    return None if found and all(len(x or ()) <= 4 for x in found[1]) else "ncnn has no such layer"


def item_by_item(b, node):
    """A convolution of a batch, as one for each of its items."""
    x, *weights = node.inputs
    items = [b.Slice(x, [n], [n + 1], [0]) for n in range(shape(x)[0])]
    results = [b.Conv(item, *weights, **attributes(node)) for item in items]
    return b.Concat(*results, axis=0) if len(items) > 1 else None
