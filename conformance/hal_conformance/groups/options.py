"""Each Context field, judged by its effect. The modules imported from here have more."""

import enum
import functools
import types
import typing
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import psutil

import hal
from hal import InputError
from hal.config.backend import Backend
from hal.session.session import runner_of
from hal.session.verification import tolerance as tolerances
from hal_conformance import layers, plain
from hal_conformance.builder import NumpyNet, Sample, Tensor
from hal_conformance.case import OPTION_CASES, Case, OptionTest, Target, expect, option, raises
from hal_conformance.comparison import Tolerance
from hal_conformance.groups import processors, scheduling, services, tuning  # noqa: F401
from hal_conformance.groups.formats import in_formats_of
from hal_conformance.observe import printed_by, workers
from hal_conformance.plain import FP32, REDUCED, expect_right

_VENDORS = ("nvidia", "qualcomm", "intel", "amd", "arm", "apple", "huawei")
_MEGABYTE = 1 << 20


def lowers_precision(test: OptionTest) -> None:
    sample = plain.sensitive()
    with test.load(sample.model, **{test.field: True}) as session:
        reduced = expect_right(session, sample, tolerance=REDUCED)
    # Second, so that it meets whatever the first left in the cache or in the runtime.
    with test.load(sample.model, **{test.field: False}) as session:
        exact = expect_right(session, sample, f"with {test.field} off again")
    changed = any(not np.array_equal(reduced[name], exact[name]) for name in exact)
    expect(changed, f"{test.field} is reported as in effect, and it changed no number")


option("cpu_fp16", quick=True)(lowers_precision)
option("gpu_fp16")(lowers_precision)
option("fast_math", quick=True)(lowers_precision)


def _files(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def _run_from_a_file(test: OptionTest, seed: int, **options: Any) -> dict[Path, int]:
    """Gives what is in the cache afterwards."""
    sample, path = plain.mlp(seed), test.target.folder / f"model.{test.target.format}"
    path.write_bytes(test.target.content(sample.model))
    folder = test.target.folder / "named cache"
    with test.load(path, cache_dir=folder, **options) as session:
        expect_right(session, sample, "with a cache")
    return _files(folder)


@option("cache", quick=True)
def converts_once(test: OptionTest) -> None:
    stored = _run_from_a_file(test, 0, cache=True)
    expect(stored, "nothing was cached")
    expect(_run_from_a_file(test, 0, cache=True) == stored, "the second load converted again")
    _run_from_a_file(test, 1, cache=True)


@option("cache")
def off(test: OptionTest) -> None:
    expect(not _run_from_a_file(test, 0, cache=False), "files were kept with the cache off")


@option("cache_dir")
def moved(test: OptionTest) -> None:
    """An entry holds no path to itself, and so it works from a folder that has been renamed."""
    sample = plain.mlp()
    first, second = test.target.folder / "first", test.target.folder / "second 二"
    test.load(sample.model, cache_dir=first).close()
    expect(_files(first), "nothing was stored in cache_dir")
    stored = _files(first.rename(second))
    with test.load(sample.model, cache_dir=second) as session:
        expect_right(session, sample)
    expect(_files(second) == stored, "the load from the renamed folder converted again")


@option("verify", quick=True)
def checks_early_runs(test: OptionTest) -> None:
    with test.load(plain.mlp().model, verify=True) as session:
        before = session.report["verify"]
        for draw in range(3):
            expect_right(session, plain.mlp(draw=draw))
        after = session.report["verify"]
    expect(after.status != "unsupported", f"the runs couldn't be verified: {after.reason}")
    expect(after.status == "applied" or after != before, "no run was checked")


def _printed(test: OptionTest, verbose: bool) -> str:
    def load_and_run() -> None:
        sample = plain.cnn(3, 5, 7)
        with test.load(sample.model, verbose=verbose) as session:
            expect_right(session, sample)

    return printed_by(load_and_run)


@option("verbose", alone=True)
def shows_a_log(test: OptionTest) -> None:
    expect(_printed(test, True), "verbose is reported as in effect, and nothing was printed")


@option("verbose", alone=True)
def quiet(test: OptionTest) -> None:
    printed = _printed(test, False)
    expect(not printed, f"it printed with verbose off: {printed[:300]}")


@option("strict", refusable=False, quick=True)
def raises_only_for_the_unsupported(test: OptionTest) -> None:
    sample = plain.mlp()
    with test.load(sample.model, strict=True) as session:
        expect_right(session, sample)
    with raises(hal.UnsupportedError, "a cache_dir with the cache off, under strict"):
        test.load(sample.model, strict=True, cache=False)


@option("options", refusable=False)
def checked(test: OptionTest) -> None:
    target, model = test.target, plain.mlp().model
    with raises(hal.ContextError, "an unknown option"):
        target.load(model, options={target.backend.name: {"no_such_option": 1}})
    absent = str(target.folder / "no-such-python")
    with raises(hal.BackendUnavailableError, "an interpreter that doesn't exist"):
        target.load(model, options={target.backend.name: {"python": absent}})


def _choices(annotation: Any) -> list[Any]:
    """The values of a true-or-false, literal or enum type. Other types have too many to try."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return list(arguments)
    if origin in (Annotated, typing.Union, types.UnionType):
        return [value for argument in arguments for value in _choices(argument)]
    if isinstance(annotation, enum.EnumMeta):
        return [member.value for member in annotation.__members__.values()]  # type: ignore[var-annotated, unused-ignore]
    return [False, True] if annotation is bool else []


def _does_no_harm(name: str, value: Any, sample: Sample, target: Target) -> None:
    backend, when = target.backend.name, f"with {name}={value!r}"
    own = {**target.base.get("options", {}).get(backend, {}), name: value}
    test = OptionTest(target, f"{backend}.{name}")
    with test.load(sample.model, options={backend: own}) as session:
        if marks := target.backend.options(**own).lossy().values():
            scale = max(float(np.abs(array).max()) for array in sample.expected.values())
            tolerance = Tolerance(rtol=0, atol=max(mark.tolerance for mark in marks) * scale)
        elif tolerances.lowers_precision(runner_of(session).request):
            tolerance = REDUCED
        else:
            tolerance, when = FP32, f"{when}, which isn't declared Lossy"
        expect_right(session, sample, when, tolerance)


def _own_option(name: str, values: list[Any], target: Target) -> None:
    """Only the plugin's own tests can know the effect. Here it is reported, and does no harm."""
    refusals = []
    for value in values:
        try:
            for sample in (plain.mlp(), plain.sensitive()):
                _does_no_harm(name, value, sample, target)
        # A value may need another option, or a device.
        except (hal.UnsupportedError, hal.ContextError, hal.BackendUnavailableError) as refusal:
            refusals.append(refusal)
    if len(refusals) == len(values):
        raise hal.UnsupportedError(str(refusals[0]))


def cases(backend: Backend) -> list[Case]:
    own = [
        Case(f"options.own.{name}", "options", functools.partial(_own_option, name, values))
        for name, field in backend.options.model_fields.items()
        if (values := [value for value in _choices(field.annotation) if value != field.default])
    ]
    shared = (case for listed in OPTION_CASES.values() for case in listed)
    return list(in_formats_of(backend, [*shared, *own]))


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
