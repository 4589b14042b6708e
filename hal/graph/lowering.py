"""From a model to a graph of nodes that a plugin accepts, or to one error that says why not."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from hal.config.registry import Plugin
from hal.errors import ModelError, Refusal, UnsupportedError, printable
from hal.graph.analysis.masking import add_marks
from hal.graph.building.draft import Draft, Names, assemble
from hal.graph.guards.indices import add_limits
from hal.graph.legalize import legalize
from hal.graph.nodes import constant, dimensions, origin
from hal.graph.reading.simplify import blaming, read, simplify
from hal.model import Model
from hal.model.guards import Guard
from hal.tensors import Array, Shapes

_NAMES_SHOWN = 3
# For the first axis, an image's channels, and any other axis.
_TRIAL_SIZES = ((1, 3, 32), (1, 1, 1), (1, 3, 224), (2, 2, 2), (1, 1, 256), (3, 3, 3), (12, 12, 12))
# For a model that takes none of those, as one of audio with a long window may not.
_LARGE_SIZES = ((1, 3, 1024), (1, 1, 16000), (16000, 1, 16000))
_MOST_ITEMS = 2**22
_ENOUGH_AGREEING = 3


@dataclass(frozen=True)
class Lowered:
    model: ir.Model
    constants: dict[str, Array]
    """The model's outputs that are the same on every run, which the graph leaves out.

    They may be all of them, and then the graph is empty."""
    limits: list[Guard]
    renamed: dict[str, str]
    """The graph's name for each output that is also an input, as two values can't share one."""


def unsupported(backend: str, refusals: Sequence[Refusal]) -> UnsupportedError:
    """The error that lists these nodes, grouped by operator and reason."""
    groups: dict[tuple[str, str], list[str]] = {}
    for refusal in refusals:
        groups.setdefault((refusal.op_type, refusal.reason), []).append(repr(refusal.node))
    lines = [f"{backend} can't run {len(refusals)} of the model's nodes:"]
    for (op_type, reason), names in groups.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"  {op_type} ({', '.join(names[:_NAMES_SHOWN])}{more}): {reason}")
    return UnsupportedError(printable("\n".join(lines)), refusals)


def refusals_of(refused: Mapping[ir.Node, str]) -> list[Refusal]:
    """One for each of the model's nodes, without those that only follow an unknown operator."""
    found: dict[object, Refusal] = {}
    for node, reason in refused.items():
        untyped = [value for value in node.inputs if value is not None and value.type is None]
        if "refusal" in node.meta or not any(value.producer() in refused for value in untyped):
            source = origin(node)
            found.setdefault(source, Refusal(source.name, source.op_type, reason))
    return list(found.values())


def _refuse_whole(model: Model, backend: str, reason: str) -> UnsupportedError:
    refusals = [Refusal(name, op_type, reason) for name, op_type in model.description.nodes]
    return UnsupportedError(printable(f"{backend} can't run this model: {reason}"), refusals)


def require_tensors(model: Model, plugin: Plugin) -> None:
    for spec in (*model.description.inputs, *model.description.outputs):
        if spec.kind != "tensor" or spec.optional:
            kind = "optional" if spec.optional else f"a {spec.kind}"
            raise _refuse_whole(model, plugin.name, f"{spec.name!r} is {kind}, not a plain tensor")


def refused_in(draft: Draft, plugin: Plugin, name: str) -> tuple[list[Guard], dict[ir.Node, str]]:
    """Make the draft fit the plugin. Gives its limits, and the nodes that are still refused."""
    hook = plugin.hook
    with blaming(name):
        limits = add_limits(draft)
    return limits, legalize(draft, lambda node: hook.hal_check_node(node=node), hook.hal_rewrites())


def lower(model: Model, plugin: Plugin, shapes: Shapes | None) -> Lowered:
    require_tensors(model, plugin)
    draft = simplify(model, shapes)
    with blaming(model.name):
        marks = add_marks(draft)
    limits, refused = refused_in(draft, plugin, model.name)
    if refused and marks:  # The runtime may lack only what the marks need.
        draft, marks = simplify(model, shapes), []
        limits, refused = refused_in(draft, plugin, model.name)
    if refused:
        raise unsupported(plugin.name, refusals_of(refused))
    arrays = {name: constant(value) for name, value in draft.outputs.items()}
    constants = {name: array for name, array in arrays.items() if array is not None}
    inputs = [spec.name for spec in model.description.inputs]
    names = Names([*inputs, *draft.outputs])
    renamed = {name: names.fresh(name) for name in inputs if name in draft.outputs}
    draft.outputs = {renamed.get(n, n): v for n, v in draft.outputs.items() if n not in constants}
    limits = [limit for limit in (*marks, *limits) if limit.tensor not in constants]
    return Lowered(assemble(draft), constants, limits, renamed)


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
