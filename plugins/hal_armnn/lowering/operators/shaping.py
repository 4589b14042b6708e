"""Operators that rearrange elements in a way that is known before the run."""

import numpy as np

from hal_armnn.lowering import movement
from hal_armnn.lowering.movement import gather
from hal_armnn.lowering.node import Lowering, Node
from hal_armnn.lowering.tensor import Tensor


def _reshape(node: Node) -> Tensor:
    node.constant(1, "shape or axes")  # The model may declare a shape that they don't give.
    return node.input().reshape(*node.shape)


def _transpose(node: Node) -> Tensor:
    x = node.input()
    return x.transpose(node.attribute("perm") or reversed(range(x.rank)))


def _expand(node: Node) -> Tensor:
    x = node.input()
    return movement.broadcast(x, np.broadcast_shapes(x.shape, tuple(node.constant(1, "shape"))))


def _tile(node: Node) -> Tensor:
    x = node.input()
    for axis, repeats in enumerate(node.constant(1, "repeats")):
        x = gather(x, axis, np.tile(np.arange(x.shape[axis]), repeats))
    return x


def _slice(node: Node) -> Tensor:
    x, starts, ends = node.input(), node.constant(1, "starts"), node.constant(2, "ends")
    axes = node.constant(3, "axes", range(len(starts)))
    steps = node.constant(4, "steps", [1] * len(starts))
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        size = x.shape[axis]
        # Going backwards from before the first element, ONNX starts at it and Python gives none.
        x = gather(x, axis, np.arange(size)[max(start, -size) : end : step])
    return x


def _pad(node: Node) -> Tensor:
    x, amounts, mode = node.input(), node.constant(1, "pads"), node.attribute("mode", "constant")
    axes = node.constant(3, "axes", range(x.rank))
    value = node.input(2, default=0)
    for axis, before, after in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        if mode == "constant" and value.values is not None:
            x = movement.pad(x, axis, before, after, value.values.item())
            continue
        x = movement.pad(x, axis, min(before, 0), min(after, 0))
        places, added = np.arange(x.shape[axis]), (max(before, 0), max(after, 0))
        if mode != "constant":
            x = gather(x, axis, np.pad(places, added, mode))
        elif any(added):
            filler = movement.broadcast(value.reshape(), movement.resized(x.shape, axis, 1))
            x = movement.concatenate([x, filler], axis)
            x = gather(x, axis, np.pad(places, added, constant_values=places.size))
    return x


LOWERINGS: dict[str, Lowering] = {
    "Concat": lambda node: movement.concatenate(node.inputs(), node.axis()),
    "Expand": _expand,
    "Flatten": _reshape,
    "Identity": Node.input,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": _reshape,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _reshape,
}
