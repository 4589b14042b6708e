"""Operators that pick elements by indices, which may be computed during the run."""

import math

import numpy as np

from hal_armnn.lowering import arithmetic, movement
from hal_armnn.lowering.node import Lowering, Node
from hal_armnn.lowering.tensor import Tensor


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


def _gather_elements(node: Node) -> Tensor:
    x, axis, indices = node.input(), node.axis(), node.input(1)
    window = tuple(slice(size) for size in movement.resized(indices.shape, axis, 1))
    steps = _from_the_start(node, indices, x.shape[axis]) * math.prod(x.shape[axis + 1 :])
    return movement.take(x, steps + movement.positions(x.shape)[window])


LOWERINGS: dict[str, Lowering] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
}
