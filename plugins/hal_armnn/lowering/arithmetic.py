"""Functions of tensors that keep ONNX's meaning for NaN, infinity and rounding.

Arm NN's ReLu, BoundedReLu, Maximum, Minimum and their reductions drop a NaN, and no layer turns
the result of its Comparison back into numbers. These are built from the layers that are sound,
and from the same ones on CpuRef and CpuAcc, since either may be given any layer.
Powers are too, since Arm NN's own layer aborts the process when a result overflows.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable

import numpy as np

from hal_armnn.lowering.movement import broadcast, fold, pad, resized, select
from hal_armnn.lowering.tensor import (
    Operand,
    Tensor,
    aligned,
    apply,
    binary,
    cast,
    tensor,
    unary,
)

_LONGEST_SUM = 4096  # CpuRef adds in sequence, so its error grows with the length.
_MOST_MULTIPLICATIONS = 8
_EXPONENT_BITS = 5  # Any integer but -1, 0 and 1 is too large long before its 30th power.


def activation(function: str, x: Tensor, a: float = 0, b: float = 0) -> Tensor:
    return unary("Activation", x, Function=f"ActivationFunction_{function}", A=a, B=b)


def elementary(function: str, x: Tensor) -> Tensor:
    return unary("ElementwiseUnary", x, Operation=f"UnaryOperation_{function}")


def absolute(x: Tensor) -> Tensor:
    return elementary("Abs", x)


def exp(x: Tensor) -> Tensor:
    return elementary("Exp", x)


def log(x: Tensor) -> Tensor:
    """CpuAcc's is right only for normal positive numbers, and gives a number for any other."""
    tiny = greater(2.0**-126, x)
    normal = elementary("Log", x * (tiny * (2**23 - 1) + 1)) - tiny * math.log(2**23)
    # Its error would swamp a result near zero, so there it cancels out and a series takes over.
    near = clip(x, 15 / 16, 17 / 16)
    z = (near - 1) / (near + 1)
    normal = (normal - elementary("Log", near)) + z * activation("Linear", z * z, 2 / 3, 2)
    root = absolute(square_root(x))
    return normal + (root - 1 / root) * 2.0**-125  # Next to nothing, or NaN or an infinity.


def square_root(x: Tensor) -> Tensor:
    return elementary("Sqrt", x)


def tanh(x: Tensor) -> Tensor:
    return activation("TanH", x, 1, 1)


def floor(x: Tensor) -> Tensor:
    """CpuAcc's goes through int32, so it is asked only for the fraction of a small number."""
    small = clip(x, -(2**23), 2**23)
    return x - (small - unary("Floor", small))


def ceil(x: Tensor) -> Tensor:
    return -floor(-x)


def nan_or_zero(x: Tensor) -> Tensor:
    """Adding this to a result puts back the NaNs of `x`. An infinity gives zero too."""
    return activation("TanH", x, 0, 1)


def _has_no_nan(x: Tensor) -> bool:
    return x.values is not None and not np.isnan(x.values).any()


def _extreme(operation: str, left: Operand, right: Operand) -> Tensor:
    a, b = sorted((tensor(left), tensor(right)), key=_has_no_nan)
    result = binary(operation, a, b)  # It keeps a NaN of its first input only.
    return result if _has_no_nan(b) else result + nan_or_zero(b)


