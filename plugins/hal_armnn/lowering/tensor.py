"""Tensors that record Arm NN layers as they are computed with, much as NumPy arrays would be.

Every value is held as float32, integers and truth values too. That is the one type that all of
Arm NN's layers take, and CpuRef computes integers through it in any case.

Reshaping and transposing only change how a tensor is viewed. A layer is added when something
needs the elements in another order, so a run of convolutions stays in NHWC throughout.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from hal.plugin import Array
from hal_armnn.plan import Range, Record

Shape = tuple[int, ...]
Operand: TypeAlias = "Tensor | Array | float"

MAX_RANK = 4  # Of most layers. Tensors of any rank are folded to fit.

next_serial = itertools.count().__next__


class Refused(Exception):
    """Arm NN can't be trusted with the node that is being lowered."""


@dataclass(eq=False)
class Layer:
    kind: str
    """As in `INetwork.Add<kind>Layer`."""
    inputs: Sequence[Layer]
    shape: Shape
    fields: Record = field(default_factory=dict)
    """Of the layer's descriptor, without `m_`. A string names one of pyarmnn's constants."""
    dtype: str = "float32"
    values: Array | None = None
    guards: list[tuple[Layer, Range]] = field(default_factory=list)
    """What must be checked on each run if this layer is used."""
    serial: int = field(default_factory=next_serial)
    """Larger than that of any of its inputs."""


