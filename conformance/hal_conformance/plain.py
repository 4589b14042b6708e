"""Models so plain that every backend must run them, and checking a session against one."""

from timeit import timeit
from typing import Any

import hal
from hal_conformance import layers, recorder
from hal_conformance.builder import NumpyNet, Sample
from hal_conformance.case import Target, Wrong
from hal_conformance.comparison import Tolerance, outputs_difference

OPERATORS = frozenset({"Add", "Conv", "MatMul", "Mul", "Relu"})

FP32 = Tolerance(rtol=0, atol=1e-7, rounding=5e-5)
"""Wide enough for any order of summing in fp32, and too narrow for fp16, bf16 or TF32."""
REDUCED = Tolerance(rtol=0, rounding=5e-2)
_LONG_RUN = 0.03


def mlp(seed: int = 0, **inputs: Any) -> Sample:
    net = NumpyNet(seed, **inputs)
    return net.sample(layers.unary(net, "Relu", layers.dense(net, net.input(8), 8)))


def cnn(channels: int, height: int, width: int, **inputs: Any) -> Sample:
    net = NumpyNet(**inputs)
    return net.sample(layers.conv(net, net.input(channels, height, width), channels))


def sensitive() -> Sample:
    """Large enough for a runtime to take its low-precision shortcuts, if it is going to."""
    net = NumpyNet(batch=1)
    features = layers.conv(net, layers.conv(net, net.input(16, 16, 16), 16), 16, size=5)
    rows = net.feed(net.random.standard_normal((32, 128), "float32"), "rows")
    return net.sample(features, layers.matmul(net, rows, 128))


def busy(depth: int = 2) -> Sample:
    """Much arithmetic on little data, so that a run's time is the runtime's own."""
    net = NumpyNet(batch=128)
    x = layers.matmul(net, net.input(4), 384)
    weight = net.weight(384, 384, scale=(2 / 384) ** 0.5)
    for _ in range(depth):
        x = layers.unary(net, "Relu", layers.binary(net, "MatMul", x, weight))
    return net.sample(layers.matmul(net, x, 4))


def long_running(target: Target) -> Sample:
    """A `busy` model that takes this backend long enough for handing work on not to count."""
    light = busy()
    with target.load(light.model) as session:
        slow = all(timeit(lambda: session.run(light.feeds), number=1) > _LONG_RUN for _ in range(3))
    return light if slow else busy(depth=32)


def expect_outputs(
    outputs: dict[str, Any], sample: Sample, when: str = "", tolerance: Tolerance = FP32
) -> None:
    how = outputs_difference(outputs, list(sample.expected.values()), tolerance)
    if list(outputs) != list(sample.expected):
        how = f"the outputs are {list(outputs)}, expected {list(sample.expected)}"
    if how:
        raise Wrong(f"{when}, {how}" if when else how)


def expect_right(
    session: "hal.Session", sample: Sample, when: str = "", tolerance: Tolerance = FP32
) -> dict[str, Any]:
    """Run the sample, on copies of its inputs in case the backend changes them."""
    recorder.expect(sample.model, sample.feeds, sample.expected, tolerance)
    outputs = session.run({name: array.copy() for name, array in sample.feeds.items()})
    expect_outputs(outputs, sample, when, tolerance)
    return outputs


def expect_model_right(target: Target, *samples: Sample, tolerance: Tolerance = FP32) -> None:
    """Load the model that the samples share, and run each."""
    recorder.expect(samples[0].model, samples[0].feeds, samples[0].expected, tolerance)
    with target.load(samples[0].model) as session:
        for sample in samples:
            shapes = [list(array.shape) for array in sample.feeds.values()]
            expect_right(session, sample, f"for inputs of the shapes {shapes}", tolerance)
