"""Which axes of the inputs decide the batch sizes of a graph's convolutions."""

import onnx_ir as ir

from hal.plugin.graph import attribute, dimensions
from hal_mindspore_lite.dialect.operands import axis_of, listed, operand, rank
from hal_mindspore_lite.dialect.writer import INT32_RANGE

_ELEMENTWISE = """Abs Add Cast Ceil Clip Div Elu Erf Exp Floor HardSigmoid HardSwish Identity
LeakyRelu Log Max Min Mul Neg PRelu Pow Relu Round Sigmoid Sin Softmax Softplus Sqrt Sub Tanh Where
And Equal Greater Less LessOrEqual Not Or"""
_LAYERS = """AveragePool BatchNormalization Conv ConvTranspose GlobalAveragePool GlobalMaxPool
LayerNormalization MaxPool Resize"""
_BROADCASTING, _KEEPING_BATCH = frozenset(_ELEMENTWISE.split()), frozenset(_LAYERS.split())
_SHAPED = ("ConstantOfShape", "Reshape")


def _leaves_first_axis(node: ir.Node) -> bool:
    """Whether the first axis of the result is that of the first input."""
    op, count = node.op_type, max(rank(operand(node)), rank(node.outputs[0]))
    if op == "Slice":
        axes, ends = listed(node, 3), listed(node, 2)
        whole = (
            listed(node, 1) == [0] and ends >= [INT32_RANGE.max] and listed(node, 4) in ([], [1])
        )
        return whole or (bool(axes) and all(axis % count for axis in axes))
    if op == "Reshape":
        return listed(node, 1)[:1] == [0]
    if op.startswith("Reduce") or op in ("Squeeze", "Unsqueeze"):
        axes = listed(node, 1)
        return bool(axes) and all(axis % count for axis in axes)
    if op in ("Concat", "Gather"):
        return axis_of(node, 0) != 0
    if op == "Pad":
        return not listed(node, 3) and not any(listed(node, 1)[::count])
    if op == "Transpose":
        return bool(attribute(node, "perm", [None])[0] == 0)
    if op == "MatMul":
        return rank(operand(node)) > rank(operand(node, 1)) >= 2
    return op in _KEEPING_BATCH


def _measured(sizes: ir.Value) -> ir.Value | None:
    """The tensor whose first size is the first of these sizes, if there is one."""
    while node := sizes.producer():
        if node.op_type == "Shape":
            return None if attribute(node, "start", 0) else operand(node)
        picks_first = node.op_type in ("Gather", "Slice") and listed(node, 1)[:1] == [0]
        if not (picks_first or node.op_type in ("Cast", "Concat", "Squeeze", "Unsqueeze")):
            break
        sizes = operand(node)
    return None


def batch_axes(graph: ir.Graph) -> list[tuple[str, int]] | None:
    """Each free batch size is that of one of these axes, by input. None if that can't be told."""
    named = {
        size: (value.name or "", axis)
        for value in graph.inputs
        for axis, size in enumerate(dimensions(value) or ())
        if isinstance(size, str)
    }
    pending = [operand(node) for node in graph if node.op_type == "Conv"]
    seen, found = set(pending), set()
    while pending:
        value = pending.pop()
        size, node = (dimensions(value) or [1])[0], value.producer()
        if isinstance(size, int):
            continue
        if node is None or size in named:
            found.add(named[size] if node and size else (value.name or "", 0))
            continue
        if node.op_type in _BROADCASTING:
            sources = {x for x in filter(None, node.inputs) if rank(x) == rank(value)}
        elif _leaves_first_axis(node):
            sources = {operand(node)}
        elif node.op_type in _SHAPED and (like := _measured(operand(node, -1))):
            sources = {like}
        else:
            return None
        pending += sources - seen
        seen |= sources
    return sorted(found)
