"""From a model to a graph of nodes that a plugin accepts, or to one error that says why not."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from hal.boundary import IndexLimit
from hal.errors import ModelError, Refusal, UnsupportedError, printable
from hal.graph.draft import assemble
from hal.graph.legalize import legalize
from hal.graph.limits import add_limits
from hal.graph.nodes import constant, origin
from hal.graph.simplify import simplify
from hal.model import Model
from hal.registry import Plugin
from hal.tensors import Array, Shapes

_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Lowered:
    model: ir.Model
    constants: dict[str, Array]
    """The model's outputs that are the same on every run, which the graph leaves out."""
    limits: list[IndexLimit]


def unsupported(backend: str, refusals: Sequence[Refusal]) -> UnsupportedError:
    groups: dict[tuple[str, str], list[str]] = {}
    for refusal in refusals:
        groups.setdefault((refusal.op_type, refusal.reason), []).append(repr(refusal.node))
    lines = [f"{backend} can't run {len(refusals)} of the model's nodes:"]
    for (op_type, reason), names in groups.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"  {op_type} ({', '.join(names[:_NAMES_SHOWN])}{more}): {reason}")
    return UnsupportedError(printable("\n".join(lines)), refusals)


def _refusals(refused: Mapping[ir.Node, str]) -> list[Refusal]:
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


def _require_tensors(model: Model, plugin: Plugin) -> None:
    for spec in (*model.description.inputs, *model.description.outputs):
        if spec.kind != "tensor" or spec.optional:
            kind = "optional" if spec.optional else f"a {spec.kind}"
            raise _refuse_whole(model, plugin.name, f"{spec.name!r} is {kind}, not a plain tensor")


def lower(model: Model, plugin: Plugin, shapes: Shapes | None) -> Lowered:
    _require_tensors(model, plugin)
    draft = simplify(model, shapes)
    limits = add_limits(draft)
    refused = legalize(
        draft, lambda node: plugin.hook.hal_check_node(node=node), plugin.hook.hal_rewrites()
    )
    if refused:
        raise unsupported(plugin.name, _refusals(refused))
    # An output with an input's name is that input, and the graph can't have the name twice.
    for value in draft.inputs:
        if value.name in draft.outputs:
            raise _refuse_whole(
                model, plugin.name, f"{value.name!r} is both an input and an output"
            )
    constants = {
        name: array
        for name, value in draft.outputs.items()
        if (array := constant(value)) is not None
    }
    draft.outputs = {name: value for name, value in draft.outputs.items() if name not in constants}
    if not draft.outputs:
        raise _refuse_whole(
            model, plugin.name, "its outputs are constant: nothing is left to compute"
        )
    return Lowered(assemble(draft), constants, [x for x in limits if x.tensor not in constants])


def _trial_shapes(model: Model) -> Iterator[Shapes]:
    specs = model.description.inputs
    if any(spec.shape is None for spec in specs):
        return
    for first, rest in ((1, 32), (2, 2), (1, 224), (1, 1), (3, 3)):
        named: dict[str, int] = {}
        shapes = {}
        for spec in specs:
            sizes = []
            for axis, size in enumerate(spec.shape or ()):
                guess = rest if axis else first
                if isinstance(size, str):
                    size = named.setdefault(size, guess)
                sizes.append(guess if size is None else size)
            shapes[spec.name] = tuple(sizes)
        yield shapes


def check_ahead(model: Model, plugin: Plugin) -> None:
    """Raise for the nodes of a model with dynamic shapes that are refused whatever the shapes."""
    _require_tensors(model, plugin)
    draft = simplify(model)
    certain = _refusals({n: n.meta["refusal"] for n in draft.nodes if "refusal" in n.meta})
    errors: list[UnsupportedError] = []
    for shapes in _trial_shapes(model):
        try:
            lower(model, plugin, shapes)
        except ModelError:
            continue  # The model doesn't take these shapes, which says nothing about others.
        except UnsupportedError as error:
            errors.append(error)
        else:
            return
    if errors:
        always = set.intersection(*({r.node for r in error.refusals} for error in errors))
        if len(always) == len(errors[0].refusals):
            raise errors[0]
        certain = [refusal for refusal in errors[0].refusals if refusal.node in always]
    if certain:
        raise unsupported(plugin.name, certain)
