"""Interval arithmetic: the range of a float tensor, from those of its node's operands."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from hal.graph.building.builder import MALFORMED
from hal.graph.nodes import attribute, is_float
from hal.tensors import Array

SAFE_MAGNITUDE = 2.0**64
"""Arithmetic on numbers up to this is taken not to overflow, until `growth` says that it may."""
LARGEST = float(np.finfo(np.float32).max)


class ValueRange(NamedTuple):
    """Every item is from `low` to `high` or, if `nan` is set, may be NaN."""

    low: float
    high: float
    nan: bool = False

    def within(self, limit: float) -> bool:
        """Whether it has no NaN, and no number of a size over the limit."""
        return not self.nan and -limit <= self.low and self.high <= limit

    def cut_to(self, limit: float) -> "ValueRange":
        return ValueRange(min(max(self.low, -limit), limit), max(min(self.high, limit), -limit))

    @property
    def magnitude(self) -> float:
        """The largest size that an item can have."""
        return max(-self.low, self.high)

    @property
    def infinite(self) -> bool:
        """Whether an item can be infinite."""
        return math.isinf(self.low) or math.isinf(self.high)

    @property
    def has_zero(self) -> bool:
        """Whether an item can be zero."""
        return self.low <= 0 <= self.high


ANYTHING = ValueRange(-math.inf, math.inf, nan=True)
ANY_SAFE = ValueRange(-SAFE_MAGNITUDE, SAFE_MAGNITUDE)
_Rule = Callable[..., ValueRange]
"""From a node and the range of each input, which is None for one that is left out."""


def of_numbers(numbers: Iterable[float], nan: bool = False, dtype: type = np.float32) -> ValueRange:
    with np.errstate(over="ignore"):
        array: np.ndarray = np.asarray(numbers, dtype)
    if not array.size:
        return ValueRange(0.0, 0.0, nan)
    low, high = float(array.min()), float(array.max())
    return ANYTHING if math.isnan(low) else ValueRange(low, high, nan)


def _union(operands: Iterable[ValueRange | None]) -> ValueRange:
    lows, highs, nans = zip(*filter(None, operands), strict=True)
    return ValueRange(min(lows), max(highs), any(nans))


def _assume_safe(result: ValueRange, *operands: ValueRange | None) -> ValueRange:
    """For arithmetic that is assumed to stay within SAFE_MAGNITUDE if its operands do."""
    return result.cut_to(SAFE_MAGNITUDE) if _union(operands).within(SAFE_MAGNITUDE) else result


def _add(a: ValueRange, b: ValueRange) -> ValueRange:
    return _assume_safe(
        of_numbers(
            [a.low + b.low, a.high + b.high],
            a.nan or b.nan or math.isnan(a.low + b.high) or math.isnan(a.high + b.low),
        ),
        a,
        b,
    )


def _negated(a: ValueRange) -> ValueRange:
    return ValueRange(-a.high, -a.low, a.nan)


def _size(a: ValueRange) -> ValueRange:
    return ValueRange(max(0.0, a.low, -a.high), max(-a.low, a.high), a.nan)


def _multiply(a: ValueRange, b: ValueRange) -> ValueRange:
    corners = [x * y if x and y else 0.0 for x in a[:2] for y in b[:2]]
    nan = a.nan or b.nan or (a.has_zero and b.infinite) or (b.has_zero and a.infinite)
    return _assume_safe(of_numbers(corners, nan), a, b)


def _inverse(a: ValueRange) -> ValueRange:
    if a.has_zero:
        return ValueRange(-math.inf, math.inf, a.nan)
    return of_numbers([1 / a.high, 1 / a.low], a.nan)


def _square(a: ValueRange) -> ValueRange:
    return _multiply(_size(a), _size(a))._replace(nan=a.nan)


def _power(node: ir.Node, a: ValueRange, exponent: ValueRange) -> ValueRange:
    if exponent == ValueRange(2, 2):
        return _square(a)
    if exponent == ValueRange(3, 3):
        return _multiply(_square(a), a)
    if abs(exponent.low) == 0.5 and exponent.low == exponent.high:
        root = _monotonic(np.sqrt, node, a)
        return root if exponent.low > 0 else _inverse(root)
    return ANYTHING


def _monotonic(function: np.ufunc, node: ir.Node, a: ValueRange) -> ValueRange:
    with np.errstate(all="ignore"):
        return of_numbers(function(a[:2]), a.nan)


def _extreme(pick: Callable[..., float], operands: Iterable[ValueRange | None]) -> ValueRange:
    lows, highs, nans = zip(*filter(None, operands), strict=True)
    return ValueRange(pick(lows), pick(highs), any(nans))


def _clip(
    node: ir.Node, a: ValueRange, low: ValueRange | None = None, high: ValueRange | None = None
) -> ValueRange:
    if "min" in node.attributes or "max" in node.attributes:  # Before opset 11.
        low = of_numbers([attribute(node, "min", -LARGEST)])
        high = of_numbers([attribute(node, "max", LARGEST)])
    return _extreme(min, [_extreme(max, [a, low]), high])


def _total(node: ir.Node, a: ValueRange, *_: ValueRange) -> ValueRange:
    low, high = -math.inf if a.low < 0 else 0.0, math.inf if a.high > 0 else 0.0
    return _assume_safe(ValueRange(low, high, a.nan or low < 0 < high), a)


def _layer(node: ir.Node, *operands: ValueRange | None) -> ValueRange:
    return _assume_safe(ANYTHING, *operands)


def _normalised(node: ir.Node, *operands: ValueRange) -> ValueRange:
    least = min(0, operands[4].low) if node.op_type == "BatchNormalization" else 0
    return _layer(node, *operands) if least + attribute(node, "epsilon", 1e-5) > 0 else ANYTHING


def _moved(node: ir.Node, *operands: ValueRange | None) -> ValueRange:
    if attribute(node, "reduction", "none") != "none":
        return _layer(node, *operands)
    return _union(bounds for bounds, x in zip(operands, node.inputs, strict=True) if is_float(x))


def _tested_for_nan(condition: ir.Value | None) -> ir.Value | None:
    """The value whose NaNs this marks, with IsNaN or by its inequality to itself."""
    node = condition.producer() if condition else None
    if node is not None and node.op_type == "IsNaN":
        return node.inputs[0]
    inner = node.inputs[0].producer() if node and node.op_type == "Not" and node.inputs[0] else None
    same = inner is not None and inner.op_type == "Equal" and len(set(inner.inputs)) == 1
    return inner.inputs[0] if inner is not None and same else None


def replaces_nan(node: ir.Node) -> bool:
    return node.op_type == "Where" and _tested_for_nan(node.inputs[0]) is node.inputs[2]


def _where(
    node: ir.Node, condition: ValueRange, chosen: ValueRange, other: ValueRange
) -> ValueRange:
    return _union([chosen, other._replace(nan=False) if replaces_nan(node) else other])


def _cast(node: ir.Node, a: ValueRange, *_: ValueRange) -> ValueRange:
    target = node.outputs[0].dtype
    if target == ir.DataType.FLOAT16:
        return of_numbers(a[:2], a.nan, np.float16)
    return of_numbers(a[:2], a.nan) if target == ir.DataType.FLOAT else ANYTHING


def _filled(node: ir.Node, *_: ValueRange) -> ValueRange:
    return of_numbers(attribute(node, "value", [0.0]))


def _padded(node: ir.Node, *operands: ValueRange | None) -> ValueRange:
    return _union([_moved(node, *operands), of_numbers([0.0, attribute(node, "value", 0.0)])])


def _dequantised(
    node: ir.Node, steps: ValueRange, scale: ValueRange, zero: ValueRange | None = None
) -> ValueRange:
    return _multiply(_add(steps, _negated(zero)) if zero else steps, scale)


def _log_softmax(node: ir.Node, a: ValueRange) -> ValueRange:
    return (
        ValueRange(-SAFE_MAGNITUDE, 0.0)
        if a.within(SAFE_MAGNITUDE)
        else ValueRange(-math.inf, 0.0, nan=True)
    )


def _each(names: str, rule: _Rule) -> dict[str, _Rule]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, _Rule] = {
    "Abs": lambda _, a: _size(a),
    "Clip": _clip,
    "ConstantOfShape": _filled,
    "DequantizeLinear": _dequantised,
    "Div": lambda _, a, b: _multiply(a, _inverse(b)),
    "Exp": functools.partial(_monotonic, np.exp),
    "Log": functools.partial(_monotonic, np.log),
    "LogSoftmax": _log_softmax,
    "Max": lambda _, *operands: _extreme(max, operands),
    "Min": lambda _, *operands: _extreme(min, operands),
    "Mul": lambda node, a, b: _square(a) if len(set(node.inputs)) == 1 else _multiply(a, b),
    "Neg": lambda _, a: _negated(a),
    "Pow": _power,
    "Reciprocal": lambda _, a: _inverse(a),
    "Relu": lambda node, a: _clip(node, a, ValueRange(0.0, 0.0)),
    "Softmax": lambda _, a: ValueRange(0.0, 1.0, not a.within(LARGEST)),
    "Sqrt": functools.partial(_monotonic, np.sqrt),
    "Sub": lambda _, a, b: _add(a, _negated(b)),
    "Where": _where,
    **_each("Cast CastLike", _cast),
    **_each("Add Sum", lambda _, *operands: functools.reduce(_add, operands)),
    **_each("HardSigmoid Sigmoid", lambda _, a: ValueRange(0.0, 1.0, a.nan)),
    **_each("Erf Sign Tanh", lambda _, a: ValueRange(-1.0, 1.0, a.nan)),
    **_each("Cos Sin", lambda _, a: ValueRange(-1.0, 1.0, not a.within(LARGEST))),
    **_each("AveragePool CumSum GlobalAveragePool ReduceMean ReduceSum", _total),
    **_each("ReduceL1 ReduceL2 ReduceSumSquare", lambda node, a, *_: _total(node, _size(a))),
    **_each("Pad Trilu", _padded),
    **_each(
        "BatchNormalization GroupNormalization InstanceNormalization LayerNormalization "
        "RMSNormalization",
        _normalised,
    ),
    **_each(
        "Attention Ceil Celu Conv ConvTranspose DynamicQuantizeLinear Einsum Elu Floor GRU Gelu "
        "Gemm HardSwish LRN LSTM LeakyRelu MatMul Mean Mish PRelu RNN Range Resize "
        "RotaryEmbedding Round Selu Shrink Softplus Softsign Swish ThresholdedRelu Upsample",
        _layer,
    ),
    **_each(
        "Compress Concat DepthToSpace Dropout Expand Flatten Gather GatherElements GatherND "
        "GlobalMaxPool Identity MaxPool ReduceMax ReduceMin Reshape ScatterElements ScatterND "
        "Slice SpaceToDepth Split Squeeze Tile TopK Transpose Unsqueeze",
        _moved,
    ),
}


def of_source(value: ir.Value, read: Callable[[ir.Value], Array | None]) -> ValueRange:
    """For a constant, an input, or anything that isn't a float."""
    stored = value.const_value
    if is_float(value) or (stored is not None and stored.size == 1 and stored.dtype.is_integer()):
        return ANYTHING if (array := read(value)) is None else of_numbers(array)
    if value.dtype is not None and value.dtype.is_integer():
        return ValueRange(float(value.dtype.min), float(value.dtype.max))
    return ValueRange(0.0, 1.0) if value.dtype == ir.DataType.BOOL else ANY_SAFE


def operator_of(node: ir.Node) -> str:
    """For a runtime's own operator, a plugin may name one that is alike in meta["like"]."""
    return str(node.meta.get("like", "" if node.domain else node.op_type))


def of_result(node: ir.Node, range_of: Callable[[ir.Value], ValueRange]) -> ValueRange:
    """For each of the node's float outputs."""
    if (rule := _RULES.get(operator_of(node))) is None:
        return ANYTHING
    try:
        return rule(node, *(x and range_of(x) for x in node.inputs))
    except MALFORMED:  # ONNX's inference lets many a malformed node through.
        return ANYTHING
