"""Telling the driver where a model and its weights are."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hal.plugin import Model
from hal_onnxruntime.integers import may_round_activations

LARGEST_COPIED = 1 << 30
"""Past this many bytes, a second copy of the weights, on disk or in memory, costs too much."""

_ACCURACY_LEVEL = "session.qdq_matmulnbits_accuracy_level"
# Passes that change what a model computes.
_UNFAITHFUL = (
    "DivMulFusion",  # It takes 1 / x * y for y / x, even of integers.
    "DoubleQDQPairsRemover",  # It merges two roundings into one of another step.
    "GatherToSliceFusion",  # A range of indices that starts or ends below 0 is no slice.
    "WeightBiasQuantization",  # It rounds float weights and biases that lie between QDQ nodes.
)


def source_of(
    model: Model, adapted: bytes | Path | None, avoided: Sequence[str] = (), fast_math: bool = False
) -> dict[str, Any]:
    """The driver's `Source` for the model, or for a changed copy that shares its external data."""
    specs = (*model.description.inputs, *model.description.outputs)
    empty = any(0 in (spec.shape or ()) for spec in specs)
    # It takes an Expand from a size of one to a size of zero for one that does nothing.
    avoided = [*avoided, *_UNFAITHFUL, *["ExpandElimination"] * empty]
    entries = {_ACCURACY_LEVEL: "1"} if may_round_activations(model) and not fast_math else {}
    return _files(model, adapted) | {"avoided": avoided, "entries": entries}


def _files(model: Model, adapted: bytes | Path | None) -> dict[str, Any]:
    files = {location: str(path) for location, path in model.external_files.items()}
    if isinstance(adapted, Path):
        if not files:
            return {"model": str(adapted)}
        adapted = adapted.read_bytes()
    if model.path is None or not files:
        return {"model": adapted or (str(model.path) if model.path else model.read())}
    # A link to a model may have the data beside it, or beside its target.
    beside = all((model.path.parent / location).exists() for location in files)
    path = model.path if beside else model.path.resolve()
    folder = path.parent.resolve()
    source = {"model": adapted, "folder": str(folder)} if adapted else {"model": str(path)}
    # The runtime follows a link out of the folder only if the model's own file is such a link too.
    linked = not all(file.is_relative_to(folder) for file in model.external_files.values())
    if model.size <= LARGEST_COPIED or (adapted and linked):
        return {**source, "copied": files}
    return {**source, "mapped": list(files.values())}
