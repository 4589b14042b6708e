"""Telling the driver where a model and its weights are."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hal.plugin import Model

LARGEST_COPIED = 1 << 30
"""Past this many bytes, a second copy of the weights, on disk or in memory, costs too much."""

# Passes that change what a model computes.
_UNFAITHFUL = (
    "DivMulFusion",  # It takes 1 / x * y for y / x, even of integers.
    "DoubleQDQPairsRemover",  # It merges two roundings into one of another step.
    "GatherToSliceFusion",  # A range of indices that starts or ends below 0 is no slice.
    "WeightBiasQuantization",  # It rounds float weights and biases that lie between QDQ nodes.
)


def source_of(
    model: Model,
    adapted: bytes | Path | None,
    avoided: Sequence[str] = (),
    entries: Mapping[str, str] | None = None,
    relocated: bool = False,
    libraries: Sequence[str] = (),
) -> dict[str, Any]:
    """The driver's `Source` for the model, or for a changed copy that shares its external data.

    `relocated`: the copy has the `real_locations`.
    """
    specs = (*model.description.inputs, *model.description.outputs)
    empty = any(0 in (spec.shape or ()) for spec in specs)
    # It takes an Expand from a size of one to a size of zero for one that does nothing.
    avoided = [*avoided, *_UNFAITHFUL, *["ExpandElimination"] * empty]
    return _files(model, adapted, relocated) | {
        "avoided": avoided,
        "entries": entries or {},
        "libraries": libraries,
        "format": model.format.upper(),
    }


def _real_folder(model: Model) -> Path:
    return Path(os.path.commonpath([file.parent for file in model.external_files.values()]))


def real_locations(model: Model) -> dict[str, str]:
    """For a large model, each file of external data by a name that goes through no link.

    The runtime follows a link out of the folder only if the model's own file is such a link too,
    which a changed copy isn't.
    """
    if model.size <= LARGEST_COPIED:
        return {}
    files = model.external_files.items()
    real = {location: file.relative_to(_real_folder(model)).as_posix() for location, file in files}
    return real if "".join(real.values()).isprintable() else {}


def _files(model: Model, adapted: bytes | Path | None, relocated: bool) -> dict[str, Any]:
    files = {location: str(path) for location, path in model.external_files.items()}
    if isinstance(adapted, Path):
        if not files:
            return {"model": str(adapted)}
        adapted = adapted.read_bytes()
    if model.path is None or not files:
        return {"model": adapted or (str(model.path) if model.path else model.read())}
    if relocated:
        return {"model": adapted, "folder": str(_real_folder(model)), "mapped": [*files.values()]}
    # A link to a model may have the data beside it, or beside its target.
    beside = all((model.path.parent / location).exists() for location in files)
    path = model.path if beside else model.path.resolve()
    folder = path.parent.resolve()
    source = {"model": adapted, "folder": str(folder)} if adapted else {"model": str(path)}
    linked = not all(file.is_relative_to(folder) for file in model.external_files.values())
    if model.size <= LARGEST_COPIED or (adapted and linked):
        return {**source, "copied": files}
    return {**source, "mapped": list(files.values())}
