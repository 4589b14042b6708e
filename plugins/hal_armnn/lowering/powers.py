"""Powers. Arm NN's own layer aborts the process when a result overflows."""

import functools
import operator

from hal_armnn.lowering import arithmetic as calc
from hal_armnn.lowering.movement import select
from hal_armnn.lowering.tensor import Operand, Tensor

_MOST_MULTIPLICATIONS = 8
_EXPONENT_BITS = 5  # Any integer but -1, 0 and 1 is too large long before its 30th power.


def constant_power(x: Tensor, exponent: float) -> Tensor | None:
    """The common powers that take only a few layers."""
    if abs(exponent) == 0.5:
        result = calc.square_root(x)
    elif abs(exponent) in range(1, _MOST_MULTIPLICATIONS + 1):
        result = functools.reduce(operator.mul, [x] * int(abs(exponent)))
    else:
        return None
    return result if exponent > 0 else 1 / result


def positive_power(x: Tensor, exponent: float) -> Tensor:
    """Of a base that isn't negative."""
    return constant_power(x, exponent) or calc.exp(calc.log(x) * exponent)


def _either(a: Tensor, b: Operand) -> Tensor:
    return calc.minimum(a + b, 1)


def real_power(x: Tensor, y: Tensor) -> Tensor:
    magnitude = calc.absolute(x)
    is_one = _either(calc.equal(y, 0), calc.equal(magnitude, 1))
    size = select(is_one, 1, calc.exp(calc.log(magnitude) * y))
    flipped = calc.greater(0, x + 1 / x) * calc.equal(calc.modulo(y, 2), 1)  # -0 counts too.
    fraction = 1 - calc.equal(calc.floor(y), y)
    undefined = calc.greater(0, x) * calc.greater(x, -float("inf")) * fraction
    return size * (1 - 2 * flipped) + 0 / (1 - undefined)


def whole_power(x: Tensor, y: Tensor) -> Tensor:
    """By squaring, which is exact. The exponent must be whole and not negative."""
    y = calc.minimum(y, 2**_EXPONENT_BITS - 2 + calc.modulo(y, 2))
    factors = []
    for _ in range(_EXPONENT_BITS):
        factors.append(select(calc.modulo(y, 2), x, 1))
        x, y = x * x, calc.floor(y / 2)
    return functools.reduce(operator.mul, factors)
