"""Writing a model in static or dynamic int8.

Static int8 has two forms. ONNX Runtime's convolutions give int8, so their outputs are quantised
too. In the "fused" form only the inputs of layers are, for runtimes that apply a convolution's
activation and the next rounding before they store its result.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import Array, Derivation
from hal.plugin.graph import SHAPES, attributes
from hal.plugin.optimizations import insert, made_by, only_reader, replace
from hal_onnxruntime.tuning.float_model import save
from hal_onnxruntime.tuning.hard_swish import costly_activations
from hal_onnxruntime.tuning.layers import Layer, deciding_sizes
from hal_onnxruntime.tuning.quantisation import Quantisation, Weights
from hal_onnxruntime.tuning.token_merging import merge_tokens

# Between two int8 convolutions, these stay in int8 too, or the conversions would undo the gain.
_MOVES = ("DepthToSpace", "Reshape", "Slice", "Transpose")
_KEEP_SCALE = ("MaxPool", "Resize", *_MOVES)
_GLUE = ("Add", "AveragePool", "Concat", "LeakyRelu", *_KEEP_SCALE)
_ZERO_BELOW = {"Gelu": -4.0, "HardSwish": -3.0}

Grid = tuple[Array, Array]
"""An activation's scale and zero point."""


def _integer_product(layer: Layer, weights: Weights, source: Sequence[Any]) -> None:
    """The runtime's own operator, which also adds the bias. `source` is in uint8, with its grid."""
    integers, scale, zero = source
    channels_last = [0, *range(2, layer.weights.ndim), 1]
    if layer.is_convolution:  # The runtime's int8 convolutions are in that layout, so these cancel.
        integers = insert(layer.node, "Transpose", integers, perm=channels_last)
    matrix = weights.integers.reshape(len(weights.scales), -1).T
    operands = (integers, matrix, scale, weights.scales, zero, None, weights.bias)
    result = insert(layer.node, "com.microsoft.MatMulIntegerToFloat", *operands)
    if layer.is_convolution:
        result = insert(layer.node, "Transpose", result, perm=np.argsort(channels_last).tolist())
    replace(layer.result, result)
    if gelu := only_reader(result, "Gelu"):  # This form is 1.8 times as quick, and within 0.0005.
        gelu.attributes.add(ir.AttrString("approximate", "tanh"))
    residual = only_reader(result, "Add")
    if residual and only_reader(residual.outputs[0], "LayerNormalization"):
        residual.op_type = "Sum"  # Or the two are fused into a kernel that is slower than both.


def _is_product(layer: Layer) -> bool:
    """A 1x1 convolution before a float operator is one too: its result then needs no rounding."""
    node, weights = layer.node, layer.weights
    if not layer.is_convolution:
        return True
    plain = {*node.attributes.get_ints("strides", [1]), layer.groups, *weights.shape[2:]} == {1}
    readers = {reader.op_type for reader in layer.result.consumers()}
    padded = any(node.attributes.get_ints("pads", ()))
    return plain and not padded and readers.isdisjoint({"Clip", "Conv", "Relu", *_GLUE})


def quantise_dynamically(job: Derivation) -> None:
    work, quantised = Quantisation(job), {}
    if share := work.recipe.get("merged_tokens"):
        merge_tokens(work.model, share)
    for layer in work.layers:
        if layer.source not in quantised:
            node = ir.node("DynamicQuantizeLinear", [layer.source], num_outputs=3)
            layer.node.prepend(node)
            quantised[layer.source] = node.outputs
        _integer_product(layer, work.weights(layer), quantised[layer.source])
    save(job, work.model)


def _after_clamp(value: ir.Value) -> ir.Value:
    """Quantising clamps too, so a Relu or Clip before it costs nothing."""
    clamp = only_reader(value, "Relu", "Clip")
    return clamp.outputs[0] if clamp else value


def _data(node: Any) -> Any:
    return node.inputs[:1] if node.op_type in _KEEP_SCALE else node.inputs


def _computed_in_int8(graph: ir.Graph, layers: Sequence[Layer]) -> list[ir.Value]:
    """What convolutions give, and what stays in int8 from one to the next."""
    convolutions = [layer for layer in layers if layer.is_convolution]
    sources = {layer.source for layer in convolutions}
    found = {_after_clamp(layer.result): None for layer in convolutions if not _is_product(layer)}
    glue = [node for node in graph if node.op_type in _GLUE and not node.domain]
    upstream = set(sources)
    for node in reversed(glue):
        if _after_clamp(node.outputs[0]) in upstream:
            upstream.update(_data(node))
    for node in glue:
        # A detector's head reshapes its boxes and scores to join them, and they differ in range.
        leaves = node.op_type in _MOVES and node.outputs[0] not in upstream
        if not leaves and all(x in found or x in sources for x in _data(node)):
            found[_after_clamp(node.outputs[0])] = None
    return list(found)


