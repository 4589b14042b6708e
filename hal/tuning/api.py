"""`hal.tune`: for one model and its samples, or for every model in a recording."""

import dataclasses
import math
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, overload

from hal.config import registry
from hal.config.context import Context, checked_context
from hal.errors import ContextError, Error, InputError, ModelError
from hal.model import Model, ModelSource
from hal.progress import Progress, silent
from hal.session.plan import Plan, read_for
from hal.session.recording import Recording, folder_for, model_folders
from hal.tuning.budget import Budget, Metric, check_outputs
from hal.tuning.selection import existing_entry
from hal.tuning.tuner import Tuner, Tuning

_Path = str | os.PathLike[str]


def _why_no_recording(model: ModelSource) -> str:
    if not isinstance(model, str | os.PathLike) or Path(model).is_file():
        return "name the model's samples (--samples), or a recording (--record-dir) in its place"
    if any((path := Path(model)).glob("*.inputs.npz")):
        return f"{path} has dumps, but no model: name the model, and these as samples (--samples)"
    problem = "has no recording" if path.exists() else "doesn't exist"
    return f"{path} {problem}: record_dir (--record-dir) writes one once a program loads a model"


@overload
def tune(
    model: _Path, samples: None = None, output: _Path | None = None, **settings: Any
) -> Mapping[str, Tuning | Error]: ...
@overload
def tune(
    model: ModelSource, samples: Any, output: _Path | None = None, **settings: Any
) -> Tuning: ...
def tune(  # type: ignore[misc]
    model: ModelSource,
    samples: Any = None,
    output: _Path | None = None,
    *,
    backend: str | None = None,
    context: Context | None = None,
    min_agreement: float | None = None,
    min_position_agreement: float | None = None,
    min_cosine: float | None = None,
    max_error: float | None = None,
    metric: Metric | None = None,
    max_drop: float | None = None,
    outputs: Iterable[str] | None = None,
    time_limit: float | None = None,
    embeddable: bool = False,
    progress: Progress = silent,
) -> Tuning | Mapping[str, Tuning | Error]:
    """Find the quickest way to run a model here, and store it in the tuned file `output`.

    `samples` is an `.npz` whose first axis counts them, a folder of `.npz` files, or an iterable
    of inputs. With no `samples`, `model` is a `record_dir`: each model in it is tuned, and the
    result maps the name of its folder to its `Tuning`, or to the error that stopped it.

    With no budget, only results equal to fp32 within rounding qualify. The budget judges the
    `outputs` named, or all. `metric` scores one sample from its position and its outputs.
    `backend` keeps the search to one backend, and whatever `context` sets is left as it is: its
    `devices` say where to search. `embeddable` leaves out derived models.
    """
    context = checked_context(context)
    if output is not None:
        context = context.replace(tuned_file=output)
    budget = Budget(
        min_agreement=min_agreement,
        min_position_agreement=min_position_agreement,
        min_cosine=min_cosine,
        max_error=max_error,
        max_drop=max_drop,
    )
    if (metric is None) != (max_drop is None):
        raise ContextError("metric and max_drop go together")
    if time_limit is not None and not time_limit > 0:
        raise ContextError(f"bad value {time_limit} for time_limit: it must be over 0")
    if budget.limits and context.given().get("fast_math") is False:
        raise ContextError("fast_math=False asks for true fp32, so it can't go with a budget")
    names = [outputs] if isinstance(outputs, str) else list(outputs or ())
    backend = None if backend is None else registry.plugin(backend).name

    def tuner_for(source: ModelSource, recording: Recording | None = None) -> Tuner:
        named = backend or (recording.backend if recording else None)
        read = read_for(source, context.replace(cache=False), named)
        if recording and read.identity != recording.identity:
            raise ModelError(f"{read.name} has changed since it was recorded: record again")
        merged = _over(context, recording, read) if recording else context
        mode = recording.file_mode if recording else None
        return Tuner(read, named, merged, budget, metric, names, embeddable, progress, mode)

    if samples is not None:
        if isinstance(model, str | os.PathLike) and model_folders(Path(model)):
            raise ContextError(f"{os.fspath(model)} is a recording, which has its own samples")
        tuner = tuner_for(model)
        if recording := _recording_of(tuner.model, samples):
            samples, tuner.context = recording.folder, _over(context, recording, tuner.model)
        return tuner.run(samples, time_limit)

    folders = model_folders(Path(model)) if isinstance(model, str | os.PathLike) else []
    if not folders:
        raise ContextError(_why_no_recording(model))
    Tuner.checked_path(context)
    tuners: dict[Path, Tuner] = {}
    results: dict[str, Tuning | Error] = {}
    for folder in folders:
        try:
            if not any(folder.glob("*.npz")):
                raise InputError("the application never ran it")
            recording = Recording.read(folder)
            tuners[folder] = tuner_for(recording.model, recording)
        except Error as error:
            results[folder.name] = error
    return dict(sorted((results | _tune_each(tuners, names, time_limit, progress)).items()))


def _over(context: Context, recording: Recording, model: Model) -> Context:
    """The application's options, wherever the caller has none."""
    return Plan.untuned(model, "", context).over(recording.context, "recording").context


def _recording_of(model: Model, samples: Any) -> Recording | None:
    """The model's own part of `samples`, if that is a recording."""
    if not (isinstance(samples, str | os.PathLike) and (folders := model_folders(Path(samples)))):
        return None
    folder = Path(samples) if folders == [Path(samples)] else folder_for(Path(samples), model)
    if folder not in folders:
        known = ", ".join(each.name for each in folders)
        raise InputError(f"{model.name} wasn't recorded in {samples}: name one of {known} there")
    return Recording.read(folder)


def _tune_each(
    tuners: Mapping[Path, Tuner], outputs: list[str], time_limit: float | None, progress: Progress
) -> dict[str, Tuning | Error]:
    """Larger models get more of a time limit, and go last so as to get what the others leave."""
    own = {path: [x.name for x in t.model.description.outputs] for path, t in tuners.items()}
    if tuners and all(own.values()):
        check_outputs(outputs, [name for names in own.values() for name in names])
    results: dict[str, Tuning | Error] = {}
    began = time.monotonic()
    weights = {folder: math.sqrt(tuner.model.size) for folder, tuner in tuners.items()}
    for done, folder in enumerate(sorted(tuners, key=weights.__getitem__)):
        tuner = tuners[folder]
        tuner.outputs = [name for name in outputs if name in own[folder] or not own[folder]]
        progress(f"Tuning {folder.name}, model {done + 1} of {len(tuners)}")
        waiting = sum(weights.values())
        share = weights.pop(folder) / waiting
        seconds = time_limit and max(1, share * (time_limit - (time.monotonic() - began)))
        try:
            results[folder.name] = _tune_recorded(tuner, folder, seconds)
        except Error as error:
            results[folder.name] = error
    return results


def _tune_recorded(tuner: Tuner, folder: Path, time_limit: float | None) -> Tuning:
    """One budget can't suit every model of an application, and the others can still gain."""
    try:
        return tuner.run(folder, time_limit)
    except (InputError, ContextError) as error:
        old = existing_entry(tuner.model, tuner.backend, tuner.context)
        if not tuner.budget.limits or (old and old[0].lowers_precision):
            raise
        tuning = dataclasses.replace(tuner, budget=Budget(), metric=None).run(folder, time_limit)
        tuning.notes.insert(0, f"Only lossless candidates were tried: {error}.")
        return tuning
