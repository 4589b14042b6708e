"""From hal's graph to ncnn's text of layers and its weights."""

import json
from math import prod

import numpy as np

from hal.plugin import Guard
from hal.plugin.graph import Hazards, constant, is_float, origin, static_shape
from hal_ncnn.layers import layer

HIDES_NAN = {"Exp", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin", "Relu", "Sigmoid", "Tanh"}
NEEDS_FINITE = {"Div", "Log"}


def convert(graph, outputs, ranges):
    """A layer whose input has a range is computed in int8."""
    lines, stored, blobs = [], [], {}

    def add(kind, sources, parameters, arrays=()):
        words = [kind, name := f"blob{len(lines)}", len(sources), 1, *sources, name]
        for key, x in parameters.items():
            listed = isinstance(x, list) and f"{-23300 - key}={len(x)},{','.join(map(str, x))}"
            words.append(listed or f"{key}={x}")
        lines.append(" ".join(map(str, words)))
        stored.extend(np.asarray(array, "<f4").tobytes() for array in arrays)
        return name

    def blob(value, view=None):
        if value not in blobs:
            size = constant(value).size
            blobs[value] = add("MemoryData", [], {0: size}, [constant(value)]), [size]
        name, present = blobs[value]
        if view is None or list(view) == list(present):
            return name
        keys = (0, 1, 11, 2) if len(view) == 4 else (0, 1, 2)
        return add("Reshape", [name], dict(zip(keys, view[::-1], strict=False)))

    for value in graph.inputs:
        blobs[value] = add("Input", [], {}), [prod(static_shape(value))]
    for node in graph:
        kind, (*views, result), parameters, *weights = layer(node)
        limit = ranges.get(str(origin(node).index))
        if limit and kind in ("Convolution", "InnerProduct"):  # ncnn quantises while it loads.
            largest = abs(weights[0]).reshape(parameters[0], -1).max(axis=1)
            weights += [127 / np.maximum(largest, 1e-9), 127 / limit]
            parameters[8] = 2
        tagged = weights and [0, *weights]  # A zero says that they are float32.
        name = add(kind, list(map(blob, node.inputs, views)), parameters, tagged)
        blobs[node.outputs[0]] = name, result or blobs[node.inputs[0]][1]
    results = [(blob(value), static_shape(value)) for value in outputs]
    text = "\n".join(["7767517", f"{len(lines)} {len(lines)}", *lines, ""])
    return {"layers": text, "outputs": results, "weights": b"".join(stored)}


def prepare(job):
    graph, side_file = job.graph().graph, job.model.side_file
    hazards, outputs = Hazards(graph), list(graph.outputs)
    for node in graph:
        op = node.op_type
        for x in filter(is_float, node.inputs[:2] if op in HIDES_NAN | NEEDS_FINITE else ()):
            hazards.require(x, node, Hazards.FINITE if op in NEEDS_FINITE else Hazards.NOT_NAN)
        hazards.note(node)
        if op in {"Exp", *NEEDS_FINITE}:  # These give NaN or 2.4e38 in place of infinity.
            hazards.watch(node.outputs[0], node, 2e38)
    for watch in hazards.watches:
        job.guard(Guard(len(outputs), -watch.limit, watch.limit, watch.problem))
        outputs.append(watch.value)
    network = convert(graph, outputs, json.loads(side_file.content) if side_file else {})
    (job.folder / "weights.bin").write_bytes(network.pop("weights"))
    return network


def calibrate(job):
    """Write the range of each layer's input, by the index of its node in the caller's model."""
    shapes = {name: array.shape for name, array in job.samples[0].items()}
    graph = job.graph(shapes).graph
    nodes = [node for node in graph if node.op_type in ("Conv", "MatMul")]
    network = convert(graph, [node.inputs[0] for node in nodes], {})
    alike = (x for x in job.samples if all(x[name].shape == shapes[name] for name in x))
    samples = [{value.name: x[value.name] for value in graph.inputs} for x in alike]
    found = job.call("largest_magnitudes", samples=samples, num_threads=job.threads, **network)
    pairs = zip((origin(node).index for node in nodes), found, strict=True)
    job.target.write_text(json.dumps(dict(sorted(pairs))))  # Of one node's, the largest stays.
