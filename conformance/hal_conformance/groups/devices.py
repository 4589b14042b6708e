"""The options that choose and configure a device, and the allocator."""

from contextlib import suppress

import numpy as np
import psutil

import hal
from hal import InputError
from hal_conformance import layers, plain
from hal_conformance.builder import NumpyNet, Sample, Tensor
from hal_conformance.case import expect, raises
from hal_conformance.observe import workers
from hal_conformance.option_test import OptionTest, option
from hal_conformance.plain import REDUCED, expect_right

_VENDORS = ("nvidia", "qualcomm", "intel", "amd", "arm", "apple", "huawei")
_MEGABYTE = 1 << 20


def _right_or_declined(test: OptionTest, sample: Sample, when: str) -> None:
    with test.load(sample.model, **{test.field: True}) as session, suppress(InputError):
        expect_right(session, sample, f"for {when} beyond fp16's range", REDUCED)


def _overflowing(net: NumpyNet) -> Tensor:
    x = net.feed(np.full((2, 64), 300, np.float32))
    return layers.binary(net, "MatMul", x, net.constant(np.full((64, 8), 300)))


@option("cpu_fp16")
def overflow(test: OptionTest) -> None:
    net = NumpyNet()
    _right_or_declined(test, net.sample(_overflowing(net)), "a sum")


@option("gpu_fp16")
def overflow_is_never_hidden(test: OptionTest) -> None:
    """Also where a later node would make an ordinary number of the infinity."""
    overflow(test)
    net = NumpyNet()
    small = layers.binary(net, "Mul", _overflowing(net), net.constant(np.full(8, 1e-4)))
    _right_or_declined(test, net.sample(layers.clip(net, small, 0, 6000)), "a sum")


@option("gpu_fp16")
def weights_are_never_clamped(test: OptionTest) -> None:
    net = NumpyNet(batch=2)
    x = layers.matmul(net, net.input(64), 64)
    sample = net.sample(layers.binary(net, "MatMul", x, net.weight(64, 8, scale=1e6)))
    _right_or_declined(test, sample, "weights")


@option("npu_frequency")
def each_level(test: OptionTest) -> None:
    """A clock can't be read from here. Each level must reach an NPU, and change no result."""
    sample = plain.mlp(batch=2)
    for level in (1, 2, 3, 4):
        with test.load(sample.model, npu_frequency=level) as session:
            expect_right(session, sample, f"at level {level}", REDUCED)
            on_npu = any(node.device.startswith("npu") for node in session.placement)
            expect(on_npu, "npu_frequency is reported as in effect, and no node is on an NPU")
            expect(session.report["npu_frequency"].value == level, "the report has another level")


@option("vendor")
def chooses_the_device(test: OptionTest) -> None:
    sample, refusal = plain.mlp(batch=2), None
    for vendor in _VENDORS:
        try:
            session = test.load(sample.model, vendor=vendor)
        except hal.BackendUnavailableError as error:
            refusal = error
            continue
        with session:
            expect_right(session, sample, tolerance=REDUCED)
            devices = session.report["devices"].value
        with raises(hal.BackendUnavailableError, "a vendor that has no device"):
            test.load(sample.model, vendor="nobody", devices=devices).close()
        return
    raise hal.UnsupportedError(f"the device is from none of the usual vendors: {refusal}")


def _resident() -> int:
    return int(sum(process.memory_info().rss for process in (psutil.Process(), *workers())))


@option("allocator", alone=True)
def gives_memory_back(test: OptionTest) -> None:
    """The tensors between the nodes have 128 MB, and those that go in and out are small."""
    net = NumpyNet()
    column = net.feed(net.random.standard_normal((1, 8192, 1), "float32"))
    row = net.feed(net.random.standard_normal((1, 1, 4096), "float32"), "row")
    table = layers.unary(net, "Relu", layers.binary(net, "Mul", column, row))
    sample = net.sample(layers.binary(net, "MatMul", table, net.weight(4096, 2, scale=0.02)))
    with test.load(sample.model, allocator="system") as session:
        before = _resident()
        for _ in range(2):
            expect_right(session, sample, tolerance=REDUCED)
        kept = (_resident() - before) // _MEGABYTE
    expect(kept < 50, f"allocator='system' is reported as in effect, and {kept} MB were kept")
