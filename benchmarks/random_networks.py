"""ResNet-50 and a BERT-style encoder with seeded random weights, so that nothing is downloaded."""

import itertools

import numpy as np
import onnx
from onnx import TensorProto, helper

VOCABULARY = 30522


class Network:
    def __init__(self):
        self.nodes, self.weights = [], []
        self._random = np.random.default_rng(0)
        self._names = (f"v{number}" for number in itertools.count())

    def constant(self, values, dtype=np.float32):
        self.weights.append(
            onnx.numpy_helper.from_array(np.array(values, dtype), next(self._names))
        )
        return self.weights[-1].name

    def random(self, shape, deviation):
        return self.constant(deviation * self._random.standard_normal(shape, dtype=np.float32))

    def op(self, op_type, *inputs, **attributes):
        name = next(self._names)
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def conv(self, x, before, after, size, stride=1, gain=1.0):
        """With batch normalisation folded in, as exporters leave it."""
        deviation = gain * (2 / before / size**2) ** 0.5
        kernel, bias = self.random((after, before, size, size), deviation), self.random(after, 0.02)
        return self.op("Conv", x, kernel, bias, strides=[stride] * 2, pads=[size // 2] * 4)

    def dense(self, x, before, after):
        product = self.op("MatMul", x, self.random((before, after), before**-0.5))
        return self.op("Add", product, self.random(after, 0.02))

    def norm(self, x, width):
        scale, bias = self.constant(np.ones(width)), self.random(width, 0.02)
        return self.op("LayerNormalization", x, scale, bias)

    def gelu(self, x):
        erf = self.op("Erf", self.op("Div", x, self.constant(2**0.5)))
        gated = self.op("Mul", x, self.op("Add", erf, self.constant(1)))
        return self.op("Mul", gated, self.constant(0.5))

    def model(self, given, result, shape):
        output = helper.make_tensor_value_info(result, TensorProto.FLOAT, shape)
        graph = helper.make_graph(self.nodes, "network", [given], [output], self.weights)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def resnet(blocks=(3, 4, 6, 3), width=64, pixels=224):
    """The model, and a function from a random generator to one request."""
    net, shape, channels = Network(), (1, 3, pixels, pixels), width
    x = net.op("Relu", net.conv("pixels", 3, width, 7, 2))
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, count in enumerate(blocks):
        inner = width << stage
        for block in range(count):
            stride = 2 if stage and not block else 1
            y = net.op("Relu", net.conv(x, channels, inner, 1))
            y = net.op("Relu", net.conv(y, inner, inner, 3, stride))
            y = net.conv(y, inner, 4 * inner, 1, gain=0.25)  # Or the values double in each block.
            shortcut = x if block else net.conv(x, channels, 4 * inner, 1, stride, gain=0.7)
            x, channels = net.op("Relu", net.op("Add", y, shortcut)), 4 * inner
    logits = net.dense(net.op("Flatten", net.op("GlobalAveragePool", x)), channels, 1000)
    given = helper.make_tensor_value_info("pixels", TensorProto.FLOAT, shape)

    def draw(random):
        """Tinted, as plain noise would give nearly the same logits every time."""
        tint = 2 * random.standard_normal((3, 1, 1), dtype=np.float32)
        return {"pixels": random.standard_normal(shape, dtype=np.float32) + tint}

    return net.model(given, logits, (1, 1000)), draw


def _attention(net, x, width, heads):
    def by_head(order):
        split = net.constant([0, 0, heads, width // heads], np.int64)
        return net.op("Transpose", net.op("Reshape", net.dense(x, width, width), split), perm=order)

    scores = net.op("MatMul", by_head([0, 2, 1, 3]), by_head([0, 2, 3, 1]))
    weights = net.op("Softmax", net.op("Div", scores, net.constant((width // heads) ** 0.5)))
    mixed = net.op("Transpose", net.op("MatMul", weights, by_head([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return net.dense(net.op("Reshape", mixed, net.constant([0, 0, width], np.int64)), width, width)


def encoder(layers=6, width=384, heads=12, tokens=128):
    """Like `resnet`. The defaults are MiniLM's sizes."""
    net = Network()
    words = net.op("Gather", net.random((VOCABULARY, width), 1), "ids")
    x = net.norm(net.op("Add", words, net.random((1, tokens, width), 1)), width)
    for _ in range(layers):
        x = net.norm(net.op("Add", _attention(net, x, width, heads), x), width)
        hidden = net.gelu(net.dense(x, width, 4 * width))
        x = net.norm(net.op("Add", net.dense(hidden, 4 * width, width), x), width)
    given = helper.make_tensor_value_info("ids", TensorProto.INT64, (1, tokens))
    return (
        net.model(given, x, (1, tokens, width)),
        lambda random: {"ids": random.integers(VOCABULARY, size=(1, tokens))},
    )
