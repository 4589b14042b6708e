"""A network with ResNet-18's 49 nodes, as PyTorch exports them, and seeded weights."""

import numpy as np
import onnx
from onnx import helper


def resnet18(width=64, side=224):
    generator, nodes, weights = np.random.default_rng(0), [], []

    def weight(*shape):
        spread = np.sqrt(2 / np.prod(shape[1:])) if len(shape) > 1 else 0.1
        array = np.float32(spread) * generator.standard_normal(shape, dtype=np.float32)
        weights.append(onnx.numpy_helper.from_array(array, f"w{len(weights)}"))
        return weights[-1].name

    def add(name, op_type, *inputs, **attributes):
        nodes.append(helper.make_node(op_type, inputs, [f"{name}:0"], name, **attributes))
        return f"{name}:0"

    def conv(name, x, given, made, kernel, stride):
        window = {"strides": [stride] * 2, "pads": [kernel // 2] * 4}
        return add(name, "Conv", x, weight(made, given, kernel, kernel), weight(made), **window)

    x = add("relu", "Relu", conv("conv", "pixels", 3, width, 7, 2))
    x = add("pool", "MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    given = width
    for block in range(8):
        made, at = width << block // 2, f"block{block}"
        stride = made // given
        y = add(f"{at}/relu1", "Relu", conv(f"{at}/conv1", x, given, made, 3, stride))
        y = conv(f"{at}/conv2", y, made, made, 3, 1)
        if stride > 1:
            x = conv(f"{at}/downsample", x, given, made, 1, stride)
        x, given = add(f"{at}/relu2", "Relu", add(f"{at}/add", "Add", y, x)), made
    x = add("flatten", "Flatten", add("mean", "GlobalAveragePool", x))
    add("classify", "Gemm", x, weight(1000, given), weight(1000), transB=1)
    nodes[-1].output[0] = "logits"
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("pixels", onnx.TensorProto.FLOAT, ["n", 3, side, side])],
        [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["n", 1000])],
        weights,
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def positions(model, count=20):
    """The names of nodes spread evenly from the first to the last."""
    names = [node.name for node in model.graph.node]
    return [names[round(place)] for place in np.linspace(0, len(names) - 1, count)]
