"""Keeping from each kernel the operands on which it ends the process or leaves its result unset.

A check has to act before its node runs, so it is part of the graph: a bad operand pushes an index
out of range, which is an error of the input like any other. Where shapes or constants rule the
fault out, there is no check.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from hal.plugin.graph import attribute, dimensions, operand
from hal_onnxruntime.adapt import DEFINED, ORIGIN, make_call
from hal_onnxruntime.checks import require_checkable
from hal_onnxruntime.qdq import Files, dequantiser, stored
from hal_onnxruntime.repairs import function, integers

_INT64 = int(ir.DataType.INT64)
_FIRST_WITH_ALLOWZERO = 14
_INFERRED = "unk__"  # How ONNX names a size that it can't trace to an input.


class Check(NamedTuple):
    problem: str
    values: Sequence[ir.Value | None]
    """What `test` reads, as x0, x1 and so on."""
    test: str
    """Nodes that give `faulty`, a tensor of bools."""
    reader: ir.Node
    """The node whose first operand waits for the check."""


def _scalar(number: int, dtype: str = "int64") -> str:
    return f"Constant <value = {dtype} {{{number}}}> ()"


def _may_be_empty(value: ir.Value | None, axes: Sequence[int] | None = None) -> bool:
    """On one of these axes, or on any."""
    sizes = dimensions(value)
    if sizes is not None and axes is not None:
        sizes = tuple(sizes[axis] for axis in axes if -len(sizes) <= axis < len(sizes))
    return sizes is None or not all(isinstance(size, int) and size for size in sizes)


def _not_empty(node: Any, index: int, axes: Sequence[int] | None = None) -> Check | None:
    if operand(node, index) is None or not _may_be_empty(node.inputs[index], axes):
        return None
    sizes = "sizes = Shape (x0)"
    if axes is not None:
        sizes = f"all = Shape (x0) \n axes = {integers(axes)} \n sizes = Gather (all, axes)"
    test = f"{sizes} \n faulty = Equal (sizes, zero)"
    return Check(f"{node.op_type} takes no empty input", [node.inputs[index]], test, node)


def _has_pixels(node: Any, files: Files) -> Check | None:
    """An empty batch does no harm."""
    if not _may_be_empty(node.inputs[0], range(2, 64)):
        return None
    test = """sizes = Shape (x0)
        batch = Gather (sizes, zero)
        no_batch = Equal (batch, zero)
        some_batch = Not (no_batch)
        count = Size (x0)
        empty = Equal (count, zero)
        faulty = And (empty, some_batch)"""
    return Check(f"{node.op_type} takes no empty image", node.inputs[:1], test, node)


def _has_steps(node: Any, files: Files) -> Check | None:
    """After no steps the final states are zeros, which is right unless they started otherwise."""
    finals = any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
    started = any(operand(node, index) is not None for index in (5, 6))
    return _not_empty(node, 0, (0, 1) if finals and started else (1,))


def _has_slices(node: Any, files: Files) -> Check | None:
    axis = attribute(node, "axis")
    if axis is None or not _may_be_empty(node.inputs[0]):
        return None
    test = _hollow(0, axis) + "\n faulty = Identity (hollow0)"
    return Check(f"{node.op_type} can't compare empty slices", node.inputs[:1], test, node)


def _has_frames(node: Any, files: Files) -> Check | None:
    length = operand(node, 3)
    if length is None or np.all(stored(length, files)):
        return _not_empty(node, 2)
    test = f"length = Cast <to = {_INT64}> (x0) \n faulty = Equal (length, zero)"
    return Check("STFT takes no frames of length 0", [length], test, node)


def _has_terms(node: Any, second: int, reader: ir.Node | None = None) -> Check | None:
    """The integer kernels leave a sum of no terms unset. If the result is empty, that is right."""
    if operand(node, second) is None:
        return None
    axis = -2 if attribute(node, "transA") else -1
    rows = -1 if attribute(node, "transB") else -2
    known = dimensions(node.inputs[second]) or ()
    rows = max(rows, -len(known)) if known else rows
    if not (_may_be_empty(node.inputs[0], [axis]) and _may_be_empty(node.inputs[second], [rows])):
        return None
    test = f"""sizes = Shape (x0)
        axis = {_scalar(axis)}
        empty = Equal (sizes, zero)
        marks = Cast <to = {_INT64}> (empty)
        total = ReduceSum <keepdims = 0> (marks)
        own = Gather (marks, axis)
        twice = Add (own, own)
        faulty = Greater (twice, total)"""
    reader = reader or node
    return Check(f"{node.op_type} sums no empty axis of integers", reader.inputs[:1], test, reader)


def _has_terms_if_fused(node: Any, files: Files) -> Check | None:
    """The check goes before the DequantizeLinear, or there would be no fusion."""
    first = dequantiser(operand(node, 0))
    fused = first and first.outputs[0] is node.inputs[0] and dequantiser(operand(node, 1))
    return _has_terms(node, 1, first) if fused else None


def _hollow(index: int, axis: int) -> str:
    """Whether the value is empty, though it has slices along the axis."""
    return f"""sizes{index} = Shape (x{index})
        axis{index} = {_scalar(axis)}
        length{index} = Gather (sizes{index}, axis{index})
        short{index} = Equal (length{index}, zero)
        count{index} = Size (x{index})
        empty{index} = Equal (count{index}, zero)
        hollow{index} = Xor (empty{index}, short{index})"""


def _fit_together(node: Any, positions: Sequence[int], axis: int) -> Check | None:
    """These kernels don't compare an empty operand's shape with the others', bar this axis.

    Only sizes that the caller chooses are checked. Those that the graph computes fit by design,
    unless it is only ONNX's definition of an operator that computes them.
    """
    values = [value for index in positions if (value := operand(node, index))]
    shapes = [dimensions(value) or () for value in values]
    if len(values) < 2 or not all(-len(shape) <= axis < len(shape) for shape in shapes):
        return None
    others = [[s for at, s in enumerate(shape) if at != axis % len(shape)] for shape in shapes]
    computed = any(str(size).startswith(_INFERRED) for sizes in others for size in sizes)
    if computed and DEFINED not in node.metadata_props:
        return None
    pairs = map(set, zip(*others, strict=False))
    if not any(None in s or (len(s) > 1 and (0 in s or str in map(type, s))) for s in pairs):
        return None
    lines = [_hollow(index, axis) for index in range(len(values))]
    lines.append("any0 = Identity (hollow0) \n all0 = Identity (empty0)")
    lines += [
        f"any{n} = Or (any{n - 1}, hollow{n}) \n all{n} = And (all{n - 1}, empty{n})"
        for n in range(1, len(values))
    ]
    last = len(values) - 1
    lines.append(f"filled = Not (all{last}) \n faulty = And (any{last}, filled)")
    problem = f"{node.op_type} got an empty input whose shape doesn't fit the others"
    return Check(problem, values, "\n".join(lines), node)


def _has_channels(node: Any, files: Files) -> Check | None:
    """With a fixed count of none, it becomes a Conv of no groups."""
    if (dimensions(node.inputs[0]) or ())[1:2] == (0,):
        return _not_empty(node, 0)
    return _fit_together(node, (0, 3), -1)


def _quotient_fits(node: Any, files: Files) -> Check | None:
    dtype = node.inputs[0].dtype or node.inputs[1].dtype
    if dtype not in (ir.DataType.INT32, ir.DataType.INT64):
        return None
    for value, trigger in zip(node.inputs, (dtype.min, -1), strict=True):
        if (array := stored(value, files)) is not None and trigger not in array:
            return None
    name = dtype.name.lower()
    test = f"""lowest = {_scalar(dtype.min, name)}
        minus_one = {_scalar(-1, name)}
        low = Equal (x0, lowest)
        negating = Equal (x1, minus_one)
        faulty = And (low, negating)"""
    return Check(f"{dtype.min} divided by -1 overflows {name}", node.inputs, test, node)


_CHECKS: dict[str, Callable[[Any, Files], Check | None]] = {
    "Attention": lambda n, _: None if n.domain else _fit_together(n, (0, 1, 2, 4, 5), -2),
    "CausalConvWithState": _has_channels,
    "Concat": lambda n, _: _fit_together(n, range(len(n.inputs)), attribute(n, "axis", 1)),
    "ConvInteger": lambda node, _: _not_empty(node, 1),
    "ConvTranspose": _has_pixels,
    "Div": _quotient_fits,
    "DynamicQuantizeLSTM": lambda node, _: _not_empty(node, 0, (0, 1)),
    "DynamicQuantizeMatMul": lambda node, _: _has_terms(node, 1),
    "GRU": lambda node, _: _not_empty(node, 0),
    "Gemm": _has_terms_if_fused,
    "InstanceNormalization": _has_pixels,
    "Inverse": lambda node, _: _not_empty(node, 0, (-2, -1)),
    "LSTM": _has_steps,
    "MatMul": _has_terms_if_fused,
    "MatMulInteger": lambda node, _: _has_terms(node, 1),
    "MatMulIntegerToFloat": lambda node, _: _has_terms(node, 1),
    "MultiHeadAttention": lambda n, _: _not_empty(n, 0, [-1]) if dimensions(n.inputs[0]) else None,
    "QGemm": lambda node, _: _has_terms(node, 3),
    "QLinearConv": lambda node, _: _not_empty(node, 3),
    "QLinearMatMul": lambda node, _: _has_terms(node, 3),
    "STFT": _has_frames,
    "SkipLayerNormalization": lambda node, _: _fit_together(node, (0, 1), -1),
    "Unique": _has_slices,
}


def _insert(model: ir.Model, check: Check) -> None:
    require_checkable(model.opset_imports.get("", 0))
    reader: Any = check.reader
    held = next(index for index, value in enumerate(reader.inputs) if value)
    body = f"""zero = {_scalar(0)}
        {check.test}
        faults = Cast <to = {_INT64}> (faulty)
        index = ReduceSum <keepdims = 0> (faults)
        zeros = {integers([0])}
        ["hal: {check.problem}."] nothing = Gather (zeros, index)
        own_sizes = Shape (x)
        same_sizes = Add (own_sizes, nothing)
        y = Reshape (x, same_sizes)"""
    call = ir.node("Check", [reader.inputs[held], *check.values])
    call.outputs[0].name = f"hal:checked_{len(model.functions)}"
    call.metadata_props[ORIGIN] = reader.metadata_props[ORIGIN]
    reader.graph.insert_before(reader, call)
    reader.replace_input_with(held, call.outputs[0])
    names = "".join(f", x{index}" for index in range(len(check.values)))
    make_call(model, call, function(call, f"x{names}", body))


def _replace_einsum(model: ir.Model, node: Any) -> None:
    """With an empty operand, the result is all zeros, and only its shape is wanted.

    Each of its sizes is an operand's. So it follows from runs with 2 and with 3 in place of 0.
    """
    operands = range(len(node.inputs))
    einsum = f'Einsum <equation = "{attribute(node, "equation")}">'

    def each(text: str, joint: str = "\n") -> str:
        return joint.join(text.replace("#", str(index)) for index in operands)

    def shape_with(size: int) -> str:
        filled = f"""added#_{size} = Mul (marks#, size{size})
            sizes#_{size} = Add (sizes#, added#_{size})
            x#_{size} = ConstantOfShape (sizes#_{size})"""
        return f"""size{size} = {_scalar(size)}
            {each(filled)}
            y{size} = {einsum} ({each(f"x#_{size}", ", ")})
            with{size} = Shape (y{size})"""

    if dtype := next((value.dtype for value in node.inputs if value.dtype), None):
        typed_zero = f"nought = Cast <to = {int(dtype)}> (zero)"
    else:  # As after another domain's operator. A sum of none of its items has an operand's type.
        typed_zero = f"""row = {integers([-1])}
            start = {integers([0])}
            items = Reshape (x0, row)
            none = Slice (items, start, start)
            nought = ReduceSum <keepdims = 0> (none)"""
    body = f"""zero = {_scalar(0)}
        {each("sizes# = Shape (x#)")}
        all = Concat <axis = 0> ({each("sizes#", ", ")})
        product = ReduceProd <keepdims = 0> (all)
        empty = Equal (product, zero)
        y = If (empty) <
            then_branch = zeros () => (result) {{
                {each(f"empty# = Equal (sizes#, zero) marks# = Cast <to = {_INT64}> (empty#)")}
                {shape_with(2)}
                {shape_with(3)}
                thrice = Mul (with2, size3)
                twice = Mul (with3, size2)
                sizes = Sub (thrice, twice)
                {typed_zero}
                result = Expand (nought, sizes)
            }},
            else_branch = usual () => (sums) {{ sums = {einsum} ({each("x#", ", ")}) }} >"""
    make_call(model, node, function(node, each("x#", ", "), body))


