"""Which TensorFlow Lite models the converter can be trusted with. Nothing verifies them later."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import tflite

from hal.plugin import Guard, Model, UnsupportedError
from hal_mindspore_lite.wiring import Wired, attach, index_guard, ordinary, with_numbers

_TYPES = {getattr(tflite.TensorType, name) for name in ("FLOAT32", "FLOAT16", "INT32", "BOOL")}
# The ONNX route works around these kernels. Here the converter reads the file as it is.
_WRONG_KERNELS = {
    "COS": "it is inaccurate, and far off for large angles",
    "POW": "it is wrong for some exponents",
    "REDUCE_MAX": "it is wrong where all values are negative",
    "SPLIT": "it is wrong for some sizes",
    "SPLIT_V": "it is wrong for some sizes",
    "TRANSPOSE": "it can be dropped before a reshape",
    "SQUARED_DIFFERENCE": "it gets fused into a layer normalisation that skips rows",
}


_OUTPUTS_FIELD = 2
_LARGEST = float(np.finfo(np.float32).max)


class _Node:
    def __init__(self, root: Any, graph: Any, index: int) -> None:
        self._root, self._graph, self._operator = root, graph, graph.Operators(index)
        code = root.OperatorCodes(self._operator.OpcodeIndex())
        self.code = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        self.inputs: list[int] = self._operator.InputsAsNumpy().tolist()
        self.output: int = self._operator.Outputs(0)
        self.name = graph.Tensors(self.output).Name().decode()

    def tensor(self, position: int) -> Any:
        return self._graph.Tensors(self.inputs[position])

    def constant(self, position: int) -> Any:
        buffer = self._root.Buffers(self.tensor(position).Buffer())
        return buffer.DataAsNumpy() if buffer.DataLength() else None

    def option(self, kind: Any, name: str) -> int:
        if (table := self._operator.BuiltinOptions()) is None:
            return 0
        options = kind()
        options.Init(table.Bytes, table.Pos)
        return int(getattr(options, name)())


_Checks = Iterator[tuple[int, Guard]]
"""The tensors that a node needs checked, by index."""


def _lookup(table: int, node: _Node) -> _Checks:
    if node.constant(1 - table) is None:
        axis = 0 if table else node.option(tflite.GatherOptions, "Axis")
        size = int(node.tensor(table).ShapeAsNumpy()[axis])
        yield node.inputs[1 - table], index_guard(node.name, 0, size)


def _division(node: _Node) -> _Checks:
    divisor, floats = node.constant(1), node.tensor(1).Type() == tflite.TensorType.FLOAT32
    if floats and (divisor is None or not divisor.view("<f4").all()):
        if node.option(tflite.DivOptions, "FusedActivationFunction"):
            raise UnsupportedError(f"the activation in {node.name!r} would hide 0 divided by 0")
        yield node.output, ordinary(f"node {node.name!r} gave")


def _from(least: float, node: _Node) -> _Checks:
    if node.constant(0) is None:
        problem = f"node {node.name!r} got a number for which its result is NaN or infinite"
        yield node.inputs[0], Guard("", least, _LARGEST, problem)


_CHECKS: dict[int, Callable[[_Node], _Checks]] = {
    tflite.BuiltinOperator.DIV: _division,
    tflite.BuiltinOperator.EMBEDDING_LOOKUP: partial(_lookup, 1),
    tflite.BuiltinOperator.GATHER: partial(_lookup, 0),
    tflite.BuiltinOperator.LOG: partial(_from, math.ulp(0)),
    tflite.BuiltinOperator.RSQRT: partial(_from, math.ulp(0)),
    tflite.BuiltinOperator.SQRT: partial(_from, 0),
}


def checked(model: Model) -> Wired:
    content, description = model.read(), model.description
    root = tflite.Model.GetRootAs(content)
    graph = root.Subgraphs(0)
    if any(graph.Tensors(index).Type() not in _TYPES for index in range(graph.TensorsLength())):
        raise UnsupportedError(
            f"mindspore-lite can't run {model.name}, which has quantised or 64-bit tensors that "
            "its converter would give other types: use a float model, or the armnn backend"
        )
    wrong = [f"{op} ({why})" for op, why in _WRONG_KERNELS.items() if op in description.operators]
    if wrong:
        raise UnsupportedError(f"mindspore-lite can't be trusted with {', '.join(wrong)}")
    inputs, outputs = graph.InputsAsNumpy().tolist(), graph.OutputsAsNumpy().tolist()
    nodes = [_Node(root, graph, index) for index in range(graph.OperatorsLength())]
    limits = [check for x in nodes if x.code in _CHECKS for check in _CHECKS[x.code](x)]
    for index, spec in zip(inputs, description.inputs, strict=True):
        if spec.dtype is not None and spec.dtype.kind == "f":
            limits.append((index, ordinary(f"input {spec.name!r} holds")))
    names = [spec.name for spec in description.inputs]
    guards, added = attach(limits, dict(zip(inputs, names, strict=True)), outputs)
    results = [spec.name for spec in description.outputs]
    results += [graph.Tensors(index).Name().decode() for index in added]
    content = with_numbers(content, graph._tab, _OUTPUTS_FIELD, [*dict.fromkeys(outputs), *added])
    return Wired(content, {"inputs": {name: name for name in names}, "outputs": results}, guards)
