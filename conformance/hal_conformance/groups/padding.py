"""`trim_padding`."""

from collections.abc import Sequence

import numpy as np

from hal_conformance import layers
from hal_conformance.builder import NumpyNet, Sample
from hal_conformance.case import expect
from hal_conformance.option_test import OptionTest, option
from hal_conformance.plain import expect_outputs, expect_right


def attention(lengths: Sequence[int], padded_to: int = 0) -> Sample:
    """One masked layer, with the zeros that `trim_padding` gives at padded positions."""
    net = NumpyNet(batch=len(lengths), draw=sum(lengths), dynamic=True)
    real = np.arange(padded_to or max(lengths)) < np.array(lengths)[:, None]
    x, mask = net.input(real.shape[1], 8), net.feed(real.astype(np.float32), "keep")
    keys = layers.transpose(net, layers.matmul(net, x, 8), 0, 2, 1)
    scores = net.node("MatMul", [x, keys], x.value @ keys.value)
    hidden = layers.binary(net, "Sub", mask, net.constant(1))
    bias = layers.binary(net, "Mul", hidden, net.constant(1e4))
    bias = net.node("Unsqueeze", [bias, net.constant([1], np.int64)], bias.value[:, None])
    weights = layers.softmax(net, layers.binary(net, "Add", scores, bias))
    sample = net.sample(net.node("MatMul", [weights, x], weights.value @ x.value * real[..., None]))
    for value in (*sample.model.graph.input, *sample.model.graph.output):
        value.type.tensor_type.shape.dim[1].dim_param = "positions"
    return sample


@option("trim_padding", quick=True)
def keeps_real_positions(test: OptionTest) -> None:
    sample = attention([3, 11], padded_to=40)
    with test.load(sample.model, trim_padding=True) as session:
        expect_right(session, sample)


@option("trim_padding")
def joins_unequal_lengths(test: OptionTest) -> None:
    samples = [attention([length]) for length in (5, 8, 6, 7)]
    requests = [sample.feeds for sample in samples]
    with test.load(samples[0].model, trim_padding=True, max_batch=4, profiling=True) as session:
        for outputs, sample in zip(session.map(requests), samples, strict=True):
            expect_outputs(outputs, sample, "from map")
        first = len(session.profile().runs)  # It includes a check of a request by itself.
        list(session.map(requests))
        runs = len(session.profile().runs) - first
    expect(runs == 1, f"max_batch is 4, and 4 requests of unequal length took {runs} runs")
