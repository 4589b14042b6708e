"""SmoothQuant: moving the range of outlier channels from activations into weights."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from hal.plugin import Array
from hal_onnxruntime.tuning.calibration import ActivationStats
from hal_onnxruntime.tuning.layers import Layer, add_constant

_MIN_MAGNITUDE = 1e-3


def _smoothing_factors(readers: Sequence[Layer], peaks: Array, strength: float) -> Array:
    # Each output channel has its own scale, so a weight counts by its size within its row.
    rows = [np.abs(layer.weights) for layer in readers]
    weights = np.max(
        [(r / r.max(axis=1, keepdims=True, initial=1e-30)).max(axis=0) for r in rows], 0
    )
    activations = np.maximum(peaks / peaks.max(initial=1e-30), _MIN_MAGNITUDE)
    return np.asarray(activations**strength / np.maximum(weights, _MIN_MAGNITUDE) ** (1 - strength))


def _noise(readers: Sequence[Layer], peaks: Array, factors: Array) -> float:
    """In proportion to the squared error that rounding the input causes in the outputs."""
    reach = sum(np.square(layer.weights).sum(axis=0, dtype=np.float64) for layer in readers)
    return float((peaks / factors).max() ** 2 * (reach * factors**2).sum())


def _divided(graph: ir.Graph, readers: Sequence[Layer], factors: Array) -> ir.Value:
    """The readers' input over the factors, at no cost if a normalisation can absorb them."""
    source, name = readers[0].source, f"{readers[0].name}/smoothing"
    maker = source.producer()
    private = len(source.uses()) == len(readers) and not source.is_graph_output()
    if maker and private and maker.op_type == "LayerNormalization":
        parameters = [value and value.const_value for value in maker.inputs[1:]]
        if all(tensor is not None for tensor in parameters):
            for index, tensor in enumerate(parameters, 1):
                scaled = np.asarray(tensor) / factors
                maker.replace_input_with(index, add_constant(graph, f"{name}{index}", scaled))
            return source
    node = ir.node("Mul", [source, add_constant(graph, f"{name}/factors", 1 / factors)], name=name)
    node.outputs[0].name, node.outputs[0].type = f"{name}/output", ir.TensorType(ir.DataType.FLOAT)
    graph.insert_before(readers[0].node, node)
    return node.outputs[0]


def smooth(
    graph: ir.Graph,
    layers: Sequence[Layer],
    stats: Mapping[str, ActivationStats],
    strength: float,
    least_gain: float,
) -> dict[str, Array]:
    """Move the range of outlying channels from a product's input into its weights.

    An input has one scale for all its channels, so a few large ones leave the rest no precision.
    This is the method of SmoothQuant (Xiao et al., 2022). It can cost a multiplication on each
    run, so it is done only where it divides the noise by `least_gain`. It gives the factors used.
    """
    groups: dict[ir.Value, list[Layer]] = {}
    for layer in layers:
        if strength and not layer.is_convolution:
            groups.setdefault(layer.source, []).append(layer)
    applied = {}
    for readers in groups.values():
        peaks = stats[readers[0].name].peaks
        factors = _smoothing_factors(readers, peaks, strength)
        if _noise(readers, peaks, np.ones(1)) < least_gain * _noise(readers, peaks, factors):
            continue
        source = _divided(graph, readers, factors)
        for layer in readers:
            layer.node.replace_input_with(0, source)
            layer.set_weights(layer.weights * factors)
            applied[layer.name] = factors
    return applied
