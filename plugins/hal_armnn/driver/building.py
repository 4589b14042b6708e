"""From the host half's plan to an Arm NN network."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .causes import WHILE_BUILDING, WHILE_PARSING, classifying
from .runtime import Record, ann, path_of, pyarmnn

_TYPES = {"float32": "Float32", "float16": "Float16", "int32": "Signed32"}


def _shape(sizes: Sequence[int]) -> Any:
    return ann.TensorShape(tuple(sizes))


def _info(layer: Record, constant: bool = False) -> Any:
    kind = getattr(ann, f"DataType_{_TYPES[layer['dtype']]}")
    return ann.TensorInfo(_shape(layer["shape"]), kind, 0.0, 0, constant)


_FIELD_TYPES: dict[str, Callable[[Any], Any]] = {
    "TargetShape": _shape,
    "InputShape": _shape,
    "DimMappings": lambda axes: ann.PermutationVector(tuple(axes)),
    "PadList": lambda pairs: [tuple(pair) for pair in pairs],
}


def _descriptor(kind: str, fields: Record) -> Any:
    if kind == "Concat":
        shapes = [_shape(shape) for shape in fields["Shapes"]]
        return ann.CreateDescriptorForConcatenation(shapes, fields["Axis"])
    descriptor = getattr(ann, f"{kind}Descriptor")()
    for name, value in fields.items():
        if isinstance(value, str):
            value = getattr(ann, value)
        elif name in _FIELD_TYPES:
            value = _FIELD_TYPES[name](value)
        setattr(descriptor, f"m_{name}", value)
    return descriptor


@classifying(WHILE_BUILDING)
def replay(folder: Path, plan: Record) -> tuple[Any, list[int], list[int]]:
    """Build the listed layers. Gives the network and the bindings of its inputs and outputs."""
    network, layers = ann.INetwork(), plan["layers"]
    names = {layer["file"] for layer in layers if "file" in layer}
    packs = {name: np.memmap(folder / name, mode="r").data for name in names}
    slots: list[Any] = []

    def tensor(layer: Record) -> Any:
        return ann.ConstTensor(_info(layer, True), packs[layer["file"]][layer["offset"] :])

    for number, layer in enumerate(layers):
        kind, sources = layer["kind"], layer["inputs"]
        arguments = [_descriptor(kind, layer["fields"])] if layer["fields"] else []
        if kind == "Input":
            arguments = [number]
        elif kind == "Constant":
            arguments = [tensor(layer)]
        elif kind == "TransposeConvolution2d":  # Its weights are an argument, not an input.
            sources, arguments = sources[:1], [*arguments, tensor(layers[sources[1]]), None]
        name = f"{kind}:0:{layer['node']}" if "node" in layer else kind
        added = getattr(network, f"Add{kind}Layer")(*arguments, name)
        for position, source in enumerate(sources):
            slots[source].Connect(added.GetInputSlot(position))
        slots.append(added.GetOutputSlot(0))
        slots[-1].SetTensorInfo(_info(layer, kind == "Constant"))
    results = plan["outputs"]
    for binding, result in enumerate(results):
        slots[result["layer"]].Connect(network.AddOutputLayer(binding).GetInputSlot(0))
    return network, [port["layer"] for port in plan["inputs"]], list(range(len(results)))


def parse(folder: Path, plan: Record) -> tuple[Any, list[int], list[int]]:
    with open(folder / "model.tflite", "rb") as file, classifying(WHILE_PARSING):
        network = pyarmnn.ITfLiteParser().CreateNetworkFromBinaryFile(path_of(file))
    # Asking the parser would take a name, which tensors needn't have and may share.
    inputs, outputs = ([x["tensor"] << 8 for x in plan[side]] for side in ("inputs", "outputs"))
    return network, inputs, outputs
