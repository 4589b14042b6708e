"""Operators that combine the elements along axes.

Arm NN's LogSoftmax goes unused: it rounds a sum just over 1, and with it a small loss, to nothing.
"""

import functools
import math
from collections.abc import Callable

from hal_armnn.lowering import arithmetic as calc
from hal_armnn.lowering import movement
from hal_armnn.lowering.node import Lowering, Node
from hal_armnn.lowering.tensor import Refused, Tensor, apply
from hal_armnn.plan import EXACT

Reduction = Callable[[Node, Tensor, list[int]], Tensor]


def _without(node: Node, result: Tensor, axes: list[int]) -> Tensor:
    if node.attribute("keepdims", 1):
        return result
    return result.reshape(*(size for axis, size in enumerate(result.shape) if axis not in axes))


def _reducing(reduction: Reduction) -> Lowering:
    def lower(node: Node) -> Tensor:
        x = node.input()
        axes = sorted({range(x.rank)[axis] for axis in node.constant(1, "axes", [])})
        if not axes and not node.attribute("noop_with_empty_axes", 0):
            axes = list(range(x.rank))
        return _without(node, reduction(node, x, axes), axes)

    return lower


def _sum(node: Node, x: Tensor, axes: list[int]) -> Tensor:
    return node.exact(calc.reduce("Sum", x, axes), calc.reduce("Sum", calc.absolute(x), axes))


def _mean(node: Node, x: Tensor, axes: list[int]) -> Tensor:
    mean = _sum(node, x, axes) / math.prod(x.shape[axis] for axis in axes)
    return calc.truncate(mean) if node.integer else mean


def _max(node: Node, x: Tensor, axes: list[int]) -> Tensor:
    return calc.reduce_max(x, axes) if node.dtype.kind == "f" else calc.reduce("Max", x, axes)


def _arg(function: str, node: Node) -> Tensor:
    x, axis = node.input(), node.axis()
    if x.shape[axis] > EXACT:
        raise Refused(f"Arm NN can't give an index into {x.shape[axis]} elements exactly")
    if node.attribute("select_last_index", 0):
        places = x.shape[axis] - 1 - calc.arg_extreme(function, movement.flip(x, axis), axis)
    else:
        places = calc.arg_extreme(function, x, axis)
    places = node.require(places, calc.total(calc.nan_or_zero(x)), 0, 0, "was given a NaN")
    return _without(node, places, [axis])


def _softmax(node: Node) -> Tensor:
    x = node.input().move_axis(node.axis(-1), -1)
    rows = x.reshape(-1, x.shape[-1])
    result = apply("Softmax", [rows], rows.shape, Axis=-1)
    return result.reshape(*x.shape).move_axis(-1, node.axis(-1))


LOWERINGS: dict[str, Lowering] = {
    "ArgMax": functools.partial(_arg, "Max"),
    "ArgMin": functools.partial(_arg, "Min"),
    "ReduceMax": _reducing(_max),
    "ReduceMean": _reducing(_mean),
    "ReduceMin": _reducing(lambda node, x, axes: -_max(node, -x, axes)),
    "ReduceProd": _reducing(lambda node, x, axes: node.exact(calc.reduce("Prod", x, axes))),
    "ReduceSum": _reducing(_sum),
    "Softmax": _softmax,
}
