"""Each layer's sensitivity to quantisation: the error in the outputs when it alone is int8.

One model has every layer both ways behind a switch, so that trying a layer costs only a run.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import Derivation
from hal.plugin.optimizations import add_constant, fix_noise
from hal_onnxruntime.tuning.float_model import runner
from hal_onnxruntime.tuning.int8 import Grid, calibrate, rounded_because_of
from hal_onnxruntime.tuning.layers import Layer
from hal_onnxruntime.tuning.quantisation import Quantisation

_SECONDS = 15
_MOST_SAMPLES = 8
# Leaving even a tiny layer in float costs the conversions around it.
_LEAST_COST = 0.005


def _rounding(value: ir.Value, grid: Grid | None) -> list[ir.Node]:
    if grid is None:
        integers = ir.node("DynamicQuantizeLinear", [value], num_outputs=3)
        return [integers, ir.node("DequantizeLinear", integers.outputs)]
    constants = [ir.node("Constant", [], {"value": ir.tensor(number)}) for number in grid]
    parameters = [node.outputs[0] for node in constants]
    integers = ir.node("QuantizeLinear", [value, *parameters])
    return [*constants, integers, ir.node("DequantizeLinear", [integers.outputs[0], *parameters])]


def _branch(name: str, nodes: list[ir.Node]) -> ir.Graph:
    for index, node in enumerate(nodes):
        node.name = f"{name}/{index}"
        for position, value in enumerate(node.outputs):
            value.name = f"{node.name}/{position}"
    nodes[-1].outputs[0].type = ir.TensorType(ir.DataType.FLOAT)
    return ir.Graph([], nodes[-1].outputs, nodes=nodes, name=name)


def _choose(value: ir.Value, switch: ir.Value, lossy: list[ir.Node], exact: ir.Node) -> None:
    """From here on, the value is the result of the lossy nodes or of the exact one."""
    graph, node = switch.graph, value.producer()
    assert graph is not None
    assert node
    name = f"{switch.name}/{len(graph)}"
    branches = {
        "then_branch": _branch(f"{name}/int8", lossy),
        "else_branch": _branch(f"{name}/float", [exact]),
    }
    choice = ir.node("If", [switch], branches, name=name)
    graph.insert_after(node, choice)
    for reader, index in list(value.uses()):
        if reader not in (*lossy, exact):
            reader.replace_input_with(index, choice.outputs[0])
    graph.outputs[:] = [choice.outputs[0] if x is value else x for x in graph.outputs]


def _add_switch(
    work: Quantisation, layer: Layer, before: Grid | None, after: Mapping[ir.Value, Grid]
) -> str:
    graph, node = work.model.graph, layer.node
    switch = ir.val(f"{layer.name}/switch", ir.DataType.BOOL, ir.Shape([]))
    graph.inputs.append(switch)
    for value, grid in after.items():
        _choose(value, switch, _rounding(value, grid), ir.node("Identity", [value]))
    weights = add_constant(graph, layer.stored_form(work.weights(layer).rounded))
    lossy = _rounding(layer.source, before)
    inputs = [lossy[-1].outputs[0], weights, *node.inputs[2:]]
    lossy.append(ir.node(node.op_type, inputs, dict(node.attributes)))
    exact = ir.node(node.op_type, node.inputs, dict(node.attributes))
    _choose(node.outputs[0], switch, lossy, exact)
    graph.remove(node, safe=True)
    return switch.name or ""


def _relative_error(actual: Any, expected: Any) -> float:
    """The squared error as a share of the output's own variation, or the share of wrong labels."""
    if actual.shape != expected.shape:
        return 1
    if expected.dtype.kind != "f":
        return float(np.mean(actual != expected))
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    error = np.square(a - b).mean() / (np.square(b).mean() + 1e-30)
    return float(np.nan_to_num(error, nan=1e6, posinf=1e6))


def _judged(outputs: Sequence[Any]) -> list[int]:
    """Which outputs to compare. Labels say less than scores do, so they are a last resort."""
    arrays = [n for n, x in enumerate(outputs) if isinstance(x, np.ndarray) and x.size]
    return [n for n in arrays if outputs[n].dtype.kind == "f"] or arrays


def rank_layers(job: Derivation) -> list[tuple[str, float]]:
    if job.parameters.keys() & {"block_size", "hard_swish", "merged_tokens"}:
        return []  # Their error lies elsewhere, and each has a milder recipe.
    work = Quantisation(job)
    if job.model.description.random:
        fix_noise(work.model)
    layers = work.layers
    rounds_results = work.static and not work.recipe.get("fused")
    after = rounded_because_of(work.model.graph, layers) if rounds_results else {}
    grids = calibrate(work) if work.static else {}
    around = [(grids.get(x.source), {v: grids[v] for v in after.get(x, ())}) for x in layers]
    costs = np.array([work.costs[layer.name] for layer in layers])
    switches = [_add_switch(work, x, *each) for x, each in zip(layers, around, strict=True)]
    run = runner(job, work.model, list(work.model.graph.outputs))
    all_off = dict.fromkeys(switches, np.array(False))
    errors, deadline = np.full(len(layers), 1e-30), time.monotonic() + _SECONDS
    # Each sample costs a run for every layer, so the small ones go first.
    for feeds in sorted(job.samples[:_MOST_SAMPLES], key=lambda x: sum(map(np.size, x.values()))):
        expected = run(feeds | all_off)
        for index, on in enumerate(switches):
            actual = run(feeds | all_off | {on: np.array(True)})
            errors[index] += sum(_relative_error(actual[n], expected[n]) for n in _judged(expected))
        if time.monotonic() > deadline:
            break
    order = np.argsort(-errors / (costs / costs.sum() + _LEAST_COST))
    return [(layers[index].name, float(errors[index] / errors.sum())) for index in order]
