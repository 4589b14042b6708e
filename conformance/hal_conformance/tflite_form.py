"""The suite's ONNX models, written as TensorFlow Lite models with the same inputs and outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hal.model.skeleton import Operator, Tensor
from hal.model.tflite_graph import TFLiteGraph
from hal.tensors import Array

VALID = 1  # In the format's Padding.
Operand = int | float | Array
"""A tensor's number, or the values of a constant."""


class TFLiteNet(TFLiteGraph):
    """A graph that starts empty."""

    def __init__(self) -> None:
        super().__init__(self.blank())

    def tensor(self, name: str, shape: Sequence[int], dtype: Any = "float32", **more: Any) -> int:
        self.tensors.append(Tensor(name, list(shape), np.dtype(dtype).name, **more))
        return len(self.tensors) - 1

    def shape(self, index: int) -> list[int]:
        return self.tensors[index].shape

    def values(self, index: int) -> Any:
        return self.tensors[index].values

    def op(
        self, kind: str, *operands: Operand, shape: Sequence[int] | None = None, **options: Any
    ) -> int:
        """By default the operands broadcast. The result has the type of the first."""
        inputs = [
            x if isinstance(x, int) else self.add_constant(np.asarray(x, getattr(x, "dtype", "f4")))
            for x in operands
        ]
        shape = np.broadcast_shapes(*map(self.shape, inputs)) if shape is None else shape
        result = self.tensor(f"t{len(self.tensors)}", shape, self.tensors[inputs[0]].dtype)
        self.operators.append(Operator(kind, inputs, [result], (kind, kind), options))
        return result

    def drop_unused_tensors(self) -> None:
        sides = [self.inputs, self.outputs]
        sides += [side for each in self.operators for side in (each.inputs, each.outputs)]
        used = sorted({index for side in sides for index in side})
        self.tensors = [self.tensors[index] for index in used]
        for side in sides:
            side[:] = map(used.index, side)

    def transposed(self, x: int, order: Sequence[int]) -> int:
        shape = [self.shape(x)[axis] for axis in order]
        return self.op("TRANSPOSE", x, _ints(order), shape=shape)

    def padded(self, x: int, widths: Any, *fill: float) -> int:
        if not np.any(widths):
            return x
        shape = (np.sum(widths, 1) + self.shape(x)).tolist()
        return self.op("PADV2" if fill else "PAD", x, _ints(widths), *fill, shape=shape)

    def mean(self, x: int, axis: int) -> int:
        shape = [1 if at == axis else size for at, size in enumerate(self.shape(x))]
        return self.op("MEAN", x, _ints([axis]), shape=shape, keep_dims=True)


def _ints(values: Any) -> Array:
    return np.array(values, np.int32)


# Each rule gets the graph, the result's shape, the node's inputs and its attributes.
Shape = list[int]
Rule = Callable[..., int]


def _plain(kind: str, **options: Any) -> Rule:
    return lambda net, shape, *inputs: net.op(kind, *inputs, shape=shape, **options)


def _window(
    net: TFLiteNet, shape: Shape, x: int, apply: Rule, *fill: float, **attributes: Any
) -> int:
    """`apply` gets the padded image with its channels last, and the options of any window."""
    pads, strides = attributes.get("pads", [0] * 4), attributes.get("strides", [1, 1])
    widths = [(0, 0), pads[0::2], pads[1::2], (0, 0)]
    image = net.padded(net.transposed(x, (0, 2, 3, 1)), widths, *fill)
    options = {"padding": VALID, "stride_h": strides[0], "stride_w": strides[1]}
    result = apply(image, shape=[shape[0], *shape[2:], shape[1]], **options)
    return net.transposed(result, (0, 3, 1, 2))


def _conv(net: TFLiteNet, shape: Shape, x: int, w: int, *b: int, **attributes: Any) -> int:
    weights, (down, across) = net.values(w), attributes.get("dilations", [1, 1])
    bias = net.values(b[0]) if b else np.zeros(shape[1], np.float32)
    kind, own = "CONV_2D", {"dilation_h_factor": down, "dilation_w_factor": across}
    if depthwise := attributes.get("group", 1) > 1 and weights.shape[1] == 1:
        kind, own["depth_multiplier"] = "DEPTHWISE_CONV_2D", shape[1] // net.shape(x)[1]
    weights = weights.transpose((1, 2, 3, 0) if depthwise else (0, 2, 3, 1))

    def apply(image: int, **options: Any) -> int:
        return net.op(kind, image, weights, bias, **own, **options)

    return _window(net, shape, x, apply, **attributes)


