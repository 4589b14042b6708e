"""Weights with a scale for each block, for models that are bound by memory, as decoders are.

MatMulNBits also rounds its input to int8, with a scale for each block of each row. So an outlier
harms only its own block, and the rows of a batch stay independent.
"""

import numpy as np
import onnx_ir as ir

from hal.plugin import Derivation, UnsupportedError
from hal.plugin.optimizations import insert, replace
from hal_onnxruntime.tuning.float_model import save
from hal_onnxruntime.tuning.layers import Layer
from hal_onnxruntime.tuning.quantisation import Quantisation

_MAX_ROWS = 16
"""With more than this many rows at a time, the kernel is slower than fp32."""
_MIN_VOCABULARY, _RESCORED = 8192, 64


def _block_product(work: Quantisation, layer: Layer, bits: int) -> ir.Value:
    size, (outputs, inputs) = work.recipe["block_size"], layer.weights.shape
    blocks = np.pad(layer.weights, ((0, 0), (0, -inputs % size))).reshape(outputs, -1, size)
    middle = 2 ** (bits - 1)
    # The peak takes the extra step that two's complement has on the negative side.
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=2, keepdims=True), axis=2)
    scales = np.where(np.abs(peaks) > 1e-20, peaks / -middle, np.float32(1))
    steps = np.minimum(np.rint(blocks / scales), middle - 1)
    bias = work.bias(layer, (steps * scales).reshape(outputs, -1)[:, :inputs])
    packed = (steps + middle).astype(np.uint8)
    if bits == 4:
        packed = packed[..., ::2] | packed[..., 1::2] << 4
    operands = (layer.source, packed, scales[..., 0], None, None, bias)
    sizes = {"K": inputs, "N": outputs, "bits": bits, "block_size": size}
    return insert(layer.node, "com.microsoft.MatMulNBits", *operands, **sizes, accuracy_level=4)


def _rescored(layer: Layer, logits: ir.Value) -> ir.Value:
    """With the largest logits computed again in fp32, which reads only their rows of weights."""
    node, last = layer.node, np.array([-1])
    top = insert(node, "TopK", logits, np.array([_RESCORED]), sorted=0).producer()
    assert top
    top.resize_outputs(2)
    rows = insert(node, "Gather", layer.weights, top.outputs[1])
    exact = insert(node, "MatMul", rows, insert(node, "Unsqueeze", layer.source, last))
    bias = insert(node, "Gather", layer.bias, top.outputs[1])
    exact = insert(node, "Add", insert(node, "Squeeze", exact, last), bias)
    return insert(node, "ScatterElements", logits, top.outputs[1], exact, axis=-1)


def quantise_in_blocks(job: Derivation) -> None:
    work = Quantisation(job)
    rows = [work.stats[layer.name].rows / len(job.samples) for layer in work.layers]
    if not rows or np.median(rows) > _MAX_ROWS:
        raise UnsupportedError(f"its layers take more than {_MAX_ROWS} rows at a time")
    for layer in work.layers:
        if layer.result.is_graph_output() and len(layer.weights) >= _MIN_VOCABULARY:
            result = _rescored(layer, _block_product(work, layer, work.recipe["head_bits"]))
        else:
            result = _block_product(work, layer, 8)
        replace(layer.result, result)
    save(job, work.model)
