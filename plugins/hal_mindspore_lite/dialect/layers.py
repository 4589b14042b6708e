"""Convolutions, pools, matrix products, normalisations and resizing."""

import math

import numpy as np
import onnx_ir as ir

from hal.plugin import Array, cpu_features
from hal.plugin.graph import attribute, constant, static_shape
from hal.plugin.graph import operand as optional
from hal_mindspore_lite.dialect.arithmetic import sqrt
from hal_mindspore_lite.dialect.operands import axis_of, dims, fixed, listed, operand, rank
from hal_mindspore_lite.dialect.table import FLOATS, constants, operator, unless
from hal_mindspore_lite.dialect.writer import INT32_RANGE, Operand, Writer

_LARGEST_HALF = float(np.finfo(np.float16).max)
_DEPTH_OF_A_BLOCK, _VECTOR = 1024, 16
_HARMLESS_BUFFER = 1 << 26
_WINDOW = ("dilations", "group", "output_padding", "strides")
_TWO_AXES = unless(lambda node: rank(operand(node)) == 4, "it has only 2-D kernels")
_EXPLICIT_PADS = unless(
    lambda node: (
        attribute(node, "auto_pad", "NOTSET") in ("NOTSET", "VALID")
        and not attribute(node, "output_shape", None)
        and min(attribute(node, "pads", None) or [0]) >= 0
    ),
    "its padding must be spelt out, and not negative",
)
_ONE_OUTPUT = unless(lambda node: len(node.outputs) == 1, "it gives one output")


def _padded(w: Writer, image: Operand, pads: list[int]) -> str:
    """The copy keeps the converter from handing the padding back to the next layer."""
    return w.copy(w.op("Pad", image, [0, 0, *pads[:2], 0, 0, *pads[2:]], 0.0, mode="constant"))


def _kernel_can_pad(node: ir.Node, kernel: list[int]) -> bool:
    """The sliding-window kernels skip a window that holds only padding, and write out of bounds
    if the padding on one side spans more strides than the output has items."""
    pads, strides, dilations = (attribute(node, name) for name in ("pads", "strides", "dilations"))
    sizes, counts = dims(operand(node))[2:], dims(node.outputs[0])[2:]
    for axis, dilation in enumerate(dilations):
        widest = max(pads[axis::2])
        misses = widest > (kernel[axis] - 1) * dilation or (sizes[axis] or 1) < dilation
        if (widest and misses) or widest > (counts[axis] or 1) * strides[axis]:
            return False
    return True


def _whole_vector_filters(node: ir.Node) -> Array | None:
    """Which filter each channel should have, if the last of each group has to be repeated.

    With AVX-512, the kernel pads other counts in a buffer that it makes too large by a factor of
    the width. That exhausts the memory, or overflows 32 bits and so leaves the buffer too small.
    """
    filters, depth, *kernel = static_shape(operand(node, 1)) or ()
    groups = attribute(node, "group", 1)
    each, extra = filters // groups, -(filters // groups) % _VECTOR
    has_own_kernel = kernel == [1, 1] or (groups > 1 and depth == 1)
    if node.op_type != "Conv" or not extra or has_own_kernel or "avx512f" not in cpu_features():
        return None
    batch, _, height, width = (size or math.inf for size in dims(node.outputs[0]))
    if batch * height * width * width * (each + extra) <= _HARMLESS_BUFFER:
        return None
    return np.pad(np.arange(filters).reshape(groups, each), [(0, 0), (0, extra)], "edge").ravel()


def _picked(w: Writer, value: ir.Value, filters: Array) -> Operand:
    array = constant(value)
    return w.op("Gather", value, filters, axis=0) if array is None else array[filters]


def _ungrouped(node: ir.Node) -> bool:
    return bool(attribute(node, "group", 1) == 1)


_FIXED_WEIGHTS = unless(
    lambda node: static_shape(operand(node, 1)), "its weights need a fixed shape"
)


