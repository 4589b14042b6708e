"""Finding the form of a model that opens quickest, and telling the driver of it."""

import contextlib
import functools
from pathlib import Path
from typing import Any

from hal.plugin import Model, ModelError, Preparation, UnsupportedError
from hal_onnxruntime.devices import opening
from hal_onnxruntime.integers import may_saturate
from hal_onnxruntime.nan import guard_nan
from hal_onnxruntime.source import LARGEST_COPIED, source_of

_OPTIMISED, _ADAPTED = "optimised.onnx", "adapted.onnx"
_SUSPECTS = {"Attention", "AveragePool", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}
_SUSPECTS |= {"GRU", "LSTM"}


def _may_need_adapting(model: Model) -> bool:
    """A quick look for what `adapt` knows of, so that most models are never parsed for it."""
    operators = set(model.description.operators)
    windows = operators & {"Conv", "LpPool", "MaxPool"}
    has_results = "tuning_results" in model.description.metadata
    return bool(has_results or operators & _SUSPECTS or (windows and b"SAME_" in model.read()))


def _choices(job: Preparation) -> dict[str, bool]:
    return {name: job.settings[name] for name in ("fuse_norms", "fast_math")}


def _store(job: Preparation, adapted: bytes | None) -> str | None:
    """Gives the name of the file to open, unless that is the model's own."""
    if not adapted and job.model.description.declares_shapes:  # Any editing drops them too.
        from hal_onnxruntime.declarations import without_shapes

        adapted = without_shapes(job.model).SerializeToString()
    source = source_of(job.model, adapted, **_choices(job))
    if (
        job.kept
        and job.settings["optimise"]
        and not source["entries"]
        and job.model.size <= LARGEST_COPIED
    ):
        if job.call("optimise", source=source, target=str(job.folder / _OPTIMISED)):
            return _OPTIMISED
        for leftover in job.folder.iterdir():
            leftover.unlink()
    job.call("try_loading", source=source)
    if adapted:
        (job.folder / _ADAPTED).write_bytes(adapted)
    return _ADAPTED if adapted else None


def _for_cpu(job: Preparation, adapted: bytes | None) -> dict[str, Any]:
    names = None
    adapted, guards = guard_nan(job, adapted)
    if job.settings["profiled"]:
        from hal_onnxruntime.naming import for_profiling

        adapted, names = for_profiling(job, adapted)
    form = _store(job, adapted)
    job.guard(*guards)  # Only now, as a load that fails is tried again.
    return {"form": form, "names": names}


def _for_device(job: Preparation, adapted: bytes | None) -> dict[str, Any]:
    from hal_onnxruntime.devices.rewriting import rewrite

    try:
        job.call("try_loading", source=source_of(job.model, adapted))
    except UnsupportedError:
        # A device may have kernels that the CPU lacks, as for many of the runtime's own operators.
        with contextlib.suppress(UnsupportedError):
            adapted = _as_written(job, refused=True)
    return rewrite(job, adapted)


def _as_written(job: Preparation, refused: bool = False) -> bytes | None:
    """The model with the nodes replaced that the runtime gets wrong, or None if it has none."""
    adapted = None
    if refused or _may_need_adapting(job.model):
        from hal_onnxruntime.adapt import adapt

        adapted = adapt(job, refused)
    if may_saturate(job.model) and not job.settings["fast_math"]:
        from hal_onnxruntime.saturation import keep_sums_exact

        adapted = keep_sums_exact(job, adapted)
    return adapted


def prepare(job: Preparation) -> dict[str, Any]:
    load = _for_device if job.settings["device"] else _for_cpu
    try:
        prepared = load(job, _as_written(job))
    except UnsupportedError:
        prepared = load(job, _as_written(job, refused=True))
    except ModelError:
        if "Pad" not in job.model.description.operators:
            raise
        prepared = load(job, _as_written(job, refused=True))  # It calls a valid use of Pad invalid.
    return {**prepared, "choices": _choices(job)}


def arguments(
    model: Model, folder: Path, prepared: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Any]:
    source = functools.partial(source_of, model, **prepared["choices"])
    if settings["device"]:
        return opening.arguments(source, folder, prepared, settings)
    form, common = prepared["form"], {**settings, "profiled_names": prepared["names"]}
    if form == _OPTIMISED:
        return {**common, "source": {"model": str(folder / form)}, "level": "disable"}
    opened = source(form and folder / form)
    return {**common, "source": opened, "entries": opened["entries"] | settings["entries"]}
