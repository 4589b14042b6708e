"""Showing that no row of a batch can affect another.

Each value in the graph is given a bit mask of the input rows that may have reached it, and the
masks are pushed through the nodes. An operator with no rule here is taken to mix everything.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.graph.analysis.stand_ins import with_stand_ins
from hal.graph.building.folding import evaluate
from hal.graph.nodes import (
    RESHAPES,
    attribute,
    constant,
    integers,
    named,
    operand,
    static_shape,
    subgraphs,
)
from hal.graph.reading.simplify import read
from hal.model import Model
from hal.tensors import Array, Shapes

ROWS = 3
Rule = Callable[[Any, list[Array], tuple[int, ...]], Any]
"""From a node, its inputs' masks and its output's shape, to a mask that broadcasts to that."""


def _across(mask: Array, axes: Any = None) -> Any:
    return np.bitwise_or.reduce(mask, axis=axes if axes is None else tuple(axes), keepdims=True)


def _everything(masks: Sequence[Array]) -> Any:
    return np.bitwise_or.reduce([np.uint8(0), *(_across(mask).reshape(()) for mask in masks)])


def _elementwise(node: ir.Node, masks: list[Array], shape: tuple[int, ...]) -> Any:
    return functools.reduce(np.bitwise_or, masks)


def _first_input(rule: Callable[[ir.Node, Array, tuple[int, ...]], Any]) -> Rule:
    """For an operator whose other inputs are parameters."""
    return lambda node, masks, shape: rule(node, masks[0], shape) | _everything(masks[1:])


def _per_row(node: ir.Node, mask: Array, shape: tuple[int, ...]) -> Any:
    moves = attribute(node, "training_mode") or (node.op_type == "Resize" and not _keeps_rows(node))
    if moves or len(mask) != shape[0]:
        return _everything([mask])
    return _across(mask, range(1, mask.ndim)).reshape(-1, *[1] * (len(shape) - 1))


def _keeps_rows(resize: ir.Node) -> bool:
    scales = constant(operand(resize, 2))
    scaled = scales is not None and scales.size and scales[0] != 1
    return not scaled and "crop" not in attribute(resize, "coordinate_transformation_mode")


def _reduced(node: ir.Node, mask: Array, shape: tuple[int, ...]) -> Any:
    axes = [attribute(node, "axis")] if "axis" in node.attributes else integers(operand(node, 1))
    if not axes and mask.size == np.prod(shape):
        return mask.reshape(shape)
    return _across(mask, axes).reshape(shape) if axes else _everything([mask])


def _along_axis(node: ir.Node, mask: Array, shape: tuple[int, ...]) -> Any:
    axes = [attribute(node, "axis")] if "axis" in node.attributes else integers(operand(node, 1))
    return _across(mask, axes)


def _from_axis(node: ir.Node, mask: Array, shape: tuple[int, ...]) -> Any:
    return _across(mask, range(attribute(node, "axis") % mask.ndim, mask.ndim))


def _product(node: ir.Node, masks: list[Array], shape: tuple[int, ...]) -> Any:
    left, right, *others = masks
    left = left.T if attribute(node, "transA") else left
    right = right.T if attribute(node, "transB") else right
    left = left[None] if left.ndim == 1 else left
    right = right[:, None] if right.ndim == 1 else right
    product = (_across(left, [-1]) | _across(right, [-2])).reshape(shape)
    return _elementwise(node, [product, *others], shape)


def _recurrent(node: ir.Node, masks: list[Array], shape: tuple[int, ...]) -> Any:
    if attribute(node, "layout"):
        return _everything(masks)
    # The input and the initial states have the batch second, and so do the final states.
    batched = [_across(mask, [0, 2])[0] for mask in (masks[0], *masks[5:7]) if mask.ndim == 3]
    return _elementwise(node, [*batched, _everything([*masks[1:5], *masks[7:]])], shape)


def _attended(node: ir.Node, masks: list[Array], shape: tuple[int, ...]) -> Any:
    # The fourth input is the attention mask, which has a batch axis only if it has four axes.
    batched = [mask for i, mask in enumerate(masks) if mask.ndim and (i != 3 or mask.ndim == 4)]
    shared = [mask for mask in masks[3:4] if mask.ndim != 4]
    rows = [_per_row(node, mask, shape) for mask in batched]
    return _elementwise(node, [*rows, _everything(shared)], shape)


def _looked_up(node: ir.Node, masks: list[Array], shape: tuple[int, ...]) -> Any:
    table, indices = masks
    axis = attribute(node, "axis") % table.ndim
    before, after = table.shape[:axis], table.shape[axis + 1 :]
    entries = _across(table, [axis]).reshape(*before, *[1] * indices.ndim, *after)
    return entries | indices.reshape(*indices.shape, *[1] * len(after))


def _picked(node: ir.Node, masks: list[Array], shape: tuple[int, ...]) -> Any:
    table, indices = masks
    return _across(table, [attribute(node, "axis")])[tuple(map(slice, shape))] | indices


_RULES: dict[str, Rule] = {
    name: rule
    for names, rule in {
        """Abs Acos Add And Asin Atan Cast Ceil Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp
        Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less
        LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu
        Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh Where Xor
        """: _elementwise,
        "DequantizeLinear Expand QuantizeLinear Trilu": _first_input(lambda node, mask, _: mask),
        " ".join(RESHAPES): _first_input(lambda node, mask, shape: mask.reshape(shape)),
        """AveragePool BatchNormalization Conv ConvInteger ConvTranspose DepthToSpace
        GlobalAveragePool GlobalMaxPool GroupNormalization InstanceNormalization LRN LpPool MaxPool
        QLinearConv Resize SpaceToDepth""": _first_input(_per_row),
        """ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean
        ReduceMin ReduceProd ReduceSum ReduceSumSquare""": _first_input(_reduced),
        "CumSum Hardmax LogSoftmax LpNormalization Softmax TopK": _first_input(_along_axis),
        "LayerNormalization RMSNormalization": _first_input(_from_axis),
        "Gemm MatMul MatMulInteger": _product,
        "GRU LSTM RNN": _recurrent,
        "Attention": _attended,
        "Gather": _looked_up,
        "GatherElements": _picked,
    }.items()
    for name in names.split()
}
_MOVERS = {"Gather", "GatherElements", "GatherND", "Pad", "Slice", "Split", "Tile", "Transpose"}


def _moved(node: ir.Node, masks: list[Array]) -> list[Any] | None:
    """An operator that only moves values about moves their masks in the same way."""
    if node.op_type == "Concat":
        return evaluate(node, masks)
    parameters = node.inputs[1:]
    if node.op_type not in _MOVERS or any(v and v.const_value is None for v in parameters):
        return None
    arrays = [masks[0], *map(constant, parameters)]
    if node.op_type == "Pad" and operand(node, 2):
        arrays[2] = np.zeros((), np.uint8)
    return evaluate(node, arrays)


def _outputs(node: ir.Node, masks: list[Array]) -> list[Any]:
    if moved := _moved(node, masks):
        return moved
    if node.op_type not in _RULES:
        return [_everything(masks)] * len(node.outputs)
    rule = _RULES[node.op_type]
    results = [rule(node, masks, static_shape(value) or ()) for value in node.outputs]
    # MaxPool's indices count from the start of the batch.
    return [results[0], _everything(masks)] if node.op_type == "MaxPool" else results


def why_rows_interact(model: Model, row_shapes: Shapes, trusting: bool = False) -> str:
    """Empty if they don't or, with `trusting`, if the analysis can't follow some node."""
    for spec in model.description.inputs:
        batched = spec.shape and not isinstance(spec.shape[0], int)
        if spec.kind != "tensor" or spec.optional or spec.dtype is None or not batched:
            return f"input {spec.name!r} ({spec}) has no free batch axis"
    batch_shapes = {name: (ROWS, *shape) for name, shape in row_shapes.items()}
    draft, _ = read(model, with_stand_ins(model.proto()), batch_shapes)
    own_bits = 1 << np.arange(ROWS, dtype=np.uint8)

    def rows_of(shape: tuple[int, ...]) -> Array:
        return np.broadcast_to(own_bits.reshape(-1, *[1] * (len(shape) - 1)), shape)

    known = {value: rows_of(static_shape(value) or ()) for value in draft.inputs}
    last_use = {value: node for node in draft.nodes for value in node.inputs}
    culprit = ""
    for node in draft.nodes:
        shapes = [static_shape(value) for value in node.outputs]
        if None in shapes or "refusal" in node.meta or subgraphs(node):
            unknown = f"the effect of {named(node)} on a batch can't be worked out"
            return "" if trusting and not culprit else unknown
        masks = [
            known[value]
            if value in known
            else np.broadcast_to(np.uint8(0), static_shape(value) or ())
            for value in node.inputs
        ]
        results = _outputs(node, masks)
        for value, shape, mask in zip(node.outputs, shapes, results, strict=False):
            known[value] = np.broadcast_to(np.asarray(mask, np.uint8), shape or ())
            if not culprit and (np.bitwise_count(mask) > 1).any():
                if trusting and node.op_type not in _RULES:
                    return ""
                culprit = named(node)
        for value in filter(None, node.inputs):
            if last_use[value] is node and value not in draft.outputs.values():
                known.pop(value, None)
    for name, value in draft.outputs.items():
        shape = static_shape(value) or ()
        if shape[:1] != (ROWS,):
            return f"output {name!r} doesn't have a row for each row of the inputs"
        if value in known and (known[value] & ~rows_of(shape)).any():
            return f"{culprit or 'the model'} may mix the rows of a batch"
    return ""