def _between_layers(graph: ir.Graph, layers: Sequence[Layer]) -> list[ir.Value]:
    sources = (layer.source for layer in layers if layer.is_convolution)
    return list(dict.fromkeys([*sources, *_computed_in_int8(graph, layers)]))


def rounded_because_of(graph: ir.Graph, layers: Sequence[Layer]) -> dict[Layer, list[ir.Value]]:
    """Each convolution's result, and the tensors that it is the first to keep in int8."""
    unclaimed, claims = _between_layers(graph, layers), {}
    for layer in (layer for layer in layers if not _is_product(layer)):
        without = set(_between_layers(graph, [x for x in layers if x is not layer]))
        own = (x for x in unclaimed if x not in without and x is not layer.source)
        claims[layer] = list(dict.fromkeys([_after_clamp(layer.result), *own]))
        unclaimed = [x for x in unclaimed if x in without]
    return claims


def _rectified(layers: Sequence[Layer]) -> Iterator[ir.Value]:
    """The inputs that come from a Relu. With no zero point, a residual sum takes them in int8."""
    for layer in layers:
        pool = made_by(layer.source, "MaxPool")
        if made_by(pool.inputs[0] if pool else layer.source, "Relu"):
            yield from (*(pool.inputs if pool else ()), layer.source)


def _shared(work: Quantisation) -> list[ir.Value]:
    """The readers of these take them rounded. Other inputs are rounded for their layers alone."""
    if work.recipe.get("fused"):
        return list(_rectified(work.layers))
    return _between_layers(work.model.graph, work.layers)


def calibrate(work: Quantisation) -> dict[ir.Value, Grid]:
    """For every tensor that static int8 rounds."""
    grids: dict[ir.Value, Grid] = {}
    shared = _shared(work)
    values = list(dict.fromkeys([*shared, *(layer.source for layer in work.layers)]))
    for value, (low, high) in work.ranges(values).items():
        if activation := only_reader(value, *_ZERO_BELOW):
            low = max(low, _ZERO_BELOW[activation.op_type])
        scale = (high - low) / 255 if high - low > 1e-20 else 1
        grids[value] = np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)
    for node in work.model.graph:
        if node.op_type in _KEEP_SCALE and node.inputs[0] in shared and node.outputs[0] in grids:
            grids[node.outputs[0]] = grids[node.inputs[0]]
    return grids


def _in_qdq_form(layer: Layer, weights: Weights, source: ir.Value, scale: Array) -> None:
    node, zeros = layer.node, np.zeros(len(weights.scales), np.int8)
    if layer.is_convolution:
        kernel = insert(node, "DequantizeLinear", weights.integers, weights.scales, zeros, axis=0)
        steps = np.rint(weights.bias / (scale * weights.scales)).astype(np.int32)
        bias = insert(node, "DequantizeLinear", steps, scale * weights.scales, axis=0)
        result = insert(node, "Conv", source, kernel, bias, **attributes(node))
    else:
        kernel = insert(node, "DequantizeLinear", weights.integers.T, weights.scales, zeros, axis=1)
        result = insert(node, "Add", insert(node, "MatMul", source, kernel), weights.bias)
    replace(layer.result, result)


def _round_for(readers: Sequence[tuple[ir.Node, int]], grid: Grid) -> None:
    """Put a QuantizeLinear and a DequantizeLinear before readers of one value, given in order."""
    first, index = readers[0]
    integers = insert(first, "QuantizeLinear", first.inputs[index], *grid)
    rounded = insert(first, "DequantizeLinear", integers, *grid)
    for node, index in readers:
        node.replace_input_with(index, integers if node.op_type in SHAPES else rounded)


def quantise_statically(job: Derivation) -> None:
    work = Quantisation(job)
    graph, fused = work.model.graph, work.recipe.get("fused")
    layers = {layer.node: layer for layer in work.layers}
    shared = set(_shared(work))
    # A convolution that is kept in float reads a float where there is one.
    only_rounded = shared if fused else set(_computed_in_int8(graph, work.layers))
    hard = costly_activations(work, share) if (share := work.recipe.get("hard_swish")) else []
    grids = calibrate(work)
    scales = {node: grids[layer.source][0] for node, layer in layers.items()}
    readers: dict[ir.Value, list[tuple[ir.Node, int]]] = {}
    exact = deciding_sizes(graph)
    for node in (node for node in graph if node not in exact):
        rounded = only_rounded if node.op_type == "Conv" else shared
        for index, value in enumerate(node.inputs):
            if value in grids and (value in rounded or node in layers):
                readers.setdefault(value, []).append((node, index))
    products = [] if fused else list(filter(_is_product, work.layers))
    for value, uses in readers.items():
        _round_for(uses, grids[value])
    for activation in hard:
        activation.approximate()
    for node, layer in layers.items():
        weights = work.weights(layer, float(scales[node]))
        if layer in products:
            _integer_product(layer, weights, made_by(layer.source, "DequantizeLinear").inputs)
        else:
            _in_qdq_form(layer, weights, layer.source, scales[node])
    save(job, work.model)
