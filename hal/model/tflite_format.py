"""Describing a TensorFlow Lite model, so that every backend shows the same names and shapes."""

from typing import Any

import numpy as np
import tflite

from hal.errors import ModelError, UnsupportedError
from hal.model.description import Description
from hal.tensors import TensorSpec


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


def _spec(tensor: Any) -> TensorSpec:
    name, type_name = tensor.Name().decode(), _names(tflite.TensorType)[tensor.Type()].lower()
    if type_name not in np.sctypeDict:
        raise UnsupportedError(f"tensor {name!r} has the type {type_name}, which hal can't pass")
    shape = tuple(int(tensor.Shape(axis)) for axis in range(tensor.ShapeLength()))
    return TensorSpec(name, np.dtype(type_name), shape)


def _operator(code: Any) -> str:
    if custom := code.CustomCode():
        return str(custom.decode())
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    return _names(tflite.BuiltinOperator).get(number, f"operator {number}")


def describe(content: bytes, name: str) -> Description:
    if content[4:8] != b"TFL3":
        raise ModelError(f"{name} is not a TensorFlow Lite model")
    model = tflite.Model.GetRootAs(content)
    # Runtimes read these unchecked, so a cut-off file has to be caught here.
    for index in range(model.BuffersLength()):
        model.Buffers(index).DataAsNumpy()
    graph = model.Subgraphs(0)
    tensors = [graph.Tensors(index) for index in range(graph.TensorsLength())]
    names = [(tensor.Name() or b"").decode() for tensor in tensors]
    operators = [_operator(model.OperatorCodes(i)) for i in range(model.OperatorCodesLength())]
    nodes = [graph.Operators(index) for index in range(graph.OperatorsLength())]
    return Description(
        inputs=tuple(_spec(tensors[graph.Inputs(i)]) for i in range(graph.InputsLength())),
        outputs=tuple(_spec(tensors[graph.Outputs(i)]) for i in range(graph.OutputsLength())),
        nodes=[(names[node.Outputs(0)], operators[node.OpcodeIndex()]) for node in nodes],
        operators=sorted(set(operators)),
    )
