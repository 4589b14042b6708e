"""Making nodes. Each is completed, inferred and, where possible, folded as it is made."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from hal.errors import ModelError
from hal.graph.building import defaults, folding, inference, sizes
from hal.graph.building.allowance import Allowance
from hal.graph.nodes import Origin, attributes, dimensions, static_shape

Operand: TypeAlias = "ir.Value | ArrayLike | None"
Rewrite: TypeAlias = Callable[["Builder", ir.Node], ir.Value | Sequence[ir.Value | None] | None]
"""Gives what replaces each of a node's outputs, or None if it doesn't apply to this node."""


# What working on a malformed node can raise: a missing input, an attribute of the wrong type...
MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    MemoryError,
    RuntimeError,
    TypeError,
    ValueError,
)


class NotApplicableError(Exception):
    """Ends a rewrite from any depth, as returning None would."""


def constant_value(array: ArrayLike, dtype: DTypeLike | None = None) -> ir.Value:
    array = np.asarray(array, dtype, order="C")
    tensor = _tensor(array)
    return ir.Value(
        type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor
    )


def folded(node: ir.Node, allowance: Allowance) -> list[ir.Value] | None:
    """The node's outputs as constants, if they can be worked out now."""
    # Quantized weights stay so, for the runtimes that can compute with them.
    if node.op_type == "DequantizeLinear" or (arrays := folding.fold(node, allowance)) is None:
        return None
    return [constant_value(array) for array in arrays]


def _tensor(array: np.ndarray[Any, Any]) -> ir.TensorProtocol:
    if array.dtype.kind not in "OSU":
        return ir.Tensor(array)
    texts = [text.encode() if isinstance(text, str) else text for text in array.flat]
    return ir.StringTensor(np.array(texts, object).reshape(array.shape))


def _attribute(op_type: str, name: str, value: Any) -> ir.Attr:
    if isinstance(value, ir.Attr):
        return value
    declared = inference.declared_attributes(op_type).get(name)
    if declared is None:
        raise ModelError(f"{op_type} has no attribute {name!r}")
    plain: dict[ir.AttributeType, Callable[[Any], Any]] = {
        ir.AttributeType.INT: int,
        ir.AttributeType.FLOAT: float,
        ir.AttributeType.INTS: lambda items: [int(item) for item in items],
        ir.AttributeType.FLOATS: lambda items: [float(item) for item in items],
        ir.AttributeType.TENSOR: _tensor,
    }
    return ir.Attr(name, declared, plain[declared](value) if declared in plain else value)


def detach(node: ir.Node) -> None:
    """Stop a discarded node from counting as a user of its inputs."""
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)


def _without_empty_parts(parts: list[ir.Value | None], axis: int) -> list[ir.Value | None]:
    """One that doesn't fit the others stays, for inference to object to."""
    full = [part for part in parts if 0 not in (static_shape(part) or ())]
    sizes = dimensions(full[0]) if full else None

    def fits(shape: tuple[int, ...]) -> bool:
        if not sizes or len(sizes) != len(shape):
            return True
        wanted = (0 if at == axis % len(sizes) else size for at, size in enumerate(sizes))
        return all(a == b or not isinstance(a, int) for a, b in zip(wanted, shape, strict=True))

    return [x for x in parts if x in full or not fits(static_shape(x) or ())] or parts


class Builder:
    """`b.op("Mul", x, 2)`, or `b.Mul(x, 2)`, adds a node in its newest form and gives its output.

    A number or a list becomes a constant with the dtype that the operator wants beside its other
    inputs. What comes back may be a constant or one of the inputs, if there is nothing to compute.
    """

    def __init__(
        self,
        origin: Origin | None = None,
        memo: inference.Memo | None = None,
        allowance: Allowance | None = None,
        *,
        verbatim: bool = False,
    ) -> None:
        self.nodes: list[ir.Node] = []
        self.origin = origin
        self.memo = {} if memo is None else memo
        self.allowance = allowance or Allowance()
        self._verbatim = verbatim  # Keeps even a node that does nothing.

    def constant(self, array: ArrayLike, dtype: DTypeLike | None = None) -> ir.Value:
        """A constant value, for where a plain number would get the wrong dtype."""
        return constant_value(array, dtype)

    def op(self, op_type: str, /, *inputs: Operand, **attrs: Any) -> ir.Value:
        """Add a node with one output, and give that. None leaves an optional input out."""
        return self.ops(op_type, 1, *inputs, **attrs)[0]

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.op, op_type)

    def ops(self, op_type: str, count: int, /, *inputs: Operand, **attrs: Any) -> list[ir.Value]:
        """Like `op`, for a node with `count` outputs."""
        values = self._operands(op_type, inputs)
        if op_type == "Concat":
            values = _without_empty_parts(values, attrs.get("axis", 0))
        node = self.make(op_type, count, values, attrs)
        try:
            inference.infer(node, self.memo)
            sizes.refine_shape(node)
            shortcut = self._shortcut(node)
        except BaseException:
            detach(node)
            raise
        if shortcut is None:
            return self.add(node)
        detach(node)
        return shortcut

    def again(self, node: ir.Node, /, *inputs: Operand, **changes: Any) -> list[ir.Value]:
        """The same operator on other inputs, with some attributes changed."""
        return self.ops(node.op_type, len(node.outputs), *inputs, **attributes(node) | changes)

    def make(
        self, op_type: str, count: int, inputs: Sequence[ir.Value | None], attrs: Mapping[str, Any]
    ) -> ir.Node:
        """A node with all its attributes, not yet inferred or added."""
        complete = defaults.completed(op_type, inputs, dict(attrs))
        converted = [_attribute(op_type, name, value) for name, value in complete.items()]
        return ir.Node("", op_type, inputs, converted, num_outputs=count)

    def add(self, node: ir.Node) -> list[ir.Value]:
        node.meta["origin"] = self.origin
        self.nodes.append(node)
        return list(node.outputs)

    def discard(self) -> None:
        while self.nodes:
            detach(self.nodes.pop())

    def _shortcut(self, node: ir.Node) -> list[ir.Value] | None:
        if self._verbatim:
            return None
        if folding.does_nothing(node) and node.inputs[0] is not None:
            return [node.inputs[0]]
        if (known := sizes.follow_sizes(node)) is not None:
            return [constant_value(known)]
        return folded(node, self.allowance)

    def _operands(self, op_type: str, inputs: Sequence[Operand]) -> list[ir.Value | None]:
        values = [self._operand(op_type, inputs, index) for index in range(len(inputs))]
        while values and values[-1] is None:
            values.pop()
        return values

    def _operand(self, op_type: str, inputs: Sequence[Operand], index: int) -> ir.Value | None:
        given = inputs[index]
        if given is None or isinstance(given, ir.Value):
            return given
        if isinstance(given, np.ndarray | np.generic):
            return constant_value(given)
        kind = inference.input_kind(op_type, index)
        for position, other in enumerate(inputs):
            alike = inference.input_kind(op_type, position) == kind
            if alike and isinstance(other, ir.Value) and other.dtype:
                with np.errstate(over="ignore"):
                    return constant_value(given, other.dtype.numpy())
        array = np.asarray(given)
        if array.dtype.kind == "f":
            array = array.astype(np.float32 if array.size else np.int64)
        return constant_value(array)
