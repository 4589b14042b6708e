"""MindSpore's operators and tensors, which both of its formats share."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hal.plugin.skeleton import Operator, Skeleton, Tensor

_SAME_NAME = """Abs Add Cast Ceil Concat Cos Div Elu Equal Erf Floor Gather Greater HardSigmoid Less
Log LogSoftmax MatMul MaxPool Mul Neg Pad Reciprocal ReduceL1 ReduceMax ReduceMean ReduceMin
ReduceSum ReduceSumSquare Relu Relu6 Reshape Resize Round Rsqrt Scale ScatterElements Shape Sigmoid
Sin Slice Softmax Split Sqrt Square SquaredDifference Squeeze Sub Tanh Tile Transpose Where"""
_OTHER_NAMES = {
    "Add": "AddN BiasAdd",
    "AveragePool": "AvgPool",
    "BatchNormalization": "FusedBatchNorm",
    "Concat": "Stack",
    "Conv": "Conv2D",
    "ConvTranspose": "Conv2dTranspose",
    "Div": "RealDiv",
    "Elu": "Activation LeakyRelu",  # Any other: none makes an ordinary number much larger.
    "Embedding": "EmbeddingLookup",
    "Equal": "NotEqual",
    "Expand": "BroadcastTo",
    "GatherElements": "GatherD",
    "GatherND": "GatherNd",
    "Greater": "GreaterEqual",
    "InstanceNormalization": "InstanceNorm",
    "LayerNormalization": "LayerNorm",
    "Less": "LessEqual",
    "MatMul": "FullConnection",
    "Max": "Maximum",
    "Min": "Minimum",
    "PRelu": "PReLU",
    "Relu": "ReLU",
    "Reshape": "ExpandDims Flatten Unsqueeze",
    "ScatterND": "ScatterNdUpdate",
    "Slice": "Crop StridedSlice",
    "Split": "Unstack",
    "Transpose": "DepthToSpace ReverseV2 SpaceToDepth",
    "Where": "Select",
}
_ACTIVATIONS = {0: "", 1: "Relu", 2: "Sigmoid", 3: "Relu6", 10: "Tanh", 13: "HardSigmoid"}
_REDUCTIONS = {0: "Mean", 1: "Max", 2: "Min", 4: "Sum", 5: "SumSquare", 6: "L1"}


def tensor(name: bytes, shape: list[int], dtype: str, data: bytes | memoryview) -> Tensor:
    """Weights that are stored in some packed form get no type, and so count as ordinary."""
    text = name.decode(errors="replace")
    if not data:
        return Tensor(text, shape, dtype)
    if dtype and len(data) == math.prod(shape) * np.dtype(dtype).itemsize:
        return Tensor(text, shape, dtype, np.frombuffer(data, np.uint8))
    return Tensor(text, shape, "")


class Primitives(Skeleton):
    def __init__(self) -> None:
        self.tensors, self.operators = [], []
        self.onnx_names = {name: name for name in _SAME_NAME.split()}
        self.onnx_names |= {x: name for name, kinds in _OTHER_NAMES.items() for x in kinds.split()}

    def add(
        self, name: bytes, kind: str, inputs: list[int], outputs: list[int], of: Mapping[str, Any]
    ) -> None:
        """`of` has the operator's attributes."""
        node = (name.decode(errors="replace"), kind := kind.removesuffix("Fusion"))
        activation = _ACTIVATIONS.get(of.get("activation_type", 0), "Activation")
        options = {}
        if kind == "Activation":
            kind, activation = activation, ""
        elif kind == "Reduce":
            kind += _REDUCTIONS.get(of.get("mode", 0), "")
        elif kind in ("Gather", "GatherD") and len(inputs) == 3:
            axis = self.tensors[inputs.pop(2 if kind == "Gather" else 1)].values
            options["axis"] = None if axis is None else axis.item()
        elif kind == "ScatterElements":
            options["axis"] = of.get("axis", 0)
        if outputs:
            self.operators.append(Operator(kind, inputs, outputs, node, options, activation))
