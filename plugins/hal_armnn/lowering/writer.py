"""Writing layers as the list that the driver replays, and their weights."""

import bisect
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from hal.plugin import Array, Guard, store_weights
from hal_armnn import plan
from hal_armnn.lowering.tensor import Layer
from hal_armnn.plan import Record

_SMALL = 64


def _needed(outputs: Iterable[Layer]) -> list[Layer]:
    """The layers behind these outputs and their guards, each after its inputs."""
    found: set[Layer] = set()
    waiting = list(outputs)
    while waiting:
        if (layer := waiting.pop()) not in found:
            found.add(layer)
            waiting += [*layer.inputs, *(watched for watched, _ in layer.guards)]
    return sorted(found, key=lambda layer: layer.serial)


def _identity(values: Array) -> object:
    """Equal for two views of the same weights, without reading them."""
    return values.tobytes() if values.size <= _SMALL else (values.ctypes.data, values.strides)


def _records(
    layers: list[Layer], starts: list[int], folder: Path
) -> tuple[list[Record], dict[Layer, int]]:
    records: list[Record] = []
    numbers: dict[Layer, int] = {}
    seen: dict[object, int] = {}  # Layers that do the same to the same inputs are written once.
    constants: list[tuple[Record, memoryview]] = []
    for layer in layers:
        record: Record = {
            "kind": layer.kind,
            "inputs": [numbers[source] for source in layer.inputs],
            "shape": layer.shape,
            "dtype": layer.dtype,
            "fields": layer.fields,
        }
        content = None if layer.values is None else _identity(layer.values)
        key = layer if layer.kind == "Input" else (json.dumps(record), content)
        numbers[layer] = seen.setdefault(key, len(records))
        if numbers[layer] == len(records):
            records.append(record)
            if layer.inputs and (begun := bisect.bisect(starts, layer.serial)):
                record["node"] = begun - 1
            if layer.values is not None:
                constants.append((record, np.ascontiguousarray(layer.values).data))
    places = store_weights(folder, [content for _, content in constants])
    for (record, _), place in zip(constants, places, strict=True):
        record["file"], record["offset"] = place
    return records, numbers


def write_plan(
    folder: Path,
    inputs: Mapping[Layer, Record],
    outputs: list[tuple[Layer, Record]],
    nodes: Mapping[int, tuple[str, str]],
) -> list[Guard]:
    """`nodes` has each node's name and type, under the serial that its layers come after."""
    layers = _needed(layer for layer, _ in outputs)
    records, numbers = _records(layers, list(nodes), folder)

    ranges = [guard for layer in layers for guard in layer.guards]
    watched = {numbers[layer]: (layer, {"name": "guard"}) for layer, _ in ranges}
    positions = {number: position for position, number in enumerate(watched, len(outputs))}

    def ports(pairs: Iterable[tuple[Layer, Record]]) -> list[Record]:
        return [
            {"shape": layer.shape, "dtype": layer.dtype, "layer": numbers[layer]} | port
            for layer, port in pairs
            if layer in numbers
        ]

    plan.save(
        folder,
        {
            "layers": records,
            "inputs": ports(inputs.items()),
            "outputs": ports([*outputs, *watched.values()]),
            "nodes": list(nodes.values()),
        },
    )
    fed = [port["name"] for layer, port in inputs.items() if layer in numbers and port["integer"]]
    guards = [Guard(positions[numbers[layer]], *rule) for layer, rule in ranges]
    return list(dict.fromkeys([*map(plan.exact_input, fed), *guards]))
