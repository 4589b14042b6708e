"""Rewrites around convolutions, into the forms that runtimes have their best kernels for."""

from typing import Any

import numpy as np

from hal.graph.nodes import attribute, attributes, constant, dimensions, integers, operand
from hal.graph.optimizations.edits import add_constant, insert, only_reader, replace

_MAX_CHANNELS = 16
"""Up to this many outputs fill one or two vectors, so the zeros in a dense layer cost nothing."""


def mean_as_pooling(node: Any) -> bool:
    """A ReduceMean over an image is a GlobalAveragePool, which takes any layout, and int8."""
    axes = attribute(node, "axes") or integers(operand(node, 1)) or ()
    image = node.inputs[0]
    if len(dimensions(image) or ()) != 4 or not (image.dtype and image.dtype.name == "FLOAT"):
        return False
    if sorted(axis % 4 for axis in axes) != [2, 3] or not attribute(node, "keepdims", 1):
        return False
    replace(node.outputs[0], insert(node, "GlobalAveragePool", image))
    return True


def fold_bias(node: Any) -> bool:
    """A constant that is added to each channel of a ConvTranspose becomes its bias."""
    add, weights = only_reader(node.outputs[0], "Add"), constant(node.inputs[1])
    if not add or weights is None or operand(node, 2) or (bias := constant(add.inputs[1])) is None:
        return False
    channels = weights.shape[1] * attribute(node, "group", 1)
    if bias.shape != (1, channels, *[1] * (weights.ndim - 2)):
        return False
    node.resize_inputs(3)
    node.replace_input_with(2, add_constant(node.graph, np.ravel(bias)))
    replace(add.outputs[0], node.outputs[0])
    return True


def as_sub_pixel_convolution(node: Any) -> bool:
    """A ConvTranspose is a Conv with channels for each phase of its stride, then interleaved."""
    weights, bias = constant(node.inputs[1]), constant(operand(node, 2))
    if weights is None or (operand(node, 2) and bias is None):
        return False
    (inputs, outputs, *kernel), rank = weights.shape, weights.ndim - 2
    stride, *others = attribute(node, "strides", [1] * rank)
    plain = {"group": 1, "auto_pad": "NOTSET", "output_shape": None}
    plain |= {"dilations": [1] * rank, "output_padding": [0] * rank}
    if any(attribute(node, name, default) != default for name, default in plain.items()):
        return False
    pads = attribute(node, "pads", [0] * 2 * rank)
    if stride == 1 or others not in ([], [stride]) or any(size % stride for size in kernel):
        return False
    if min(pads) < 0 or node.graph.opset_imports[""] < 13 or weights.dtype != np.float32:
        return False
    taps = [size // stride for size in kernel]
    split = weights.reshape(inputs, outputs, *(size for tap in taps for size in (tap, stride)))
    tap_axes, phase_axes = range(2, split.ndim, 2), range(3, split.ndim, 2)
    phases = np.flip(split, tuple(tap_axes)).transpose(*phase_axes, 1, 0, *tap_axes)
    biases = [] if bias is None else [np.tile(bias, stride**rank)]
    operands = (node.inputs[0], phases.reshape(-1, inputs, *taps), *biases)
    result = insert(node, "Conv", *operands, pads=[tap - 1 for tap in taps] * 2)
    if rank == 2:
        result = insert(node, "DepthToSpace", result, blocksize=stride)
    else:  # With channels last it is only a Reshape, and int8 convolutions are in that layout.
        result = insert(node, "Transpose", result, perm=[0, 2, 1])
        result = insert(node, "Reshape", result, np.array([0, -1, outputs]))
        result = insert(node, "Transpose", result, perm=[0, 2, 1])
    if any(pads):
        ends = np.array([-pad or 2**63 - 1 for pad in pads[rank:]])
        result = insert(node, "Slice", result, np.array(pads[:rank]), ends, np.arange(2, 2 + rank))
    replace(node.outputs[0], result)
    return True


def delay_depth_to_space(node: Any) -> bool:
    """Work on single pixels goes before the shuffle, where it fuses with the layer before."""
    reader = only_reader(node.outputs[0], "Conv", "LeakyRelu", "Relu", "Sigmoid", "Tanh")
    if not reader or attribute(node, "mode", "DCR") != "DCR":
        return False
    size = attribute(node, "blocksize")
    if reader.op_type != "Conv":
        result = insert(reader, reader.op_type, node.inputs[0], **attributes(reader))
    else:
        parameters: Any = [constant(value) for value in reader.inputs[1:] if value]
        weights, *bias = parameters
        shuffle = only_reader(reader.outputs[0], "DepthToSpace")
        if any(each is None for each in parameters) or not shuffle or not _is_pointwise(reader):
            return False
        inner = attribute(shuffle, "blocksize")
        if attribute(shuffle, "mode", "DCR") != "DCR" or len(weights) * size**2 > _MAX_CHANNELS:
            return False
        # One dense layer for all the phases, in the order that a single shuffle wants them.
        order = np.arange(len(weights) * size**2).reshape(size, size, inner, inner, -1)
        order = order.transpose(0, 2, 1, 3, 4).ravel()
        dense = np.kron(np.eye(size**2, dtype=weights.dtype), weights[:, :, 0, 0])[order]
        biases = [np.tile(each, size**2)[order] for each in bias]
        result = insert(reader, "Conv", node.inputs[0], dense[:, :, None, None], *biases)
        reader, size = shuffle, size * inner
    replace(reader.outputs[0], insert(reader, "DepthToSpace", result, blocksize=size))
    return True


def _is_pointwise(node: Any) -> bool:
    plain = {"group": 1, "strides": [1, 1], "pads": [0] * 4}
    unchanged = all(attribute(node, name, default) == default for name, default in plain.items())
    return unchanged and node.inputs[1].shape[2:] == (1, 1)
