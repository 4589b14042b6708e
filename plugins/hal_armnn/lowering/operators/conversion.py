"""Casts and linear quantisation. Every type is held as float32, so these only round."""

import numpy as np

from hal_armnn.lowering import arithmetic as calc
from hal_armnn.lowering.movement import gather, resized
from hal_armnn.lowering.node import Lowering, Node
from hal_armnn.lowering.tensor import Refused, Tensor, cast, tensor

_LAST_FLOAT16 = float(np.nextafter(np.float32(65520), 0))  # Anything larger rounds to infinity.


def _to_float16(x: Tensor) -> Tensor:
    # Arm NN clamps what overflows. Dividing that by zero gives the infinity that ONNX asks for.
    fits = 1 - calc.greater(calc.absolute(x), _LAST_FLOAT16)
    return cast(cast(x, "float16"), "float32") / fits


def _cast(node: Node) -> Tensor:
    x, source, target = node.input(), node.input_dtype(), node.dtype
    if source == target or source.kind == "b":
        return x
    if target.kind == "b":
        return 1 - calc.equal(x, 0)
    if source.kind == "f":
        x = node.exact(calc.truncate(x)) if node.integer else x
    else:
        x = node.exact(x) if node.integer else x + 0  # An integer has no negative zero.
    return _to_float16(x) if target == np.float16 else x


def _parameter(node: Node, index: int) -> Tensor:
    """A scale or zero point, spread so that it broadcasts over the first input."""
    shape, parameter = node.input().shape, node.input(index, default=0)
    if parameter.size == 1:
        return parameter.reshape()
    axis = node.axis(1)
    if block := node.attribute("block_size", 0):
        return gather(parameter, axis, np.arange(shape[axis]) // block)
    return parameter.reshape(*resized((1,) * len(shape), axis, shape[axis]))


def _quantize(node: Node) -> Tensor:
    if node.input_dtype(1) != np.float32 or node.attribute("precision", 0) > 1:
        raise Refused("Arm NN divides by the scale only in float32")
    limits = np.iinfo(node.dtype)
    steps = calc.round_half_even(node.input() / _parameter(node, 1)) + _parameter(node, 2)
    result = calc.clip(steps, limits.min, limits.max)
    return node.require(result, calc.total(result * 0), 0, 0, "was given a NaN")


def _dequantize(node: Node) -> Tensor:
    # ONNX rounds a large int32, such as a bias, to float32 here too.
    x = node.input() if (known := node.known(0)) is None else tensor(known)
    return (x - _parameter(node, 2)) * _parameter(node, 1)


LOWERINGS: dict[str, Lowering] = {
    "Cast": _cast,
    "DequantizeLinear": _dequantize,
    "QuantizeLinear": _quantize,
}
