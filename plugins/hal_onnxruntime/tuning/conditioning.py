"""Changes to a float model that make int8 cost it less accuracy."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from hal.plugin import Array
from hal_onnxruntime.tuning.calibration import Intake, in_blocks
from hal_onnxruntime.tuning.layers import Layer, add_constant

_FAINTEST = 1e-3


def _smoothing_factors(readers: Sequence[Layer], peaks: Array, strength: float) -> Array:
    # Each output channel has its own scale, so a weight counts by its size within its row.
    rows = [np.abs(layer.weights) for layer in readers]
    weights = np.max(
        [(r / r.max(axis=1, keepdims=True, initial=1e-30)).max(axis=0) for r in rows], 0
    )
    activations = np.maximum(peaks / peaks.max(initial=1e-30), _FAINTEST)
    return np.asarray(activations**strength / np.maximum(weights, _FAINTEST) ** (1 - strength))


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
    intakes: Mapping[str, Intake],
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
        peaks = intakes[readers[0].name].peaks
        factors = _smoothing_factors(readers, peaks, strength)
        if _noise(readers, peaks, np.ones(1)) < least_gain * _noise(readers, peaks, factors):
            continue
        source = _divided(graph, readers, factors)
        for layer in readers:
            layer.node.replace_input_with(0, source)
            layer.set_weights(layer.weights * factors)
            applied[layer.name] = factors
    return applied


def step_sizes(weights: Array, levels: int, per_channel: bool) -> Array:
    """The quantiser's step for each row of weights."""
    peaks = np.abs(weights).max(axis=1 if per_channel else None, keepdims=True, initial=1e-30)
    return np.broadcast_to(peaks / levels, (len(weights), 1))


def _compensated(steps: Array, covariance: Array, rows: int, levels: int) -> Array:
    """Round each input's weights in turn, passing the error on to inputs that move with it.

    This is the method of GPTQ (Frantar et al., 2022), within blocks to keep it quick.
    """
    size = covariance.shape[1]
    variance = np.einsum("bii->b", covariance)[:, None, None] / size
    # Few rows say little about a covariance, so it is trusted less.
    damping = np.abs(variance) * (0.02 + 0.25 * size / rows) + 1e-20
    inverse = np.linalg.inv(covariance.astype(np.float64) + damping * np.eye(size))
    lower = np.linalg.cholesky(inverse)
    lower = (lower / np.einsum("bii->bi", lower)[:, None, :]).astype(np.float32)
    blocks = in_blocks(steps)
    errors = np.zeros_like(blocks)
    for i in range(size):
        wanted = blocks[:, i] - (lower[:, i : i + 1, :i] @ errors[:, :i])[:, 0]
        # The largest weight stays, since the quantiser takes its step from that.
        settled = np.where(np.abs(blocks[:, i]) > levels - 1e-3, blocks[:, i], wanted)
        blocks[:, i] = np.clip(np.rint(settled), -levels, levels)
        errors[:, i] = wanted - blocks[:, i]
    return blocks.reshape(-1, len(steps))[: steps.shape[1]].T


def settle(layer: Layer, intake: Intake, factors: Array, levels: int, per_channel: bool) -> Array:
    """The multiple of its step that each weight is best moved to, before the quantiser rounds."""
    weights = layer.weights.reshape(len(layer.weights), -1)
    steps = weights / step_sizes(weights, levels, per_channel)
    if layer.groups > 1:
        return np.asarray(np.rint(steps), np.int8)
    scale = in_blocks(np.broadcast_to(1 / factors, (1, weights.shape[1])))
    covariance = intake.covariance * scale * scale.transpose(0, 2, 1)
    try:
        return _compensated(steps, covariance, intake.rows, levels).astype(np.int8)
    except np.linalg.LinAlgError:  # Inputs that never vary have no covariance to speak of.
        return np.asarray(np.rint(steps), np.int8)


def correct(layer: Layer, moved: Array, mean_input: Array) -> None:
    """Take the moved weights, and add to the bias what they lose on the mean input."""
    lost = layer.weights.reshape(moved.shape) - moved
    by_group = lost.reshape(layer.groups, -1, moved.shape[1])
    layer.add_to_bias((by_group @ mean_input.reshape(layer.groups, -1, 1)).reshape(-1))
    layer.set_weights(moved.reshape(layer.weights.shape))