def inverse(permutation: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def port_shape(shape: Shape) -> Shape:
    """One that Arm NN can copy in or out. On CpuAcc, its check of a long vector overflows."""
    size = math.prod(shape)
    return (1, size) if len(shape) > MAX_RANK or (len(shape) == 1 and size >= 2**15) else shape


def long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


@dataclass(frozen=True, eq=False)
class Tensor:
    source: Layer | Array
    """An array is a constant, and always has the tensor's own shape."""
    shape: Shape
    order: Shape
    """The axes as they lie in memory, outermost first."""

    __array_ufunc__ = None  # So that `array * tensor` comes here too.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def values(self) -> Array | None:
        return None if isinstance(self.source, Layer) else self.source

    def transpose(self, axes: Iterable[int]) -> Tensor:
        axes = tuple(axes)
        if self.values is not None:
            return tensor(self.values.transpose(axes))
        shape = tuple(self.shape[axis] for axis in axes)
        return Tensor(self.source, shape, tuple(map(axes.index, self.order)))

    def move_axis(self, source: int, destination: int) -> Tensor:
        axes = list(range(self.rank))
        axes.insert(destination % self.rank, axes.pop(source))
        return self.transpose(axes)

    def reshape(self, *sizes: int) -> Tensor:
        shape = np.broadcast_to(0, self.size).reshape(sizes).shape  # Checks it, and fills in -1.
        if self.values is not None:
            return tensor(self.values.reshape(shape))
        old, new = long_axes(self.shape), long_axes(shape)
        if [self.shape[axis] for axis in old] != [shape[axis] for axis in new]:
            return Tensor(self._row_major(), shape, tuple(range(len(shape))))
        moved = iter([new[old.index(axis)] for axis in self.order if axis in old])
        order = tuple(next(moved) if axis in new else axis for axis in range(len(shape)))
        return Tensor(self.source, shape, order)

    def with_rank(self, rank: int) -> Tensor:
        return self if rank == self.rank else self.reshape(*[1] * (rank - self.rank), *self.shape)

    def _row_major(self) -> Layer:
        """A layer, of whatever shape, that has the elements in this tensor's order."""
        assert isinstance(self.source, Layer)
        layer, wanted = self.source, long_axes(self.shape)
        runs: list[list[int]] = []  # Axes that stay side by side move as one.
        for axis in (axis for axis in self.order if axis in wanted):
            if runs and wanted.index(axis) == wanted.index(runs[-1][-1]) + 1:
                runs[-1].append(axis)
            else:
                runs.append([axis])
        sizes = [math.prod(self.shape[axis] for axis in run) for run in runs]
        axes = list(inverse([run[0] for run in runs]))
        if len(runs) <= MAX_RANK:
            return layer if len(runs) < 2 else _transposed(layer, sizes, axes)
        left = list(range(len(runs)))
        for axis in axes[:-1]:  # Bring the axes to the front, one at a time.
            rest, at = [sizes[other] for other in left], left.index(axis)
            folded = [self.size // math.prod(rest), math.prod(rest[:at]), rest[at]]
            if at:
                layer = _transposed(layer, [*folded, math.prod(rest[at + 1 :])], [0, 2, 1, 3])
            left.remove(axis)
        return layer

    def layer(self) -> Layer:
        """A layer with exactly this shape and order. A scalar has the shape [1]."""
        if not 0 < self.size < 2**30:  # Arm NN counts a tensor's bytes in 32 bits.
            raise Refused(f"Arm NN can't hold a tensor of {self.size} elements")
        shape = self.shape or (1,)
        if self.values is not None:
            return Layer("Constant", [], shape, dtype=self.values.dtype.name, values=self.values)
        return _reshaped(self._row_major(), shape)

    def held(self) -> Layer:
        """The layer that holds the elements, in whatever shape and order."""
        return self.source if isinstance(self.source, Layer) else self.reshape(-1).layer()

    def guarded(self, watched: Tensor, rule: Range) -> Tensor:
        """This tensor, on condition that `watched` keeps to the rule on each run."""
        layer = self.held()
        seen = layer if watched is self else watched.held()
        layer.guards.append((_reshaped(seen, port_shape(seen.shape)), rule))
        return Tensor(layer, self.shape, self.order)

    def __neg__(self) -> Tensor:
        return self * -1

    def __add__(self, other: Operand) -> Tensor:
        return binary("Add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return binary("Sub", self, other)

    def __mul__(self, other: Operand) -> Tensor:
        return binary("Mul", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return binary("Div", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return binary("Sub", other, self)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return binary("Div", other, self)

    __radd__, __rmul__ = __add__, __mul__


def _reshaped(layer: Layer, sizes: Sequence[int]) -> Layer:
    shape = tuple(sizes)
    if layer.shape == shape:
        return layer
    return Layer("Reshape", [layer], shape, {"TargetShape": shape}, layer.dtype)


def _transposed(layer: Layer, sizes: Sequence[int], axes: Sequence[int]) -> Layer:
    shape = tuple(sizes[axis] for axis in axes)
    return Layer("Transpose", [_reshaped(layer, sizes)], shape, {"DimMappings": axes}, layer.dtype)


def tensor(value: Operand) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value, np.float32)
    return Tensor(array, array.shape, tuple(range(array.ndim)))


def apply(
    kind: str, inputs: Sequence[Tensor], shape: Sequence[int], dtype: str = "float32", **fields: Any
) -> Tensor:
    """Add one layer."""
    layer = Layer(kind, [x.layer() for x in inputs], tuple(shape) or (1,), fields, dtype)
    return Tensor(layer, tuple(shape), tuple(range(len(shape))))


def unary(kind: str, x: Tensor, dtype: str = "float32", **fields: Any) -> Tensor:
    """Add a layer that acts on each element alone, and so doesn't mind their order."""
    held = x.held()
    return Tensor(Layer(kind, [held], held.shape, fields, dtype), x.shape, x.order)


def cast(x: Tensor, dtype: str) -> Tensor:
    if x.values is not None:
        return Tensor(x.values.astype(dtype), x.shape, x.order)
    return unary("Cast", x, dtype)


_ON_CONSTANTS: dict[str, Callable[[Array, Array], Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
}


def aligned(*operands: Operand) -> tuple[list[Tensor], Shape, Shape]:
    """Views of one rank, transposed so that the largest needn't move.

    Also gives the shape that they broadcast to, and the axes that transpose a result back.
    """
    tensors = [tensor(operand) for operand in operands]
    tensors = [x.with_rank(max(x.rank for x in tensors)) for x in tensors]
    order = max(tensors, key=lambda x: (x.values is None, x.size)).order
    tensors = [x.transpose(order) for x in tensors]
    return tensors, np.broadcast_shapes(*(x.shape for x in tensors)), inverse(order)


def binary(operation: str, left: Operand, right: Operand) -> Tensor:
    (a, b), shape, back = aligned(left, right)
    if a.values is not None and b.values is not None and operation in _ON_CONSTANTS:
        with np.errstate(all="ignore"):
            return tensor(_ON_CONSTANTS[operation](a.values, b.values)).transpose(back)
    if len(shape) > MAX_RANK:  # Merge neighbouring axes that broadcast alike.
        alike = itertools.groupby(long_axes(shape), lambda i: (a.shape[i] > 1, b.shape[i] > 1))
        runs = [list(run) for _, run in alike]
        a, b = (x.reshape(*(math.prod(x.shape[i] for i in run) for run in runs)) for x in (a, b))
        if len(runs) > MAX_RANK + 1:
            raise Refused(f"it broadcasts along more axes than Arm NN has: {list(shape)}")
    merged = np.broadcast_shapes(a.shape, b.shape)
    result = apply("ElementwiseBinary", [a, b], merged, Operation=f"BinaryOperation_{operation}")
    return (result if merged == shape else result.reshape(*shape)).transpose(back)
