"""An ONNX node as an operator's lowering sees it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import Array
from hal.plugin.graph import attribute, constant, origin, static_shape
from hal_armnn import plan
from hal_armnn.lowering import arithmetic
from hal_armnn.lowering.tensor import Refused, Shape, Tensor, apply, cast, tensor
from hal_armnn.plan import EXACT, INEXACT

Lowering = Callable[["Node"], Tensor | Sequence[Tensor]]

_HELD_TYPES = {"float32", "float16", "bool"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def dtype_of(value: ir.Value) -> np.dtype[Any]:
    if not isinstance(value.type, ir.TensorType):
        raise Refused("Arm NN takes only tensors of a known type")
    if (dtype := value.type.dtype.numpy()).name not in _HELD_TYPES:
        raise Refused(f"Arm NN has no {value.type.dtype.name.lower()} type")
    return dtype


def shape_of(value: ir.Value) -> Shape:
    if (shape := static_shape(value)) is None:
        raise Refused("Arm NN needs fixed shapes, and one here depends on the data")
    return shape


class Node:
    def __init__(self, node: ir.Node, computed: Callable[[ir.Value], Tensor], fp16: bool) -> None:
        self._node = node
        self._computed = computed
        self._fp16 = fp16
        self._place = f"node {origin(node).name!r} ({origin(node).op_type})"

    def given(self, index: int) -> bool:
        return index < len(self._node.inputs) and self._node.inputs[index] is not None

    def wants(self, index: int) -> bool:
        """Whether anything uses this output."""
        outputs = self._node.outputs[index : index + 1]
        return any(value.uses() or value.is_graph_output() for value in outputs)

    def _value(self, index: int) -> ir.Value:
        if (value := self._node.inputs[index]) is None:
            raise ValueError(f"input {index} is missing")
        return value

    def input(self, index: int = 0, default: float | None = None) -> Tensor:
        if default is not None and not self.given(index):
            return tensor(default)
        value = self._value(index)
        dtype = dtype_of(value)
        if (values := constant(value)) is None:
            return self._computed(value)
        if dtype.kind in "iu" and np.abs(values.astype(float)).max(initial=0) > EXACT:
            raise Refused(f"a constant is too large: {INEXACT}")
        return tensor(values)

    def inputs(self) -> list[Tensor]:
        return [self.input(index) for index in range(len(self._node.inputs))]

    def known(self, index: int) -> Array | None:
        """The input's values, if it is given and constant."""
        return constant(self._value(index)) if self.given(index) else None

    def constant(self, index: int, name: str, default: Any = None) -> Any:
        """An input that has to be a constant, as a flat list."""
        if not self.given(index):
            return default
        if (values := self.known(index)) is None:
            raise Refused(f"Arm NN needs its {name} to be a constant")
        return values.reshape(-1).tolist()

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self._node, name, default)

    def axis(self, default: int = 0) -> int:
        return range(len(shape_of(self._value(0))))[self.attribute("axis", default)]  # type: ignore[no-any-return]

    def input_dtype(self, index: int = 0) -> np.dtype[Any]:
        return dtype_of(self._value(index))

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self._node.outputs[0])

    @property
    def integer(self) -> bool:
        return self.dtype.kind in "iu"

    @property
    def shape(self) -> Shape:
        return shape_of(self._node.outputs[0])

    def require(self, result: Tensor, watched: Tensor, low: float, high: float, why: str) -> Tensor:
        """The result, on condition that `watched` is in this range. Otherwise the run fails."""
        return result.guarded(watched, (low, high, f"{self._place} {why}"))

    def exact(self, result: Tensor, largest: Tensor | None = None) -> Tensor:
        """Hold a result to the node's type if that is an integer: wrap it, or fail the run.

        `largest` bounds the partial results on the way, if they can exceed the final one.
        """
        if not self.integer:
            return result
        why = f"gave a number that is too large or undefined: {INEXACT}"
        if largest is not None:
            result = self.require(result, largest, -EXACT, EXACT, why)
        limits = np.iinfo(self.dtype)
        if limits.max > EXACT:
            return self.require(result, result, max(limits.min, -EXACT), EXACT, why)
        result = arithmetic.modulo(self.require(result, result, -EXACT, EXACT, why), 2**limits.bits)
        return arithmetic.modulo(result - limits.min, 2**limits.bits) + limits.min

    def product(self, kind: str, inputs: Sequence[Tensor], shape: Shape, **fields: Any) -> Tensor:
        """Add a convolution or a matrix product, which is where `cpu_fp16` acts."""
        if not self._fp16 or self.integer:
            return apply(kind, inputs, shape, **fields)
        for x in inputs:
            if x.values is not None:
                plan.check_fits_fp16(x.values, self._place)
        halves = [cast(x, "float16") for x in inputs]
        result = cast(apply(kind, halves, shape, "float16", **fields), "float32")
        for x in (*inputs, result):
            if x.values is None:
                sizes = arithmetic.absolute(x)
                peak = arithmetic.reduce("Max", sizes, range(x.rank))
                peak += arithmetic.nan_or_zero(arithmetic.total(sizes))
                result = result.guarded(peak, plan.fp16_overflow(self._place))
        return result