@operator(
    "Conv",
    FLOATS,
    _TWO_AXES,
    _EXPLICIT_PADS,
    _FIXED_WEIGHTS,
    unless(
        lambda node: _ungrouped(node) or fixed(node, 1) is not None, "groups need constant weights"
    ),
)
@operator(
    "ConvTranspose",
    FLOATS,
    _TWO_AXES,
    _EXPLICIT_PADS,
    constants(1),
    unless(_ungrouped, "it has no kernel for groups"),
    unless(lambda node: attribute(node, "dilations") == [1, 1], "it has no kernel for dilations"),
)
def _convolution(w: Writer, node: ir.Node) -> str:
    x, weights, bias = w.name(operand(node)), operand(node, 1), optional(node, 2)
    kernel, pads = list(static_shape(weights) or ())[2:], attribute(node, "pads")
    if node.op_type == "Conv" and not _kernel_can_pad(node, kernel):
        x, pads = _padded(w, x, pads), [0] * 4
    operands: list[Operand] = [x, weights]
    if fixed(node, 1) is not None and fixed(node, 2) is not None:
        operands, bias = [*operands, bias], None
    if (filters := _whole_vector_filters(node)) is not None:
        operands[1:] = [_picked(w, operand(node, at), filters) for at in range(1, len(operands))]
    cropped = None
    if node.op_type == "ConvTranspose" and dims(weights)[:2] == [1, 1] and any(pads):
        cropped, pads = pads, [0] * 4  # With one channel, it has such a kernel too.
    window = {name: attribute(node, name) for name in _WINDOW if name in node.attributes}
    image = w.op(node.op_type, *operands, kernel_shape=kernel, pads=pads, **window)
    if filters is not None:
        image = w.op("Gather", image, np.unique(filters, return_index=True)[1], axis=1)
    if cropped:
        ends = [-pad or INT32_RANGE.max for pad in cropped[2:]]
        image = w.op("Slice", w.copy(image), cropped[:2], ends, [2, 3], [1, 1])
    return image if bias is None else w.op("Add", image, w.op("Reshape", bias, [1, -1, 1, 1]))


def _pool_pads(node: ir.Node) -> list[int] | None:
    """With `ceil_mode` turned into more padding, since the kernels round in a way of their own."""
    pads: list[int] = attribute(node, "pads")
    if not attribute(node, "ceil_mode", 0):
        return pads
    kernel, strides = attribute(node, "kernel_shape"), attribute(node, "strides")
    for axis in range(2):
        size, count = dims(operand(node))[2 + axis], dims(node.outputs[0])[2 + axis]
        if size is None or count is None:
            return None
        pads[2 + axis] = max(0, (count - 1) * strides[axis] + kernel[axis] - size - pads[axis])
    return pads


def _pooled(w: Writer, node: ir.Node, image: str) -> str:
    """The kernels skip NaN, and cut their results to finite numbers."""
    x = operand(node)
    if "Max" in node.op_type and w.hazards.range_of(x).low == -np.inf and not x.is_graph_input():
        w.hazards.require(x, node)  # Minus infinity may be padding, which does no harm.
        w.bound(image, w.hazards.FINITE / 2, f"node {node.name!r} can't give an infinity")
    else:
        w.hazards.require(x, node, w.hazards.FINITE)
    return image


def _pool_refusal(node: ir.Node) -> str | None:
    pads = _pool_pads(node)
    if pads is None:
        return "ceil_mode needs fixed sizes"
    if attribute(node, "dilations") != [1, 1]:
        return "it has no dilated pooling"
    if np.greater_equal(pads, attribute(node, "kernel_shape") * 2).any():
        return "it has no windows that hold only padding"
    return None


@operator("AveragePool MaxPool", FLOATS, _TWO_AXES, _EXPLICIT_PADS, _ONE_OUTPUT, _pool_refusal)
def _pool(w: Writer, node: ir.Node) -> str:
    image, pads = w.name(operand(node)), _pool_pads(node) or []
    if attribute(node, "count_include_pad", 0) and any(counted := attribute(node, "pads")):
        # The converter ignores it, so those zeros become part of the image.
        image = _padded(w, image, counted)
        pads = [max(0, pad - done) for pad, done in zip(pads, counted, strict=True)]
    window = {name: attribute(node, name) for name in ("kernel_shape", "strides")}
    return _pooled(w, node, w.op(node.op_type, image, pads=pads, **window))


@operator("GlobalAveragePool GlobalMaxPool", FLOATS, _TWO_AXES)
def _global_pool(w: Writer, node: ir.Node) -> str:
    return _pooled(w, node, w.op(node.op_type, operand(node)))


