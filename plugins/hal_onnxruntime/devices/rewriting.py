"""Preparing a model for a device. It keeps its opset, as providers lag behind the newest."""

import json
from typing import Any

import onnx_ir as ir
import xxhash

from hal.plugin import Preparation, UnsupportedError
from hal_onnxruntime.devices import half
from hal_onnxruntime.devices.guards import add_guards
from hal_onnxruntime.devices.opening import GRAPH
from hal_onnxruntime.edits.checks import Checks
from hal_onnxruntime.edits.loading import annotate, editing
from hal_onnxruntime.edits.naming import name_nodes
from hal_onnxruntime.edits.nan import NanFlow

# What these do, or the shape that they give, depends on values, and a replay repeats both.
_UNREPEATABLE = {"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Scan", "Unique"}


def _successors(graph: ir.Graph, names: dict[str, str]) -> list[tuple[str, str | None]]:
    """Each of the model's nodes, from the last, with one that reads its result."""
    pairs = []
    for node in reversed(graph):
        readers = (names.get(reader.name or "") for reader in node.successors())
        pairs.append((names[node.name or ""], next(filter(None, readers), None)))
    return pairs


def _beyond_fp16(graph: ir.Graph) -> str | None:
    """The name of a constant that a provider's own fp16 would clamp."""
    values = dict.fromkeys(value for node in graph.all_nodes() for value in node.inputs if value)
    return next((x.name for x in values if (half.largest(x) or 0) > half.LARGEST_HALF), None)


def _refuse_empty_tensors(graph: ir.Graph) -> None:
    """QNN ends the process on one."""
    computed = (value for node in graph if node.op_type != "Constant" for value in node.outputs)
    for value in (*graph.inputs, *computed):
        if value.shape is not None and 0 in value.shape.dims:
            raise UnsupportedError(f"qnn can't take {value.name!r}, which is an empty tensor")


def rewrite(job: Preparation, adapted: bytes | None) -> dict[str, Any]:
    """Write the graph to open, and declare its guards."""
    description, fp16 = job.model.description, job.settings["device"]["fp16"]
    with editing(job.model, adapted) as (model, serialise):
        graph = model.graph
        fed = {spec.name for spec in description.inputs}
        graph.inputs[:] = [value for value in graph.inputs if value.name in fed]
        model.ir_version = max(model.ir_version, 4)  # Before it, weights had to be inputs too.
        names = name_nodes(graph, description.nodes)
        successors = _successors(graph, names)
        annotate(model, job.model)
        if job.settings["device"]["provider"] == "qnn":
            _refuse_empty_tensors(graph)
        beyond = _beyond_fp16(graph) if fp16 == "provider" else None
        halved = half.choose_nodes(graph) if fp16 == "graph" else []
        checks = Checks(graph, on_cpu=False)
        add_guards(NanFlow(checks), job.settings["device"], set(halved))
        half.halve(checks, halved)
        graph.sort()
        (job.folder / GRAPH).write_bytes(serialise())
    job.guard(*checks.guards)
    unrepeatable = sorted(_UNREPEATABLE.intersection(description.operators))
    identity = json.dumps([job.model.digest, job.settings, names], sort_keys=True)
    return {
        "form": GRAPH,
        "names": names,
        "successors": successors,
        "halved": len(halved) if fp16 == "graph" else None,
        "beyond_fp16": beyond,
        "unrepeatable": "random numbers" if description.random else ", ".join(unrepeatable),
        "identity": xxhash.xxh3_128_hexdigest(identity.encode()),
    }
