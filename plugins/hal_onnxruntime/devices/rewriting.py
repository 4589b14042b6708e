"""Preparing a model for a device, with guards against a bad index, NaN and an overflow of fp16.

It keeps its opset, as providers lag behind the newest.
"""

import json
import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import xxhash

from hal.plugin import Guard, Preparation, UnsupportedError
from hal.plugin.graph import (
    RESHAPES,
    SHAPES,
    Hazards,
    attribute,
    is_float,
    named,
    operand,
    overflow_witnesses,
    static_shape,
    upstream,
)
from hal_onnxruntime.devices import half
from hal_onnxruntime.devices.opening import GRAPH
from hal_onnxruntime.edits.checks import Checks
from hal_onnxruntime.edits.crashes import has_terms, possibly_empty_sum
from hal_onnxruntime.edits.loading import annotate, editing, name_nodes, own_check, stored
from hal_onnxruntime.edits.nan import NanFlow

_SOFTMAXES = {"LogSoftmax", "Softmax"}
_HIDING_NAN = {"Celu", "Clip", "Elu", "Erf", "HardSigmoid", "Max", "Min", "Relu", "Selu", "Sigmoid"}
_HIDING_NAN |= {"Softplus", "Tanh"}
_INDEXERS = {"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"}
_MOVES = {*RESHAPES, "Expand", "Identity", "Tile", "Transpose"}
_TOO_WIDE = "a number beyond the 32 bits that this device has"
_OVERFLOW = "a value overflowed fp16, whose largest is 65504, or is NaN: run the model in fp32"
# What these do, or the shape that they give, depends on values, and a replay repeats both.
_UNREPEATABLE = {"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Scan", "Unique"}


def _indexed_axes(node: Any) -> list[int]:
    if not node.op_type.endswith("ND"):
        return [node.attributes.get_int("axis", 0)]
    first, shape = node.attributes.get_int("batch_dims", 0), node.inputs[1].shape
    depth = shape[-1] if shape else None
    return list(range(first, first + depth)) if isinstance(depth, int) else []


def _against_bad_indices(flow: NanFlow, node: Any, axes: list[int], confined: bool) -> None:
    """`confined`: a bad one becomes 0, for a device that would fail before the guard is read."""
    data, indices = node.inputs[:2]
    if (maker := data.producer()) and maker.op_type in SHAPES:
        return  # The runtime keeps arithmetic on shapes on the CPU, which checks for itself.
    problem = own_check(node) or f"an index is out of range for {named(node)}"
    known = data.shape is not None and all(-len(data.shape) <= x < len(data.shape) for x in axes)
    sizes: list[Any] = [data.shape[axis] for axis in axes] if known else [None]
    fixed = all(isinstance(size, int) for size in sizes)
    if (array := stored(indices)) is not None:
        bounds = np.array(sizes if fixed else 1)  # Only an empty axis lacks both of its ends.
        if ((-bounds <= array) & (array < bounds)).all():
            return
    elif fixed and len(set(sizes)) == 1 and (source := upstream(indices, _MOVES)).is_graph_input():
        problem = f"{source.name!r} is wrong: {problem}, {-sizes[0]} to {sizes[0] - 1}"
        flow.checks.guards.append(Guard(source.name, -sizes[0], sizes[0] - 1, problem))
        return
    b = flow.checks.at(node)
    if fixed:
        limits: Any = np.array(sizes, np.float32)
    else:
        limits = b.floats(b.Gather(b.Shape(data), axes))
    # From -size to size - 1 is within the size of minus a half.
    distance = b.Abs(b.Add(b.floats(indices), np.float32(0.5)))
    flow.checks.guard_sum(b.Relu(b.Sub(distance, limits)), 0, 0, problem)
    if confined:
        inside = b.Cast(b.Less(distance, limits), to=indices.dtype)
        node.replace_input_with(1, b.Mul(indices, inside))


def _keep_on_cpu(checks: Checks, check: Any) -> None:
    """QNN's Gather wouldn't fail, and so stop the kernel behind it. It takes no dynamic shape."""
    b = checks.before(check)
    count = b.Reshape(check.inputs[1], [1])
    check.replace_input_with(1, b.Tile(count, b.Add(count, 1)))
    check.outputs[0].shape = None