def _in_whole_vectors(w: Writer, left: Operand, right: ir.Value, last: int) -> str:
    """With AVX-512, the kernel sums a deep product in blocks, and reloads the partial sums without
    a mask. That reads past the end of the result unless its rows are whole vectors."""
    depth, columns = (size or 1 for size in dims(right)[-2:])
    if depth <= _DEPTH_OF_A_BLOCK or columns == 1 or not (extra := -columns % _VECTOR):
        return w.op("MatMul", left, right)
    pads = [0] * (2 * rank(right) - 1) + [extra]
    padded: Operand
    if (array := constant(right)) is None:
        padded = w.op("Pad", right, pads, 0.0, mode="constant")
    else:
        padded = np.pad(array, np.reshape(pads, (2, -1)).T)
    return w.op("Slice", w.op("MatMul", left, padded), [0], [columns], [last], [1])


@operator("MatMul", FLOATS)
def _matmul(w: Writer, node: ir.Node) -> str:
    """The kernel gives zeros for a vector, so one is made a matrix."""
    a, b = operand(node), operand(node, 1)
    left = a if rank(a) > 1 else w.op("Unsqueeze", a, axes=[0])
    last = max(2, rank(a), rank(b)) - 1
    if rank(b) > 1:
        product = _in_whole_vectors(w, left, b, last)
    else:
        product = w.op("MatMul", left, w.op("Unsqueeze", b, axes=[1]))
    added = [axis for axis, side in ((last - 1, a), (last, b)) if rank(side) == 1]
    return w.op("Squeeze", product, axes=added) if added else product


@operator(
    "BatchNormalization",
    FLOATS,
    constants(1, 2, 3, 4),
    unless(lambda node: not attribute(node, "training_mode", 0), "it ignores training_mode"),
    _TWO_AXES,
)
def _batch_normalization(w: Writer, node: ir.Node) -> str:
    return w.op(node.op_type, *node.inputs, epsilon=float(attribute(node, "epsilon", 1e-5)))


@operator("LayerNormalization", FLOATS)
def _layer_normalization(w: Writer, node: ir.Node) -> list[str]:
    """Its own kernel skips rows when a tensor is small for the thread count."""
    x, bias = operand(node), optional(node, 2)
    axes = list(range(axis_of(node, -1), rank(x)))
    mean = w.op("ReduceMean", x, axes=axes, keepdims=1)
    centred = w.op("Sub", x, mean)
    variance = w.op("ReduceMean", w.op("Mul", centred, centred), axes=axes, keepdims=1)
    if w.fp16:  # Dividing by an overflow would give zeros.
        w.bound(variance, _LARGEST_HALF, f"node {node.name!r} overflows fp16: run it in fp32")
    deviation = sqrt(w, w.op("Add", variance, float(attribute(node, "epsilon", 1e-5))))
    inverse = w.op("Div", 1.0, deviation)
    result = w.op("Mul", w.op("Mul", centred, inverse), operand(node, 1))
    return [result if bias is None else w.op("Add", result, bias), mean, inverse]


def _scales(node: ir.Node) -> list[float]:
    """The factor for each axis, or nothing if one is unknown."""
    if (
        attribute(node, "axes", None)
        or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch"
    ):
        return []
    pairs = list(zip(listed(node, 3), dims(operand(node)), strict=False))
    return listed(node, 2) or [new / old for new, old in pairs if old]


def _resize_form(node: ir.Node) -> dict[str, str]:
    defaults = {
        "mode": "nearest",
        "coordinate_transformation_mode": "half_pixel",
        "nearest_mode": "round_prefer_floor",
    }
    return {name: attribute(node, name, default) for name, default in defaults.items()}


def _resize_has_kernel(node: ir.Node) -> bool:
    scales, (mode, coordinates, rounding) = _scales(node), _resize_form(node).values()
    if rank(operand(node)) != 4 or len(scales) != 4 or scales[:2] != [1, 1]:
        return False
    if not all(float(scale).is_integer() for scale in scales):
        return False
    if mode == "nearest":
        return (coordinates, rounding) == ("asymmetric", "floor")
    return mode == "linear" and coordinates in ("half_pixel", "asymmetric", "align_corners")


@operator(
    "Resize",
    FLOATS,
    constants(2, 3),
    unless(_resize_has_kernel, "it is right only for plain enlargements of an image"),
)
def _resize(w: Writer, node: ir.Node) -> str:
    scales = np.array(_scales(node), np.float32)
    return w.op("Resize", operand(node), None, scales, **_resize_form(node))