def _pool(kind: str, *fill: float) -> Rule:
    def rule(net: TFLiteNet, shape: Shape, x: int, **attributes: Any) -> int:
        height, width = attributes["kernel_shape"]

        def apply(image: int, **options: Any) -> int:
            return net.op(kind, image, filter_height=height, filter_width=width, **options)

        result = _window(net, shape, x, apply, *fill, **attributes)
        if fill or not any(attributes.get("pads", ())):
            return result
        ones = net.add_constant(np.ones([1, *net.shape(x)[1:]], np.float32))  # Pads don't count.
        return net.op("DIV", result, _window(net, [1, *shape[1:]], ones, apply, **attributes))

    return rule


def _gemm(net: TFLiteNet, shape: Shape, x: int, w: int, *b: int, transB: int = 0) -> int:
    weights = net.values(w) if transB else net.values(w).T
    bias = b or [np.zeros(len(weights), np.float32)]
    return net.op("FULLY_CONNECTED", x, weights, *bias, shape=shape, keep_num_dims=len(shape) != 2)


def _matmul(net: TFLiteNet, shape: Shape, a: int, b: int) -> int:
    if net.values(b) is not None and len(net.shape(b)) == 2:
        return _gemm(net, shape, a, b)
    return net.op("BATCH_MATMUL", a, b, shape=shape)


def _softmax(net: TFLiteNet, shape: Shape, x: int, axis: int = -1) -> int:
    order = list(range(len(shape)))
    if order[axis] == order[-1]:
        return net.op("SOFTMAX", x, beta=1.0)
    order[axis], order[-1] = order[-1], order[axis]
    return net.transposed(net.op("SOFTMAX", net.transposed(x, order), beta=1.0), order)


def _batch_norm(net: TFLiteNet, shape: Shape, x: int, *parameters: int) -> int:
    scale, bias, mean, variance = (net.values(each)[:, None, None] for each in parameters)
    factor = scale / np.sqrt(variance + np.float32(1e-5))
    return net.op("ADD", net.op("MUL", x, factor), bias - mean * factor)


def _layer_norm(net: TFLiteNet, shape: Shape, x: int, scale: int, bias: int, epsilon: float) -> int:
    centred = net.op("SUB", x, net.mean(x, len(shape) - 1))
    variance = net.mean(net.op("MUL", centred, centred), len(shape) - 1)
    normal = net.op("MUL", centred, net.op("RSQRT", net.op("ADD", variance, epsilon)))
    return net.op("ADD", net.op("MUL", normal, scale), bias)


def _erf(net: TFLiteNet, shape: Shape, x: int) -> int:
    """Formula 7.1.26 of Abramowitz and Stegun, which is right to 1.5e-7."""
    t = net.op("DIV", 1.0, net.op("ADD", net.op("MUL", net.op("ABS", x), 0.3275911), 1.0))
    series = net.op("MUL", t, 1.061405429)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = net.op("MUL", net.op("ADD", series, coefficient), t)
    tail = net.op("MUL", series, net.op("EXP", net.op("NEG", net.op("MUL", x, x))))
    return net.op("MUL", net.op("SUB", 1.0, tail), net.op("SIGN", x))


def _softplus(net: TFLiteNet, shape: Shape, x: int) -> int:
    small = net.op("EXP", net.op("NEG", net.op("ABS", x)))
    return net.op("ADD", net.op("RELU", x), net.op("LOG", net.op("ADD", small, 1.0)))


def _clip(net: TFLiteNet, shape: Shape, x: int, low: Operand, high: Operand) -> int:
    return net.op("MINIMUM", net.op("MAXIMUM", x, low), high)


def _reduce(kind: str) -> Rule:
    def rule(net: TFLiteNet, shape: Shape, x: int, *given: int, **attributes: Any) -> int:
        axes = _ints(net.values(given[0]) if given else attributes.get("axes", [2, 3]))
        return net.op(kind, x, axes, shape=shape, keep_dims=len(shape) == len(net.shape(x)))

    return rule


def _reshape(net: TFLiteNet, shape: Shape, x: int, *_: int) -> int:
    return net.op("RESHAPE", x, _ints([-1, *shape[1:]]), shape=shape)