def maximum(a: Operand, b: Operand) -> Tensor:
    return _extreme("Maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return _extreme("Minimum", a, b)


def clip(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return minimum(maximum(x, low), high)


def arg_extreme(function: str, x: Tensor, axis: int) -> Tensor:
    """The first place of the "Max" or "Min", keeping the axis."""
    folded, unfold = fold(x, axis)
    before, _, after = folded.shape
    function = f"ArgMinMaxFunction_{function}"
    places = apply("ArgMinMax", [folded], (before, after), "int32", Function=function, Axis=1)
    return unfold(cast(places, "float32").reshape(before, 1, after))


def greater(left: Operand, right: Operand) -> Tensor:
    """1 or 0, as the place of the maximum of [right, left]. A NaN never wins."""
    operands, shape, back = aligned(right, left)
    pair = [broadcast(x, shape).reshape(-1) for x in operands]
    size = math.prod(shape)
    stacked = apply("Stack", pair, (2, size), Axis=0, NumInputs=2, InputShape=(size,))
    return arg_extreme("Max", stacked, 0).reshape(*shape).transpose(back)


def is_number(x: Tensor) -> Tensor:
    return tensor(1) if _has_no_nan(x) else greater(1, nan_or_zero(x))


def at_least(left: Operand, right: Operand) -> Tensor:
    return (1 - greater(right, left)) * is_number(tensor(left)) * is_number(tensor(right))


def equal(left: Operand, right: Operand) -> Tensor:
    return at_least(left, right) * (1 - greater(left, right))


def truncate(x: Tensor) -> Tensor:
    return floor(maximum(x, 0)) + ceil(minimum(x, 0))


def modulo(x: Tensor, divisor: Operand) -> Tensor:
    """Of whole numbers, with the divisor's sign."""
    return x - floor(x / divisor) * divisor


def round_half_even(x: Tensor) -> Tensor:
    below = floor(x)
    # For an odd number the threshold is the float just under a half, so that a tie goes up.
    return below + greater(x - below, 0.5 - modulo(below, 2) * 2**-25)


def _reduce_axis(operation: str, x: Tensor, axis: int) -> Tensor:
    folded, unfold = fold(x, axis)
    before, length, after = folded.shape
    if operation == "Sum" and length > _LONGEST_SUM:
        blocks = pad(folded, 1, 0, -length % _LONGEST_SUM).reshape(before, -1, _LONGEST_SUM, after)
        return unfold(reduce("Sum", _reduce_axis("Sum", blocks, 2), [1]).reshape(before, 1, after))
    fields = {"ReduceOperation": f"ReduceOperation_{operation}", "vAxis": [1], "KeepDims": True}
    return unfold(apply("Reduce", [folded], resized(folded.shape, 1, 1), "float32", **fields))


def reduce(operation: str, x: Tensor, axes: Iterable[int]) -> Tensor:
    """Arm NN's own "Sum", "Prod", "Max" or "Min", keeping the axes."""
    for axis in axes:
        if x.shape[axis] != 1:
            x = _reduce_axis(operation, x, axis)
    return x


def total(x: Tensor) -> Tensor:
    return reduce("Sum", x, range(x.rank))


def repaired_maximum(result: Tensor, x: Tensor, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    """Arm NN's maxima skip NaN, and start from the lowest finite number instead of -inf.

    `add_up` sums or averages the same groups of `x` that `result` has the maxima of.
    """
    # Positive for any finite number, 0 for -inf and NaN for NaN. So the divisor is 1, 0 or NaN.
    witness = activation("Sigmoid", x * 2.0**-125)
    return result / absolute(floor(-minimum(add_up(witness), 1)))


def reduce_max(x: Tensor, axes: Iterable[int]) -> Tensor:
    chosen = list(axes)
    return repaired_maximum(reduce("Max", x, chosen), x, lambda y: reduce("Sum", y, chosen))


def constant_power(x: Tensor, exponent: float) -> Tensor | None:
    """The common powers that take only a few layers."""
    if abs(exponent) == 0.5:
        result = square_root(x)
    elif abs(exponent) in range(1, _MOST_MULTIPLICATIONS + 1):
        result = functools.reduce(operator.mul, [x] * int(abs(exponent)))
    else:
        return None
    return result if exponent > 0 else 1 / result


def positive_power(x: Tensor, exponent: float) -> Tensor:
    """Of a base that isn't negative."""
    return constant_power(x, exponent) or exp(log(x) * exponent)


def _either(a: Tensor, b: Operand) -> Tensor:
    return minimum(a + b, 1)


def real_power(x: Tensor, y: Tensor) -> Tensor:
    magnitude = absolute(x)
    is_one = _either(equal(y, 0), equal(magnitude, 1))
    size = select(is_one, 1, exp(log(magnitude) * y))
    flipped = greater(0, x + 1 / x) * equal(modulo(y, 2), 1)  # -0 counts too.
    fraction = 1 - equal(floor(y), y)
    undefined = greater(0, x) * greater(x, -float("inf")) * fraction
    return size * (1 - 2 * flipped) + 0 / (1 - undefined)


def whole_power(x: Tensor, y: Tensor) -> Tensor:
    """By squaring, which is exact. The exponent must be whole and not negative."""
    y = minimum(y, 2**_EXPONENT_BITS - 2 + modulo(y, 2))
    factors = []
    for _ in range(_EXPONENT_BITS):
        factors.append(select(modulo(y, 2), x, 1))
        x, y = x * x, floor(y / 2)
    return functools.reduce(operator.mul, factors)
