"""Operators that act on each element alone. Every type is held as float32, so casts only round."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from hal_armnn.lowering import arithmetic as calc
from hal_armnn.lowering.arithmetic import activation, elementary, greater, maximum, minimum
from hal_armnn.lowering.movement import gather, resized, select
from hal_armnn.lowering.node import Lowering, Node
from hal_armnn.lowering.tensor import Refused, Tensor, binary, cast, tensor

# The first two parts have few enough bits to be multiplied exactly by up to 2**18 turns.
_TURN = (25 / 4, 17 / 512, math.tau - 25 / 4 - 17 / 512)
_LARGEST_ANGLE = 1_600_000
_LAST_FLOAT16 = float(np.nextafter(np.float32(65520), 0))  # Anything larger rounds to infinity.


def _plain(function: Callable[..., Tensor]) -> Lowering:
    return lambda node: function(*node.inputs())


def _growing(function: Callable[..., Tensor]) -> Lowering:
    """For results that can leave an integer type's range."""
    return lambda node: node.exact(function(*node.inputs()))


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Lowering:
    return lambda node: functools.reduce(function, node.inputs())


def _divide(node: Node) -> Tensor:
    quotient = node.input(0) / node.input(1)
    return node.exact(calc.truncate(quotient)) if node.integer else quotient


def _power(node: Node) -> Tensor:
    x, y = node.inputs()
    if node.integer:
        result, improper = calc.whole_power(x, y), calc.absolute(y) - calc.floor(y)
        return node.exact(node.require(result, improper, 0, 0, "needs a whole exponent, 0 or more"))
    if y.values is not None and y.size == 1 and (quick := calc.constant_power(x, y.values.item())):
        return quick.with_rank(max(x.rank, y.rank))
    return calc.real_power(x, y)


def _clip(node: Node) -> Tensor:
    x = node.input()
    for index, bound in ((1, maximum), (2, minimum)):
        if (known := node.known(index)) is not None:
            x = bound(x, known)  # Unchecked: an integer too large to be exact is never reached.
        elif node.given(index):
            x = bound(x, node.input(index))
    return node.exact(x).reshape(*node.shape)


def _softplus(x: Tensor) -> Tensor:
    return maximum(x, 0) + activation("SoftReLu", -calc.absolute(x))  # Whose exp can't overflow.


def _angle(node: Node) -> Tensor:
    """The input, less its whole turns. CpuAcc's own way has an error that grows with them."""
    x = rest = node.input()
    turns = calc.floor(x / math.tau + 0.5)
    for part in _TURN:
        rest = rest - turns * part
    size = calc.absolute(x)
    too_large = greater(size, _LARGEST_ANGLE) * greater(math.inf, size)
    why = f"was given an angle beyond {_LARGEST_ANGLE}, whose turns Arm NN can't count exactly"
    return node.require(rest, too_large, 0, 0, why)


def _cosine(node: Node) -> Tensor:
    half = elementary("Sin", _angle(node) * 0.5)  # Unlike a quarter turn more, this keeps cos(0).
    return 1 - half * half * 2


def _hard_sigmoid(node: Node) -> Tensor:
    line = activation("Linear", node.input(), node.attribute("alpha"), node.attribute("beta"))
    return calc.clip(line, 0, 1)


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
    "Abs": _growing(calc.absolute),
    "Add": _growing(operator.add),
    "And": _plain(operator.mul),
    "Cast": _cast,
    "Clip": _clip,
    "Cos": _cosine,
    "DequantizeLinear": _dequantize,
    "Div": _divide,
    "Elu": lambda node: activation("Elu", node.input(), node.attribute("alpha")),
    "Equal": _plain(calc.equal),
    "Exp": _plain(calc.exp),
    "Floor": _plain(calc.floor),
    "Greater": _plain(greater),
    "GreaterOrEqual": _plain(calc.at_least),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _plain(functools.partial(activation, "HardSwish")),
    "IsNaN": _plain(lambda x: 1 - calc.greater(1, calc.nan_or_zero(x))),
    "LeakyRelu": lambda node: activation("LeakyReLu", node.input(), node.attribute("alpha")),
    "Less": _plain(lambda a, b: greater(b, a)),
    "LessOrEqual": _plain(lambda a, b: calc.at_least(b, a)),
    "Log": _plain(calc.log),
    "Max": _variadic(maximum),
    "Min": _variadic(minimum),
    "Mul": _growing(operator.mul),
    "Neg": _growing(operator.neg),
    "Not": _plain(lambda x: 1 - x),
    "Or": _plain(lambda a, b: binary("Maximum", a, b)),
    "PRelu": _growing(lambda x, slope: maximum(x, 0) + minimum(x, 0) * slope),
    "Pow": _power,
    "QuantizeLinear": _quantize,
    "Relu": _plain(lambda x: maximum(x, 0)),
    "Round": _plain(calc.round_half_even),
    "Sigmoid": _plain(functools.partial(activation, "Sigmoid")),
    "Sign": _plain(lambda x: greater(x, 0) - greater(0, x) + calc.nan_or_zero(x)),
    "Sin": lambda node: elementary("Sin", _angle(node)),
    "Softplus": _plain(_softplus),
    "Sqrt": _plain(calc.square_root),
    "Sub": _growing(operator.sub),
    "Tanh": _plain(calc.tanh),
    "Where": _plain(select),
    "Xor": _plain(lambda a, b: calc.absolute(a - b)),
}
