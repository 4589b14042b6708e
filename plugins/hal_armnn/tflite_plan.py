"""A TensorFlow Lite model, made ready for Arm NN's own parser."""

import struct
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from hal.plugin import Model, TensorSpec, UnsupportedError
from hal_armnn import plan

_OUTPUTS_FIELD = 8  # Where a SubGraph's table of fields has `outputs`.
_HIDES_NAN = "Arm NN's activations would turn that into an ordinary number"


def _is_float(tensor: Any) -> bool:
    return bool(tensor.Type() == tflite.TensorType.FLOAT32)


def _float_results(graph: Any) -> list[int]:
    """The float32 tensors that are computed from the model's inputs."""
    varying = {graph.Inputs(i) for i in range(graph.InputsLength())}
    results = []
    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        if varying.intersection(map(operator.Inputs, range(operator.InputsLength()))):
            outputs = [operator.Outputs(i) for i in range(operator.OutputsLength())]
            varying.update(outputs)
            if _is_float(graph.Tensors(operator.Inputs(0))):
                results += [index for index in outputs if _is_float(graph.Tensors(index))]
    return results


def computes_in_float(content: bytes) -> bool:
    return bool(_float_results(tflite.Model.GetRootAs(content).Subgraphs(0)))


def _with_outputs(content: bytes, graph: Any, outputs: list[int]) -> bytes:
    """Append a new list of outputs, and point the graph at it. Nothing else has to move."""
    changed = bytearray(content + bytes(-len(content) % 4))
    field = graph._tab.Pos + graph._tab.Offset(_OUTPUTS_FIELD)
    struct.pack_into("<I", changed, field, len(changed) - field)
    return bytes(changed) + struct.pack(f"<I{len(outputs)}i", len(outputs), *outputs)


def _watched_for_overflow(content: bytes) -> tuple[bytes, list[plan.Record]]:
    """Make every float result an output, or a later layer could hide an overflow in it."""
    model = tflite.Model.GetRootAs(content)
    graph = model.Subgraphs(0)
    tensors = [graph.Tensors(index) for index in range(graph.TensorsLength())]
    names = [(tensor.Name() or b"").decode() for tensor in tensors]
    for name, tensor in zip(names, tensors, strict=True):
        if _is_float(tensor) and (buffer := model.Buffers(tensor.Buffer())).DataLength():
            plan.check_fits_fp16(buffer.DataAsNumpy().view("<f4"), f"tensor {name!r}")
    outputs = [graph.Outputs(i) for i in range(graph.OutputsLength())]
    watched = [index for index in _float_results(graph) if index not in outputs]
    counts = Counter(names[index] for index in (*outputs, *watched))
    if max(counts.values()) > 1:
        raise UnsupportedError("cpu_fp16 needs a model whose tensors have distinct names")
    guards = [
        {
            "name": names[index],
            "shape": [tensors[index].Shape(i) for i in range(tensors[index].ShapeLength())],
            "dtype": "float32",
            **plan.fp16_overflow(f"tensor {names[index]!r}"),
        }
        for index in watched
    ]
    return _with_outputs(content, graph, [*outputs, *watched]), guards


def _port(spec: TensorSpec, if_float: plan.Record) -> plan.Record:
    dtype = np.dtype(spec.dtype)
    port = {"name": spec.name, "shape": spec.shape, "dtype": dtype.name}
    if dtype.kind == "f":
        return port | if_float
    return port | plan.EXACT_INTEGERS if dtype.itemsize > 2 else port


def write_plan(model: Model, folder: Path, fp16: bool) -> None:
    content, guards = _watched_for_overflow(model.read()) if fp16 else (model.read(), [])
    (folder / "model.tflite").write_bytes(content)
    finite = {"range": plan.FINITE, "problem": _HIDES_NAN}
    if fp16:
        finite = {"range": plan.FITS_FP16, "problem": "fp16 can't hold that"}
    inputs = [_port(spec, finite) for spec in model.description.inputs]
    outputs = [
        _port(spec, plan.fp16_overflow(f"output {spec.name!r}") if fp16 else {})
        for spec in model.description.outputs
    ]
    ports = {"inputs": inputs, "outputs": outputs, "guards": guards}
    plan.save(folder, ports | {"reduce_to_fp16": fp16})
