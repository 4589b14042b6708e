"""Finding the form of a model that opens quickest, and telling the driver of it."""

import contextlib
from pathlib import Path
from typing import Any

from hal.plugin import Model, ModelError, Preparation, UnsupportedError
from hal_onnxruntime.devices import opening
from hal_onnxruntime.nan import guard_nan
from hal_onnxruntime.source import LARGEST_COPIED, real_locations, source_of
from hal_onnxruntime.suspects import may_need_adapting, may_need_mending

_OPTIMISED, _ADAPTED = "optimised.onnx", "adapted.onnx"

Choices = dict[str, Any]
"""Keywords for `source_of`."""


def _as_written(job: Preparation, refused: bool = False) -> tuple[bytes | None, Choices]:
    """What the runtime needs in order to compute this model. None stands for the model itself."""
    adapted, choices = None, Choices(avoided=[])
    if refused or may_need_adapting(job.model):
        from hal_onnxruntime.adapt import adapt

        adapted = adapt(job, refused)
    if may_need_mending(job.model):
        from hal_onnxruntime.mending import mend

        adapted, choices = mend(job, adapted)
    choices["avoided"] += ["SkipLayerNormFusion"] * (not job.settings["fuse_norms"])
    return adapted, choices


def _store(job: Preparation, adapted: bytes | None, choices: Choices) -> str | None:
    """Gives the name of the file to open, unless that is the model's own."""
    source = source_of(job.model, adapted, libraries=job.settings["libraries"], **choices)
    if job.kept and job.settings["optimise"] and job.model.size <= LARGEST_COPIED:
        if job.call("optimise", source=source, target=str(job.folder / _OPTIMISED)):
            return _OPTIMISED
        for leftover in job.folder.iterdir():
            leftover.unlink()
    job.call("try_loading", source=source)
    if adapted:
        (job.folder / _ADAPTED).write_bytes(adapted)
    return _ADAPTED if adapted else None


def _for_cpu(job: Preparation, adapted: bytes | None, choices: Choices) -> dict[str, Any]:
    names = None
    adapted, guards = guard_nan(job, adapted)
    if job.settings["profiled"]:
        from hal_onnxruntime.naming import for_profiling

        adapted, names = for_profiling(job, adapted)
    if not adapted and job.model.description.declares_shapes:  # Any editing drops them too.
        from hal_onnxruntime.declarations import without_shapes

        adapted = without_shapes(job.model).SerializeToString()
    if adapted and (locations := real_locations(job.model)):
        from hal_onnxruntime.relocating import relocate

        adapted, choices = relocate(adapted, locations), {**choices, "relocated": True}
    form = _store(job, adapted, choices)
    job.guard(*guards)  # Only now, as a load that fails is tried again.
    return {"form": form, "names": names, "choices": choices}


def _for_device(job: Preparation, adapted: bytes | None, choices: Choices) -> dict[str, Any]:
    from hal_onnxruntime.devices.rewriting import rewrite

    try:
        source = source_of(job.model, adapted, libraries=job.settings["libraries"])
        job.call("try_loading", source=source)
    except UnsupportedError:
        # A device may have kernels that the CPU lacks, as for many of the runtime's own operators.
        with contextlib.suppress(UnsupportedError):
            adapted, choices = _as_written(job, refused=True)
    return {**rewrite(job, adapted), "choices": choices}


def prepare(job: Preparation) -> dict[str, Any]:
    if job.model.format == "ort":  # It is optimised already, and can't be edited.
        return {"form": None, "names": {} if job.settings["profiled"] else None, "choices": {}}
    load = _for_device if job.settings["device"] else _for_cpu
    try:
        return load(job, *_as_written(job))
    except UnsupportedError:
        return load(job, *_as_written(job, refused=True))
    except ModelError:
        if "Pad" not in job.model.description.operators:
            raise
        return load(job, *_as_written(job, refused=True))  # It calls a valid use of Pad invalid.


def arguments(
    model: Model, folder: Path, prepared: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Any]:
    settings = dict(settings)
    libraries = settings.pop("libraries")

    def source(adapted: Path | None) -> dict[str, Any]:
        return source_of(model, adapted, libraries=libraries, **prepared["choices"])

    if settings["device"]:
        return opening.arguments(source, folder, prepared, settings)
    form, common = prepared["form"], {**settings, "profiled_names": prepared["names"]}
    if form == _OPTIMISED:
        optimised = {"model": str(folder / form), "libraries": libraries}
        return {**common, "source": optimised, "level": "disable"}
    return {**common, "source": source(form and folder / form)}
