"""Carrying out an int8 recipe."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from hal.plugin import Array, Derivation, UnsupportedError
from hal_onnxruntime.tuning import calibration, gptq, smoothquant
from hal_onnxruntime.tuning.float_model import finished, float_model
from hal_onnxruntime.tuning.layers import Layer, find_layers

# Between two int8 convolutions, these stay in int8 too, or the conversions would undo the gain.
_GLUE = {"Add", "AveragePool", "Clip", "Concat", "MaxPool", "Relu", "Resize"}
_SLIGHT_SHARE = 0.01
_OPSET_FOR_DYNAMIC, _OPSET_FOR_STATIC = 11, 13


class Quantisation:
    """One recipe on its own copy of the model, smoothed and ready to quantise."""

    def __init__(self, job: Derivation) -> None:
        self.job = job
        recipe = job.parameters
        self.static = recipe["ranges"] is not None
        self.model = float_model(job, _OPSET_FOR_STATIC if self.static else _OPSET_FOR_DYNAMIC)
        graph = self.model.graph
        layers = [x for x in find_layers(graph) if self.static or not x.is_convolution]
        if not layers:
            raise UnsupportedError("it has no float32 layer with constant weights to quantise")
        self.stats = self._remembered(
            "stats", lambda: calibration.activation_stats(job, self.model, layers)
        )
        self.costs = {x.name: x.multiply_adds(self.stats[x.name].size) for x in layers}
        self.layers = [x for x in layers if x.name not in job.keep_float and self._worth_it(x)]
        self._factors = smoothquant.smooth(
            graph, self.layers, self.stats, recipe["smoothing"], recipe["least_gain"]
        )

    def _worth_it(self, layer: Layer) -> bool:
        rows = self.stats[layer.name].rows
        # A classifier's head sees one row of each sample, too few to fix a range, and costs little.
        head = rows <= len(self.job.samples) and not layer.is_convolution
        slight = self.costs[layer.name] < _SLIGHT_SHARE * sum(self.costs.values())
        return rows > 0 and not (self.static and head and slight)

    def _remembered(self, what: object, make: Callable[[], Any]) -> Any:
        key = (what, self.static)
        if key not in self.job.memo:
            self.job.memo[key] = make()
        return self.job.memo[key]

    def rounded(self, layer: Layer) -> Array:
        """The layer's weights as int8 will have them, one row for each output channel."""
        recipe = self.job.parameters
        levels, per_channel = 64 if recipe["reduce_range"] else 127, recipe["per_channel"]
        weights = layer.weights.reshape(len(layer.weights), -1)
        sizes = gptq.step_sizes(weights, levels, per_channel)
        if not recipe["correction"]:
            return np.asarray(np.rint(weights / sizes) * sizes)
        stats, factors = self.stats[layer.name], self._factors.get(layer.name, np.ones(1))
        steps = self._remembered(
            (layer.name, levels, per_channel, factors.tobytes()),
            lambda: gptq.gptq_round(layer, stats, factors, levels, per_channel),
        )
        return np.asarray(steps * sizes)

    def mean_input(self, layer: Layer) -> Array:
        return np.asarray(self.stats[layer.name].mean / self._factors.get(layer.name, 1))

    def ranges(self, values: Sequence[ir.Value]) -> dict[str, tuple[float, float]]:
        found = calibration.tensor_stats(self.job, self.model, values)
        choose = calibration.RANGES[self.job.parameters["ranges"]]
        return {name: choose(stats) for name, stats in found.items()}


def _data(node: ir.Node) -> list[ir.Value]:
    inputs = node.inputs[:1] if node.op_type in ("Clip", "Resize") else node.inputs
    return [value for value in inputs if value]


def _glue(graph: ir.Graph, layers: Sequence[Layer]) -> Iterator[ir.Node]:
    in_int8 = {layer.node.outputs[0] for layer in layers if layer.is_convolution}
    for node in graph:
        if node.op_type in _GLUE and not node.domain and in_int8.issuperset(_data(node)):
            in_int8.add(node.outputs[0])
            yield node


def _quantise_statically(work: Quantisation, correct: Callable[[], None]) -> None:
    from onnxruntime import quantization as tool

    nodes = [*(layer.node for layer in work.layers), *_glue(work.model.graph, work.layers)]
    reads = [value for node in nodes for value in _data(node) if value.const_value is None]
    ranges = work.ranges(list(dict.fromkeys([*reads, *(node.outputs[0] for node in nodes)])))
    correct()
    recipe, saved = work.job.parameters, work.job.target.with_suffix(".ranges")
    tool.save_tensors_data(
        tool.calibrate.TensorsData(
            tool.CalibrationMethod.MinMax,
            {name: tuple(map(np.float32, pair)) for name, pair in ranges.items()},
        ),
        saved,
    )
    tool.quantize_static(
        finished(work.model),
        work.job.target,
        calibration_cache_path=saved,
        nodes_to_quantize=[node.name for node in nodes],
        per_channel=recipe["per_channel"],
        reduce_range=recipe["reduce_range"],
        activation_type=tool.QuantType.QUInt8,
        # A matrix product can give floats at no cost, which saves a rounding.
        extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
    )


def _quantise_dynamically(work: Quantisation, correct: Callable[[], None]) -> None:
    from onnxruntime import quantization as tool

    correct()
    # The quantiser turns a Gemm into a MatMul of this name.
    names = [name for layer in work.layers for name in (layer.name, f"{layer.name}_MatMul")]
    tool.quantize_dynamic(
        finished(work.model),
        work.job.target,
        op_types_to_quantize=["MatMul"],
        nodes_to_quantize=names,
        per_channel=work.job.parameters["per_channel"],
        reduce_range=work.job.parameters["reduce_range"],
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def quantise(job: Derivation) -> None:
    logging.disable(logging.WARNING)  # Its advice to simplify the model first has been taken.
    work = Quantisation(job)

    def correct() -> None:
        for layer in work.layers if job.parameters["correction"] else ():
            gptq.correct_bias(layer, work.rounded(layer), work.mean_input(layer))

    (_quantise_statically if work.static else _quantise_dynamically)(work, correct)
