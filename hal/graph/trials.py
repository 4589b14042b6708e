"""Trying a model with dynamic shapes at made-up ones, to refuse at load what no run could do."""

from collections.abc import Iterator

from hal.errors import ModelError, UnsupportedError
from hal.graph.lowering import lower, refusals_of, require_tensors, unsupported
from hal.graph.simplify import simplify
from hal.model import Model
from hal.registry import Plugin
from hal.tensors import Shapes

# For the first axis, an image's channels, and any other axis.
_TRIAL_SIZES = ((1, 3, 32), (2, 2, 2), (1, 1, 1), (3, 3, 3), (1, 3, 224), (1, 1, 256), (12, 12, 12))


def trial_shapes(model: Model) -> Iterator[Shapes]:
    specs = model.description.inputs
    for batch, channels, other in _TRIAL_SIZES:
        named: dict[str, int] = {}
        shapes = {}
        for spec in specs:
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