def _replace_instance_norm(model: ir.Model, node: Any) -> None:
    """The kernel is given an empty image as an empty batch, on which it reads nothing."""
    epsilon = attribute(node, "epsilon", 1e-5)
    body = f"""zero = {_scalar(0)}
        sizes = Shape (x)
        count = Size (x)
        filled = Greater (count, zero)
        factor = Cast <to = {_INT64}> (filled)
        start = {integers([0])}
        second = {integers([1])}
        end = {integers([64])}
        batch = Slice (sizes, start, second)
        rest = Slice (sizes, second, end)
        kept = Mul (batch, factor)
        safe_sizes = Concat <axis = 0> (kept, rest)
        safe = Reshape <allowzero = 1> (x, safe_sizes)
        normal = InstanceNormalization <epsilon = {epsilon:.9e}> (safe, s, b)
        y = Reshape <allowzero = 1> (normal, sizes)"""
    make_call(model, node, function(node, "x, s, b", body))


def _check_for(node: Any, opset: int, files: Files) -> Check | None:
    if node.op_type == "Scan" and opset < 9:  # That form has a batch axis first.
        return _not_empty(node, len(node.inputs) - 1, (0, 1))
    return _CHECKS[node.op_type](node, files) if node.op_type in _CHECKS else None


def avoid_crashes(model: ir.Model, files: Files) -> bool:
    """Says whether it changed the model, whose types must have been inferred."""
    opset = model.opset_imports.get("", 0)
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Einsum" and any(map(_may_be_empty, node.inputs)):
            _replace_einsum(model, node)
        elif not (check := _check_for(node, opset, files)):
            continue
        elif node.op_type == "InstanceNormalization" and opset >= _FIRST_WITH_ALLOWZERO:
            _replace_instance_norm(model, node)
        else:
            _insert(model, check)
    return bool(model.functions) and InlinePass()(model).modified