def _against_empty_sums(checks: Checks, node: Any, capture: bool) -> None:
    """WebGPU's kernel ends the process on a sum of no terms."""
    b, x = checks.before(node), node.inputs[0]
    if not capture or len(x.shape or ()) < 2:
        has_terms(b, node)
    elif axis := possibly_empty_sum(node):
        # A Shape node would rule out capture. Reshape can't work out a -1 beside an empty axis.
        sizes = [0] * len(x.shape)
        sizes[1 if axis == -len(sizes) else 0] = -1
        checked = b.Reshape(x, sizes)
        checked.type, checked.shape = x.type, x.shape
        b.nodes[-1].name = checks.fresh(f"hal: {node.op_type} takes no empty operand.")
        node.replace_input_with(0, checked)


def _against_zero_divisors(flow: NanFlow, nodes: list[Any]) -> None:
    """A device makes up a quotient of integers. Arithmetic on shapes stays on the CPU."""
    from_inputs = set(flow.checks.graph.inputs)
    for node in nodes:
        if node.op_type not in SHAPES and not from_inputs.isdisjoint(node.inputs):
            from_inputs.update(node.outputs)
        if node.op_type in ("Div", "Mod") and not node.domain:
            divisor = node.inputs[1]
            if divisor in from_inputs and divisor.dtype and divisor.dtype.is_integer():
                b = flow.checks.at(node)
                zeros = b.Relu(b.Sub(np.float32(1), b.Abs(b.floats(divisor))))
                flow.checks.guard_sum(zeros, 0, 0, f"{named(node)} divides an integer by zero")


def _against_bad_operands(flow: NanFlow, graph: ir.Graph, nodes: list[Any]) -> None:
    """For a device that makes no NaN at all, but some number."""
    checks, hazards = flow.checks, flow.hazards
    for value in filter(is_float, graph.inputs):
        checks.bound_size(
            value, math.inf, f"{value.name!r} holds NaN, which this device would hide"
        )
    for node in nodes:
        if not (node.inputs and is_float(operand := node.inputs[-1])):
            continue
        b, bounds = checks.at(node), hazards.range_of(operand)
        problem = f"{named(node)} has {{}}, for which this device makes up a result"
        if node.op_type == "Div" and bounds.has_zero:
            least = b.ReduceMin(b.Abs(b.floats(operand)))
            checks.guard_sum(least, math.ulp(0), math.inf, problem.format("a zero divisor"))
        elif node.op_type in ("Log", "Sqrt") and bounds.low < 0:
            below = b.Relu(b.Neg(b.floats(operand)))
            checks.guard_sum(below, 0, 0, problem.format("a negative number"))
        elif node.op_type == "Mul" and all(x.is_graph_input() for x in node.inputs):
            for value in node.inputs:
                hazards.require(value, node, Hazards.SAFE_MAGNITUDE)


def _against_wide_results(flow: NanFlow, nodes: list[Any]) -> None:
    """For a device that computes int64 in 32 bits. The node is done again in floats."""
    for node in nodes:
        if node.op_type in ("Add", "Mul", "Sub") and node.outputs[0].dtype == ir.DataType.INT64:
            b = flow.checks.at(node)
            sizes = b.Abs(*b.again(node, *map(b.floats, node.inputs)))
            excess = b.Relu(b.Sub(sizes, np.float32(2**31 - 512)))
            flow.checks.guard_sum(excess, 0, 0, f"{named(node)} gave {_TOO_WIDE}")


