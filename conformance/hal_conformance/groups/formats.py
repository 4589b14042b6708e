"""Which cases run on models of which format, and the contract on what only .tflite models have."""

import contextlib
import dataclasses
import fnmatch
import functools
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

import hal
from hal.config.backend import Backend
from hal.tensors import Array
from hal_conformance import layers, plain
from hal_conformance.builder import NumpyNet, Sample
from hal_conformance.case import Case, Check, Target, contract, expect, raises
from hal_conformance.comparison import Tolerance
from hal_conformance.plain import expect_right
from hal_conformance.tflite_form import VALID, TFLiteNet, as_tflite

# These are about ONNX itself, or need operators that the suite can't write in the other format.
_ONLY_ONNX = """
contract.external_weights contract.awkward_paths contract.files_linked_* contract.newest_versions
contract.weights_listed_as_inputs contract.opset_* contract.sequence_output contract.stale_*
contract.unknown_operator contract.dtype_string contract.integer* contract.quantised_*
contract.only_weights_* contract.verified_* contract.nan_in_* contract.nan_beside_padding
contract.empty_*_in* contract.empty_*_of_* contract.nan_into_* contract.nan_from_*_arg_max
options.force_unsupported.* options.fallback.* options.embedded_tuning.* options.trim_padding.*
options.parallel_groups.*
"""
# What a backend does whatever the format has been seen with ONNX, if it takes that.
_IN_BOTH = """
contract.names_and_order contract.awkward_names contract.channels_first contract.scalars
contract.broadcasting contract.outputs_* contract.unused_input contract.bad_inputs
contract.model_sources contract.placement contract.dtype_* contract.true_fp32 contract.fp32_range
contract.nan_through_* contract.nan_from_log_* contract.overflow_*
options.cpu_fp16.* options.verify.* options.profiling.* graphs.*net graphs.perceptron
graphs.transformer graphs.random.0[01][0-35-8]
"""


def _among(case: Case, patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(case.name, pattern) for pattern in patterns.split())


def _on_tflite(check: Check, target: Target) -> None:
    check(dataclasses.replace(target, format="tflite"))


def in_formats_of(backend: Backend, cases: Iterable[Case]) -> Iterator[Case]:
    """A backend that takes both formats gets some cases twice, the second as `NAME.tflite`."""
    onnx, tflite = (name in backend.formats for name in ("onnx", "tflite"))
    for case in cases:
        if case.name.startswith("contract.tflite_"):
            yield from [case] * tflite
            continue
        yield from [case] * onnx
        if tflite and not _among(case, _ONLY_ONNX):
            case = dataclasses.replace(case, check=functools.partial(_on_tflite, case.check))
            if not onnx:
                yield case
            elif _among(case, _IN_BOTH):
                name = f"{case.name}.tflite"
                yield dataclasses.replace(case, name=name, refusable=True, quick=False)


def _int8_layers(widths: list[int], draw: int = 0, softmax: bool = False) -> Sample:
    """Dense layers, and their results in exact arithmetic, rounded to the nearest step."""
    net, random = TFLiteNet(), np.random.default_rng(0)
    fed = np.random.default_rng([1, draw]).integers(-128, 128, (4, widths[0]), np.int8)
    steps, step, zero = fed.astype(float), 1 / 64, 3
    x = net.tensor("x", fed.shape, np.int8, scale=step, zero_point=zero)
    net.inputs.append(x)
    for depth, width in itertools.pairwise(widths):
        weights = random.integers(-127, 128, (width, depth), np.int8)
        bias, scale = random.integers(-500, 500, width, np.int32), depth**-0.5 / 64
        x = net.op("FULLY_CONNECTED", x, weights, bias, shape=(len(fed), width))
        for index, its in zip(net.operators[-1].inputs[1:], (scale, scale * step), strict=True):
            net.tensors[index].scale = its
        net.tensors[x].scale, net.tensors[x].zero_point = step, zero
        steps = np.clip(np.rint(((steps - zero) @ weights.T + bias) * scale) + zero, -128, 127)
    if softmax:
        x = net.op("SOFTMAX", x, beta=40.0)
        net.tensors[x].scale, net.tensors[x].zero_point = 1 / 256, -128
    net.tensors[x].name = "y"
    net.outputs.append(x)
    return Sample(net.serialised(), {"x": fed}, {"y": steps.astype(np.int8)})  # type: ignore[arg-type]


