"""Finding the form of a model that opens quickest, and telling the driver of it."""

import contextlib
import functools
from pathlib import Path
from typing import Any

from hal.plugin import Model, ModelError, Preparation, UnsupportedError
from hal_onnxruntime.devices import opening
from hal_onnxruntime.operators import MAKE_NAN, SKIP_NAN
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


def _may_skip_nan(model: Model) -> bool:
    """A quick look for what `nan` knows of, which an ordinary CNN doesn't have."""
    operators = set(model.description.operators)
    first = next((kind for _, kind in model.description.nodes if kind in ("Conv", "MaxPool")), None)
    if first == "Conv" and operators.isdisjoint(MAKE_NAN):
        operators.discard("MaxPool")
    return not operators.isdisjoint(SKIP_NAN)


def _for_cpu(job: Preparation, adapted: bytes | None) -> dict[str, Any]:
    names = None
    if _may_skip_nan(job.model):
        from hal_onnxruntime.nan import keep_nan

        with contextlib.suppress(ModelError):  # If it is invalid, the runtime says why.
            adapted = keep_nan(job, adapted)
    if job.settings["profiled"]:
        from hal_onnxruntime.naming import for_profiling

        adapted, names = for_profiling(job, adapted)
    source = source_of(job.model, adapted, job.settings["fuse_norms"])
    if job.kept and job.settings["optimise"] and job.model.size <= LARGEST_COPIED:
        if job.call("optimise", source=source, target=str(job.folder / _OPTIMISED)):
            return {"form": _OPTIMISED, "names": names}
        for leftover in job.folder.iterdir():
            leftover.unlink()
    job.call("try_loading", source=source)
    if adapted:
        (job.folder / _ADAPTED).write_bytes(adapted)
    return {"form": _ADAPTED if adapted else None, "names": names}


def _for_device(job: Preparation, adapted: bytes | None) -> dict[str, Any]:
    from hal_onnxruntime.devices.rewriting import rewrite

    try:
        job.call("try_loading", source=source_of(job.model, adapted))
    except UnsupportedError:
        # A device may have kernels that the CPU lacks, as for many of the runtime's own operators.
        with contextlib.suppress(UnsupportedError):
            adapted = _adapted(job, refused=True)
    return rewrite(job, adapted)


def _adapted(job: Preparation, refused: bool) -> bytes | None:
    from hal_onnxruntime.adapt import adapt

    return adapt(job, refused)


def prepare(job: Preparation) -> dict[str, Any]:
    load = _for_device if job.settings["device"] else _for_cpu
    try:
        first = _adapted(job, refused=False) if _may_need_adapting(job.model) else None
        prepared = load(job, first)
    except UnsupportedError:
        prepared = load(job, _adapted(job, refused=True))
    except ModelError:
        if "Pad" not in job.model.description.operators:
            raise
        prepared = load(job, _adapted(job, refused=True))  # It calls a valid use of Pad invalid.
    return {**prepared, "fuse_norms": job.settings["fuse_norms"]}


def arguments(
    model: Model, folder: Path, prepared: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Any]:
    source = functools.partial(source_of, model, fuse_norms=prepared["fuse_norms"])
    if settings["device"]:
        return opening.arguments(source, folder, prepared, settings)
    form, common = prepared["form"], {**settings, "profiled_names": prepared["names"]}
    if form == _OPTIMISED:
        return {**common, "source": {"model": str(folder / form)}, "level": "disable"}
    return {**common, "source": source(form and folder / form)}
