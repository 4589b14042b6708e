"""Finding the form of a model that opens quickest, and telling the driver of it."""

import contextlib
from pathlib import Path
from typing import Any

from hal.plugin import Model, ModelError, Preparation, UnsupportedError
from hal_onnxruntime.devices import opening
from hal_onnxruntime.edits import Edited
from hal_onnxruntime.source import LARGEST_COPIED, real_locations, source_of
from hal_onnxruntime.suspects import (
    may_meet_older_faults,
    may_need_adapting,
    may_need_guards,
    may_need_mending,
)

_OPTIMISED, _ADAPTED = "optimised.onnx", "adapted.onnx"


def _edited(job: Preparation, refused: bool) -> Edited:
    """What the runtime needs in order to compute this model. A device adds its own guards."""
    model, on_cpu = job.model, not job.settings["device"]
    mends = may_need_mending(model) or (job.settings["older"] and may_meet_older_faults(model))
    needed = refused or mends or may_need_adapting(model) or (on_cpu and job.settings["profiled"])
    guarded, edited = on_cpu and (mends or may_need_guards(model)), Edited()
    if needed or guarded:
        import hal.plugin.graph  # noqa: F401 - first, as it has a quicker way to import onnx_ir
        from hal_onnxruntime.edits.pipeline import edit

        try:
            edited = edit(job, refused, guarded)
        except ModelError:  # If it is invalid, the runtime says why.
            edited = edit(job, refused, guarded=False) if needed else edited
    edited.choices["avoided"] += ["SkipLayerNormFusion"] * (not job.settings["fuse_norms"])
    return edited


def _store(job: Preparation, adapted: bytes | None, choices: dict[str, Any]) -> str | None:
    """Gives the name of the file to open, unless that is the model's own."""
    source = source_of(job.model, adapted, libraries=job.settings["libraries"], **choices)
    worth_keeping = job.kept and not job.per_shape  # Each shape's would hold all the weights.
    if worth_keeping and job.settings["optimise"] and job.model.size <= LARGEST_COPIED:
        if job.call("optimise", source=source, target=str(job.folder / _OPTIMISED)):
            return _OPTIMISED
        for leftover in job.folder.iterdir():
            leftover.unlink()
    job.call("try_loading", source=source)
    if adapted:
        (job.folder / _ADAPTED).write_bytes(adapted)
    return _ADAPTED if adapted else None


def _for_cpu(job: Preparation, edited: Edited) -> dict[str, Any]:
    adapted, choices = edited.content, edited.choices
    description = job.model.description
    if not adapted and (description.declares_shapes or description.overridable):  # Edits do it too.
        from hal_onnxruntime.declarations import without_shapes

        adapted = without_shapes(job.model).SerializeToString()
    if adapted and (locations := real_locations(job.model)):
        from hal_onnxruntime.edits.loading import relocate

        adapted, choices = relocate(adapted, locations), {**choices, "relocated": True}
    form = _store(job, adapted, choices)
    job.guard(*edited.guards)  # Only now, as a load that fails is tried again.
    return {"form": form, "names": edited.names, "choices": choices}


def _for_device(job: Preparation, edited: Edited) -> dict[str, Any]:
    from hal_onnxruntime.devices.rewriting import rewrite

    try:
        source = source_of(job.model, edited.content, libraries=job.settings["libraries"])
        job.call("try_loading", source=source)
    except UnsupportedError:
        # A device may have kernels that the CPU lacks, as for many of the runtime's own operators.
        with contextlib.suppress(UnsupportedError):
            edited = _edited(job, refused=True)
    return {**rewrite(job, edited.content), "choices": edited.choices}


def prepare(job: Preparation) -> dict[str, Any]:
    if job.model.format == "ort":  # It is optimised already, and can't be edited.
        return {"form": None, "names": {} if job.settings["profiled"] else None, "choices": {}}
    load = _for_device if job.settings["device"] else _for_cpu
    try:
        return load(job, _edited(job, refused=False))
    except UnsupportedError:
        return load(job, _edited(job, refused=True))
    except ModelError:
        if "Pad" not in job.model.description.operators:
            raise
        return load(job, _edited(job, refused=True))  # It calls a valid use of Pad invalid.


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
