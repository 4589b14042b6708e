"""Operators that rearrange elements, or pick them by indices."""

import numpy as np

from hal_armnn.lowering import arithmetic, movement
from hal_armnn.lowering.node import Lowering, Node
from hal_armnn.lowering.tensor import Refused, Tensor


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
        x = movement.gather(x, axis, np.tile(np.arange(x.shape[axis]), repeats))
    return x


def _slice(node: Node) -> Tensor:
    x, starts, ends = node.input(), node.constant(1, "starts"), node.constant(2, "ends")
    axes = node.constant(3, "axes", range(len(starts)))
    steps = node.constant(4, "steps", [1] * len(starts))
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        size = x.shape[axis]
        # Going backwards from before the first element, ONNX starts at it and Python gives none.
        x = movement.gather(x, axis, np.arange(size)[max(start, -size) : end : step])
    return x


def _pad(node: Node) -> Tensor:
    x, amounts, value = node.input(), node.constant(1, "pads"), node.input(2, default=0).values
    if value is None or node.attribute("mode") != "constant":
        raise Refused("Arm NN pads only with a constant")
    axes = node.constant(3, "axes", range(x.rank))
    for axis, before, after in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        x = movement.pad(x, axis, before, after, value.item())
    return x


def _from_the_start(node: Node, indices: Tensor, size: int) -> Tensor:
    """Indices into an axis, with the negative ones counted from its end."""
    # Whatever comes in, the result is in range, so CpuAcc never reads out of bounds.
    safe = arithmetic.clip(arithmetic.modulo(indices, size), 0, size - 1)
    return node.require(safe, indices, -size, size - 1, f"has an index outside its {size} elements")


def _gather(node: Node) -> Tensor:
    x, axis = node.input(), node.axis()
    size, indices = x.shape[axis], node.input(1)
    if (known := node.known(1)) is not None:
        picked = movement.gather(x, axis, np.where(known < 0, known + size, known))
    else:
        picked = movement.gather(x, axis, _from_the_start(node, indices, size))
    return picked.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


LOWERINGS: dict[str, Lowering] = {
    "Concat": lambda node: movement.concatenate(node.inputs(), node.axis()),
    "Expand": _expand,
    "Flatten": _reshape,
    "Gather": _gather,
    "Identity": Node.input,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": _reshape,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _reshape,
}