@contract(refusable=True, quick=True)
def tflite_int8(target: Target) -> None:
    sample = _int8_layers([64, 32])
    with target.load(sample.model) as session:
        y, expected = session.run(sample.feeds)["y"], sample.expected["y"]
    expect((y.dtype, y.shape) == (expected.dtype, expected.shape), f"it gave {y.dtype}{y.shape}")
    apart = abs(y.astype(int) - expected).max()
    expect(apart <= 1, f"an int8 layer's result is {apart} steps from the exact one")


@contract(refusable=True)
def tflite_int8_rounding_is_no_mismatch(target: Target) -> None:
    """A steep Softmax makes many steps of the one by which two right results may differ."""
    for first in range(0, 12, 3):
        samples = [_int8_layers([32] * 8, first + draw, softmax=True) for draw in range(3)]
        with target.load(samples[0].model, verify=True, cache=False, cache_dir=None) as session:
            for sample in samples:
                session.run(sample.feeds)
            reason = session.report["verify"].reason
        expect("switched off" not in reason, f"rounding was taken for a fault: {reason}")


@contract(quick=True)
def tflite_channels_last(target: Target) -> None:
    net, random = TFLiteNet(), np.random.default_rng(0)
    image, weights = (random.standard_normal(shape, "f4") for shape in [(1, 4, 4, 4), (4, 2, 2, 4)])
    net.inputs.append(net.tensor("image", image.shape))
    window = {"padding": VALID, "stride_h": 2, "stride_w": 2}
    y = net.op("CONV_2D", 0, weights, np.ones(4, "f4"), shape=(1, 2, 2, 4), **window)
    net.operators[-1].activation, net.tensors[y].name, net.outputs = "RELU6", "y", [y]
    sums: Array = np.einsum("nhiwjc,oijc->nhwo", image.reshape(1, 2, 2, 2, 2, 4), weights) + 1
    sample = Sample(net.serialised(), {"image": image}, {"y": sums.clip(0, 6)})  # type: ignore[arg-type]
    with target.load(sample.model) as session:
        expect_right(session, sample, tolerance=Tolerance(rtol=0, atol=1e-5))


@contract(refusable=True)
def tflite_index_out_of_range(target: Target) -> None:
    net = NumpyNet()
    sample = net.sample(layers.embed(net, net.feed(np.array([0, 9], np.int32)), words=10, width=4))
    with target.load(as_tflite(sample.model)) as session:
        for index in (10, -1, 2**20):
            with raises(hal.InputError, f"the index {index} for a table of 10 rows"):
                session.run(np.array([0, index], np.int32))
            expect_right(session, sample, "after an index out of range")


@contract()
def tflite_free_batch(target: Target) -> None:
    """A backend takes the sizes that its session shows, and gives a clear error for others."""
    one, three = (plain.mlp(batch=batch, dynamic=True) for batch in (1, 3))
    with target.load(as_tflite(one.model)) as session:
        batch = None if target.backend.resizes_tflite else 1
        expect(session.inputs[0].shape == (batch, 8), f"it describes {session.inputs[0]}")
        with raises(hal.InputError, "a batch of 3") if batch else contextlib.nullcontext():
            expect_right(session, three)
        expect_right(session, one)


@contract(quick=True)
def tflite_custom_operator(target: Target) -> None:
    net = TFLiteNet()
    net.inputs.append(net.tensor("x", (2, 8)))
    net.outputs.append(net.op("Unheard", 0))
    with raises(hal.UnsupportedError, "a custom operator"):
        target.load(net.serialised()).close()


@contract()
def tflite_cut_short(target: Target) -> None:
    content = as_tflite(plain.mlp().model)
    for size in (8, len(content) // 4, len(content) // 2):
        with raises(hal.ModelError, f"the first {size} bytes of a model"):
            target.load(content[:size]).close()
