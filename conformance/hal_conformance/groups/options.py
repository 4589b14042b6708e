"""Each Context field, judged by its effect. The modules imported from here have more."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import numpy as np

import hal
from hal import InputError
from hal.config.backend import Backend
from hal_conformance import layers, plain
from hal_conformance.case import Case, Target, expect, raises
from hal_conformance.groups import devices, processors, scheduling, services, tuning  # noqa: F401
from hal_conformance.network import Network
from hal_conformance.plain import REDUCED, expect_right
from hal_conformance.trial import TRIALS, Trial, option
from hal_conformance.watching import printed_by


def lowers_precision(trial: Trial) -> None:
    sample = plain.sensitive()
    with trial.load(sample.model, **{trial.field: True}) as session:
        reduced = expect_right(session, sample, tolerance=REDUCED)
    # Second, so that it meets whatever the first left in the cache or in the runtime.
    with trial.load(sample.model, **{trial.field: False}) as session:
        exact = expect_right(session, sample, f"with {trial.field} off again")
    changed = any(not np.array_equal(reduced[name], exact[name]) for name in exact)
    expect(changed, f"{trial.field} is reported as in effect, and it changed no number")


option("cpu_fp16", quick=True)(lowers_precision)
option("gpu_fp16")(lowers_precision)
option("fast_math", quick=True)(lowers_precision)


@option("cpu_fp16")
def overflow(trial: Trial) -> None:
    net = Network()
    x = net.feed(np.full((2, 64), 300, np.float32))
    sample = net.sample(layers.binary(net, "MatMul", x, net.constant(np.full((64, 8), 300))))
    with trial.load(sample.model, cpu_fp16=True) as session, contextlib.suppress(InputError):
        expect_right(session, sample, "for a sum beyond fp16's range", REDUCED)


def _files(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def _run_from_a_file(trial: Trial, seed: int, **options: Any) -> dict[Path, int]:
    """Gives what is in the cache afterwards."""
    sample, path = plain.mlp(seed), trial.target.folder / "model.onnx"
    path.write_bytes(sample.model.SerializeToString())
    folder = trial.target.folder / "named cache"
    with trial.load(path, cache_dir=folder, **options) as session:
        expect_right(session, sample, "with a cache")
    return _files(folder)


@option("cache", quick=True)
def converts_once(trial: Trial) -> None:
    stored = _run_from_a_file(trial, 0, cache=True)
    expect(stored, "nothing was cached")
    expect(_run_from_a_file(trial, 0, cache=True) == stored, "the second load converted again")
    _run_from_a_file(trial, 1, cache=True)


@option("cache")
def off(trial: Trial) -> None:
    expect(not _run_from_a_file(trial, 0, cache=False), "files were kept with the cache off")


@option("cache_dir")
def moved(trial: Trial) -> None:
    """An entry holds no path to itself, and so it works from a folder that has been renamed."""
    sample = plain.mlp()
    first, second = trial.target.folder / "first", trial.target.folder / "second 二"
    trial.load(sample.model, cache_dir=first).close()
    expect(_files(first), "nothing was stored in cache_dir")
    stored = _files(first.rename(second))
    with trial.load(sample.model, cache_dir=second) as session:
        expect_right(session, sample)
    expect(_files(second) == stored, "the load from the renamed folder converted again")


@option("verify", quick=True)
def checks_early_runs(trial: Trial) -> None:
    with trial.load(plain.mlp().model, verify=True) as session:
        before = session.report["verify"]
        for draw in range(3):
            expect_right(session, plain.mlp(draw=draw))
        after = session.report["verify"]
    expect(after.status != "unsupported", f"the runs couldn't be verified: {after.reason}")
    expect(after.status == "applied" or after != before, "no run was checked")


def _printed(trial: Trial, verbose: bool) -> str:
    def load_and_run() -> None:
        sample = plain.cnn(3, 5, 7)
        with trial.load(sample.model, verbose=verbose) as session:
            expect_right(session, sample)

    return printed_by(load_and_run)


@option("verbose", alone=True)
def shows_a_log(trial: Trial) -> None:
    expect(_printed(trial, True), "verbose is reported as in effect, and nothing was printed")


@option("verbose", alone=True)
def quiet(trial: Trial) -> None:
    printed = _printed(trial, False)
    expect(not printed, f"it printed with verbose off: {printed[:300]}")


@option("strict", refusable=False, quick=True)
def raises_only_for_the_unsupported(trial: Trial) -> None:
    sample = plain.mlp()
    with trial.load(sample.model, strict=True) as session:
        expect_right(session, sample)
    with raises(hal.UnsupportedError, "a cache_dir with the cache off, under strict"):
        trial.load(sample.model, strict=True, cache=False)


@option("options", refusable=False)
def checked(trial: Trial) -> None:
    target, model = trial.target, plain.mlp().model
    with raises(hal.ContextError, "an unknown option"):
        target.load(model, options={target.backend.name: {"no_such_option": 1}})
    absent = str(target.folder / "no-such-python")
    with raises(hal.BackendUnavailableError, "an interpreter that doesn't exist"):
        target.load(model, options={target.backend.name: {"python": absent}})


def _flipped(name: str, value: bool, target: Target) -> None:
    """Only the plugin's own tests can know the effect. Here it is reported, and does no harm."""
    sample, backend = plain.mlp(), target.backend.name
    own = {**target.base.get("options", {}).get(backend, {}), name: value}
    with Trial(target, f"{backend}.{name}").load(sample.model, options={backend: own}) as session:
        expect_right(session, sample, tolerance=REDUCED)


def cases(backend: Backend) -> list[Case]:
    switches = [
        Case(f"options.own.{name}", "options", functools.partial(_flipped, name, not field.default))
        for name, field in backend.options.model_fields.items()
        if isinstance(field.default, bool)
    ]
    return [*(case for trials in TRIALS.values() for case in trials), *switches]
