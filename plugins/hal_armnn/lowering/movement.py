"""Moving elements along one axis. Arm NN sees each tensor folded to [before, axis, after]."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from hal.plugin import Array
from hal_armnn.lowering.tensor import (
    Operand,
    Refused,
    Shape,
    Tensor,
    apply,
    cast,
    inverse,
    tensor,
)
from hal_armnn.plan import EXACT


def fold(
    x: Tensor, axis: int, order: Shape | None = None
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """A view of three axes with `axis` in the middle, and the way back for a result like it."""
    order = x.order if order is None else order
    stored, at = x.transpose(order), order.index(range(x.rank)[axis])
    before, after, back = stored.shape[:at], stored.shape[at + 1 :], inverse(order)

    def unfold(y: Tensor) -> Tensor:
        return y.reshape(*before, y.shape[1], *after).transpose(back)

    return stored.reshape(math.prod(before), x.shape[axis], math.prod(after)), unfold


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis:][1:])


def gather(x: Tensor, axis: int, indices: Tensor | Array) -> Tensor:
    """Along an axis, with the indices flattened. They mustn't be negative."""
    if not isinstance(indices, Tensor):
        flat = indices.reshape(-1)
        if not 0 <= flat.min(initial=0) <= flat.max(initial=0) < x.shape[axis]:
            raise Refused(f"an index is out of range for an axis of {x.shape[axis]}")
        if x.values is not None and flat.size <= x.shape[axis]:
            return tensor(x.values.take(flat, axis))
        if flat.size and (np.diff(flat) == 1).all():
            return section(x, axis, int(flat[0]), flat.size)
        whole = Tensor(flat.astype(np.int32), flat.shape, (0,))
    elif x.shape[axis] > EXACT:
        raise Refused(f"Arm NN can't compute an index into {x.shape[axis]} elements exactly")
    else:
        whole = cast(indices.reshape(-1), "int32")
    folded, unfold = fold(x, axis)
    return unfold(apply("Gather", [folded, whole], resized(folded.shape, 1, whole.size), Axis=1))


def section(x: Tensor, axis: int, start: int, size: int) -> Tensor:
    if size == x.shape[axis]:
        return x
    if x.values is not None:
        return tensor(x.values.take(range(start, start + size), axis))
    if not 0 <= start <= start + size <= x.shape[axis]:
        raise ValueError(f"an axis of {x.shape[axis]} has no {size} elements from {start} on")
    folded, unfold = fold(x, axis)
    shape = resized(folded.shape, 1, size)
    return unfold(apply("Slice", [folded], shape, Begin=[0, start, 0], Size=shape))


def split(x: Tensor, axis: int, parts: int) -> list[Tensor]:
    size = x.shape[axis] // parts
    return [section(x, axis, part * size, size) for part in range(parts)]


def flip(x: Tensor, axis: int) -> Tensor:
    return gather(x, axis, np.arange(x.shape[axis])[::-1])


def pad(x: Tensor, axis: int, before: int, after: int, value: float = 0) -> Tensor:
    """A negative amount crops."""
    size, added = before + x.shape[axis] + after, (max(before, 0), max(after, 0))
    if any(added):
        folded, unfold = fold(x, axis)
        shape = resized(folded.shape, 1, x.shape[axis] + sum(added))
        amounts = [(0, 0), added, (0, 0)]
        x = unfold(apply("Pad", [folded], shape, PadList=amounts, PadValue=float(value)))
    return section(x, axis, max(-before, 0), size)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part for part in parts if part.size] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if len({resized(part.shape, axis, 1) for part in parts}) > 1:
        raise ValueError("the shapes to be joined differ")
    order = max(parts, key=lambda part: (part.values is None, part.size)).order
    folded, unfolds = zip(*(fold(part, axis, order) for part in parts), strict=True)
    shapes = [part.shape for part in folded]
    shape = resized(shapes[0], 1, sum(shape[1] for shape in shapes))
    return unfolds[0](apply("Concat", folded, shape, Shapes=shapes, Axis=1))  # type: ignore[no-any-return]


def broadcast(value: Operand, shape: Shape) -> Tensor:
    x = tensor(value).with_rank(len(shape))
    for axis, size in enumerate(shape):
        if x.shape[axis] != size:
            x = x * np.ones(resized((1,) * len(shape), axis, size))
    return x


def select(condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    """Gathered, not blended by arithmetic, which would leak a NaN or infinity from either side."""
    yes, no = tensor(if_true), tensor(if_false)
    if (count := no.size + yes.size) > EXACT:
        raise Refused(f"Arm NN can't compute an index into {count} elements exactly")
    places = np.arange(count, dtype=np.int32)
    of_no, of_yes = places[: no.size].reshape(no.shape), places[no.size :].reshape(yes.shape)
    chosen = condition * of_yes + (1 - condition) * of_no
    both = concatenate([no.reshape(-1), yes.reshape(-1)], 0)
    return gather(both, 0, chosen).reshape(*chosen.shape)