def _slice(net: TFLiteNet, shape: Shape, x: int, *bounds: int) -> int:
    start, _, axis, step = (int(net.values(each)[0]) for each in bounds)
    here = np.arange(len(shape)) == axis % len(shape)
    ranges = _ints([here * start, net.shape(x), np.where(here, step, 1)])
    return net.op("STRIDED_SLICE", x, *ranges, shape=shape, end_mask=2 ** len(shape) - 1)


def _upsample(net: TFLiteNet, shape: Shape, x: int, *_: int, **attributes: Any) -> int:
    def apply(image: int, shape: Shape, **_: Any) -> int:
        return net.op("RESIZE_NEAREST_NEIGHBOR", image, _ints(shape[1:3]), shape=shape)

    return _window(net, shape, x, apply)


_SAME_NAME = "Abs Add Div Elu Exp Log Mul Neg Pow Relu Sqrt Sub Tanh"
_RULES: dict[str, Rule] = {
    **{name: _plain(name.upper()) for name in _SAME_NAME.split()},
    "And": _plain("LOGICAL_AND"),
    "AveragePool": _pool("AVERAGE_POOL_2D"),
    "BatchNormalization": _batch_norm,
    "Clip": _clip,
    "Concat": lambda net, shape, *xs, axis: net.op("CONCATENATION", *xs, shape=shape, axis=axis),
    "Conv": _conv,
    "Erf": _erf,
    "Flatten": _reshape,
    "Gather": _plain("GATHER"),
    "Gemm": _gemm,
    "GlobalAveragePool": _reduce("MEAN"),
    "HardSigmoid": lambda net, shape, x: _clip(
        net, shape, net.op("ADD", net.op("MUL", x, 0.2), 0.5), 0.0, 1.0
    ),
    "HardSwish": _plain("HARD_SWISH"),
    "Identity": _reshape,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": _plain("LEAKY_RELU", alpha=0.01),
    "MatMul": _matmul,
    "Max": _plain("MAXIMUM"),
    "MaxPool": _pool("MAX_POOL_2D", float(np.finfo(np.float32).min)),
    "Min": _plain("MINIMUM"),
    "Pad": lambda net, shape, x, pads: net.padded(x, net.values(pads).reshape(2, -1).T),
    "ReduceMax": _reduce("REDUCE_MAX"),
    "ReduceMean": _reduce("MEAN"),
    "ReduceSum": _reduce("SUM"),
    "Reshape": _reshape,
    "Resize": _upsample,
    "Sigmoid": _plain("LOGISTIC"),
    "Slice": _slice,
    "Softmax": _softmax,
    "Softplus": _softplus,
    "Transpose": lambda net, shape, x, perm: net.transposed(x, perm),
}


def _stored_shapes(model: onnx.ModelProto) -> dict[str, Shape]:
    """With 1 for each free axis of an input, as converters store it."""
    fixed = onnx.ModelProto.FromString(model.SerializeToString())
    for size in (size for value in fixed.graph.input for size in value.type.tensor_type.shape.dim):
        size.dim_value = size.dim_value if size.HasField("dim_value") else 1
    del fixed.graph.output[:]
    graph = onnx.shape_inference.infer_shapes(fixed, strict_mode=True).graph
    return {
        value.name: [size.dim_value for size in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info)
    }


def as_tflite(model: onnx.ModelProto) -> bytes:
    """For the operators of `layers`, in the forms that they have there."""
    net, graph, shapes = TFLiteNet(), model.graph, _stored_shapes(model)
    numbers = {x.name: net.add_constant(numpy_helper.to_array(x)) for x in graph.initializer}
    for value in graph.input:
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        numbers[value.name] = net.tensor(value.name, shapes[value.name], dtype)
    for node in graph.node:
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        inputs, (name,) = [numbers[x] for x in node.input if x], node.output
        numbers[name] = _RULES[node.op_type](net, shapes[name], *inputs, **attributes)
        net.tensors[numbers[name]].name = name
    for side, values in ((net.inputs, graph.input), (net.outputs, graph.output)):
        for value in values:
            sizes = enumerate(value.type.tensor_type.shape.dim)
            free = tuple(axis for axis, size in sizes if not size.HasField("dim_value"))
            net.tensors[numbers[value.name]].free_axes = free
            side.append(numbers[value.name])
    net.drop_unused_tensors()
    return net.serialised()
