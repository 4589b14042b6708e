"""Trying a model with dynamic shapes at made-up ones, to refuse at load what no run could do."""

import functools
import math
from collections.abc import Iterator

from hal.config.registry import Plugin
from hal.errors import ModelError, UnsupportedError
from hal.graph.lowering import lower, refusals_of, require_tensors, unsupported
from hal.graph.nodes import dimensions
from hal.graph.reading.simplify import read, simplify
from hal.model import Model
from hal.tensors import Shapes

# For the first axis, an image's channels, and any other axis.
_TRIAL_SIZES = ((1, 3, 32), (1, 1, 1), (1, 3, 224), (2, 2, 2), (1, 1, 256), (3, 3, 3), (12, 12, 12))
# For a model that takes none of those, as one of audio with a long window may not.
_LARGE_SIZES = ((1, 3, 1024), (1, 1, 16000), (16000, 1, 16000))
_MOST_ITEMS = 2**22
_ENOUGH_AGREEING = 3


def _shapes(model: Model, batch: int, channels: int, other: int) -> Shapes:
    named: dict[str, int] = {}
    shapes = {}
    for spec in model.description.inputs:
        declared = (None, None) if spec.shape is None else spec.shape
        guesses = [batch, channels if len(declared) > 3 else other, *[other] * len(declared)]
        shapes[spec.name] = tuple(
            named.setdefault(size, guess)
            if isinstance(size, str)
            else guess
            if size is None
            else size
            for size, guess in zip(declared, guesses, strict=False)
        )
    return shapes


def _empty_values(model: Model, shapes: Shapes | None) -> set[str]:
    scope = read(model, model.proto(), shapes)[1]
    return {name for name, value in scope.items() if 0 in (dimensions(value) or ())}


def trial_shapes(model: Model) -> Iterator[Shapes]:
    """Shapes that the model takes, and that aren't so small that part of it computes nothing."""
    always_empty = functools.cache(lambda: _empty_values(model, None))
    fits: dict[tuple[tuple[int, ...], ...], bool] = {}
    for sizes in (*_TRIAL_SIZES, *_LARGE_SIZES):
        shapes = _shapes(model, *sizes)
        key = tuple(shapes.values())
        needless = any(fits.values()) or sum(map(math.prod, key)) > _MOST_ITEMS
        if key in fits or (needless and sizes in _LARGE_SIZES):
            continue
        try:
            fits[key] = not (empty := _empty_values(model, shapes)) or empty <= always_empty()
        except ModelError:
            fits[key] = False
        if fits[key]:
            yield shapes


def check_ahead(model: Model, plugin: Plugin) -> None:
    """Raise for the nodes of a model with dynamic shapes that are refused whatever the shapes."""
    require_tensors(model, plugin)
    draft = simplify(model)
    certain = refusals_of({n: n.meta["refusal"] for n in draft.nodes if "refusal" in n.meta})
    errors: list[UnsupportedError] = []
    for shapes in trial_shapes(model):
        try:
            lower(model, plugin, shapes)
        except ModelError:
            continue  # The model doesn't take these shapes, which says nothing about others.
        except UnsupportedError as error:
            errors.append(error)
            if [each.refusals for each in errors] == [error.refusals] * _ENOUGH_AGREEING:
                break
        else:
            return
    # With an input of unknown rank, a refusal may be down to the rank that was guessed.
    if errors and all(spec.shape is not None for spec in model.description.inputs):
        always = set.intersection(*({r.node for r in error.refusals} for error in errors))
        if len(always) == len(errors[0].refusals):
            raise errors[0]
        certain = [refusal for refusal in errors[0].refusals if refusal.node in always]
    if certain:
        raise unsupported(plugin.name, certain)
