"""`submit` and `map`, and the options that they obey."""

from collections.abc import Sequence

import numpy as np

import hal
from hal_conformance import layers, plain
from hal_conformance.builder import NumpyNet, Sample
from hal_conformance.case import OptionTest, Target, contract, expect, option, raises
from hal_conformance.observe import busy_threads
from hal_conformance.plain import expect_outputs, expect_right


def _requests() -> list[Sample]:
    return [plain.mlp(batch=1, draw=draw, dynamic=True) for draw in range(12)]


def _expect_mapped(session: "hal.Session", samples: list[Sample]) -> None:
    results = list(session.map(sample.feeds for sample in samples))
    expect(len(results) == len(samples), f"{len(samples)} requests gave {len(results)} results")
    for position, (outputs, sample) in enumerate(zip(results, samples, strict=True)):
        expect_outputs(outputs, sample, f"in result {position} of map")


@contract(quick=True)
def submit_and_map(target: Target) -> None:
    samples = _requests()
    with target.load(samples[0].model) as session:
        x, futures = samples[0].feeds["x"].copy(), []
        for sample in samples:
            x[...] = sample.feeds["x"]  # The caller may reuse its array at once.
            futures.append(session.submit(x))
        bad = session.submit({})
        for future, sample in zip(futures, samples, strict=True):
            expect_outputs(future.result(), sample, "from submit")
        with raises(hal.InputError, "a submitted request with no inputs"):
            bad.result()
        _expect_mapped(session, samples)


@option("streams")
def keep_the_order(test: OptionTest) -> None:
    samples = _requests()
    with test.load(samples[0].model, streams=3) as session:
        _expect_mapped(session, samples)


@option("streams", alone=True)
def share_the_work(test: OptionTest) -> None:
    sample = plain.long_running(test.target)
    with test.load(sample.model, streams=2, threads=2) as session:
        working = busy_threads(lambda: list(session.map([sample.feeds] * 4)), at_least=2)
    expect(len(working) >= 2, f"there are 2 streams, and {len(working)} threads worked")


@option("max_batch", quick=True)
def joins_requests(test: OptionTest) -> None:
    samples = _requests()
    with test.load(samples[0].model, max_batch=4, profiling=True) as session:
        _expect_mapped(session, samples)
        first = len(session.profile().runs)  # It includes a check of a request by itself.
        _expect_mapped(session, samples)
        runs = len(session.profile().runs) - first
    expect(runs == 3, f"max_batch is 4, and 12 requests took {runs} runs")


@option("max_batch")
def leaves_mixed_rows_apart(test: OptionTest) -> None:
    nets = [NumpyNet(draw=draw, dynamic=True) for draw in range(4)]
    samples = [net.sample(layers.softmax(net, net.input(3), axis=0)) for net in nets]
    with test.target.load(samples[0].model, max_batch=4) as session:
        _expect_mapped(session, samples)
        status = session.report["max_batch"].status
    expect(status == "unsupported", f"max_batch is {status} for a Softmax across the batch")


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


@option("parallel_groups")
def keep_each_row_in_its_place(test: OptionTest) -> None:
    sample = attention([64, 4, 4, 4] * 64 + [16] * 208)
    with test.load(sample.model, trim_padding=True, parallel_groups=2, threads=2) as session:
        expect_right(session, sample)