def _add_guards(flow: NanFlow, device: dict[str, Any], halved: Collection[ir.Node]) -> None:
    """Add the checks to the graph. `halved` are the nodes that hal will put into fp16."""
    provider, checks, hazards = device["provider"], flow.checks, flow.hazards
    graph = checks.graph
    nodes = [node for node in flow.nodes if node.graph is graph]
    outputs = list(filter(is_float, graph.outputs))
    for node in nodes:
        if provider == "qnn" and own_check(node):
            _keep_on_cpu(checks, node)
        elif node.op_type in _INDEXERS and not node.domain and (axes := _indexed_axes(node)):
            _against_bad_indices(flow, node, axes, confined=provider == "qnn")
        elif provider == "webgpu" and node.op_type in ("Gemm", "MatMul") and not node.domain:
            _against_empty_sums(checks, node, device["capture"])
    _against_zero_divisors(flow, nodes)
    for value in graph.inputs if provider in ("qnn", "webgpu") else ():
        if value.dtype in (ir.DataType.INT64, ir.DataType.UINT64):
            problem = f"{value.name!r} holds {_TOO_WIDE}"
            checks.guards.append(Guard(value.name or "", -(2**31), 2**31 - 1, problem))
    # CUDA's keep NaN, and QNN has none to give.
    sound = _SOFTMAXES if provider in ("cuda", "qnn") else set()
    flow.protect(also=(_HIDING_NAN | _SOFTMAXES) - sound)
    if provider == "qnn":
        _against_bad_operands(flow, graph, nodes)
        _against_wide_results(flow, nodes)
    # In fp16, a Relu is replaced by a form that shows an overflow.
    showing = {x for x in nodes if x.op_type in sound or (x.op_type == "Relu" and x in halved)}
    for value in list(overflow_witnesses(graph, hazards, halved, showing)):
        checks.bound_size(value, Hazards.FINITE, _OVERFLOW)
    for value in outputs if device["fp16"] == "provider" else ():
        # QNN's fp16 has no infinity, and gives a number beyond the range instead.
        limit = math.inf if hazards.doubtful(value) else Hazards.FINITE
        checks.bound_size(value, half.LARGEST_HALF if provider == "qnn" else limit, _OVERFLOW)
    flow.finish()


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


def _keep_subgraphs_whole(graph: ir.Graph) -> None:
    """OpenVINO's provider compiles parts of a subgraph, and then can't read the node around them.

    A guard is enough to split one into parts. It leaves alone those of this one name.
    """
    for subgraph in graph.subgraphs():
        subgraph.name = "tf2onnx"


def _channel_padding(graph: ir.Graph) -> Iterator[tuple[ir.Node, list[int]]]:
    """WebGPU's convolution reads channels in threes if it can, which is right only for three."""
    for node in graph.all_nodes():
        if node.op_type == "Conv" and not node.domain and attribute(node, "group", 1) == 1:
            filters, depth, *kernel = static_shape(operand(node, 1)) or (0, 0)
            if depth > 3 and depth % 3 == 0 and depth % 4 and filters % 4 == 0:
                yield node, [0, 0, *[0] * len(kernel), 0, -depth % 4, *[0] * len(kernel)]


def _pad_operands(checks: Checks, node: ir.Node, pads: list[int]) -> None:
    b = checks.before(node)
    for index, x in enumerate(node.inputs[:2]):
        node.replace_input_with(index, b.Pad(x, pads=pads) if checks.opset < 11 else b.Pad(x, pads))


def rewrite(job: Preparation, adapted: bytes | None) -> dict[str, Any]:
    """Write the graph to open, and declare its guards."""
    description, fp16 = job.model.description, job.settings["device"]["fp16"]
    provider = job.settings["device"]["provider"]
    with editing(job.model, adapted) as (model, serialise):
        graph = model.graph
        fed = {spec.name for spec in description.inputs}
        graph.inputs[:] = [value for value in graph.inputs if value.name in fed]
        model.ir_version = max(model.ir_version, 4)  # Before it, weights had to be inputs too.
        names = name_nodes(graph, description.nodes)
        successors = _successors(graph, names)
        annotate(model, job.model)
        if provider == "qnn":
            _refuse_empty_tensors(graph)
        beyond = _beyond_fp16(graph) if fp16 == "provider" else None
        halved = half.choose_nodes(graph) if fp16 == "graph" else []
        checks = Checks(graph, on_cpu=False)
        _add_guards(NanFlow(checks), job.settings["device"], set(halved))
        padding = list(_channel_padding(graph)) if provider == "webgpu" else []
        half.halve(checks, halved)
        for node, pads in padding:
            _pad_operands(checks, node, pads)
        if provider == "openvino":
            _keep_subgraphs_whole(graph)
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
        "kept": job.kept,
        "identity": xxhash.xxh3_128_hexdigest(identity.encode()),
    }
