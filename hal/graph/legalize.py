"""Rewriting the nodes that a runtime refuses until it accepts them."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from hal.errors import ModelError, UnsupportedError
from hal.graph.building import inference
from hal.graph.building.allowance import Allowance
from hal.graph.building.builder import Builder, NotApplicableError, Rewrite, detach, folded
from hal.graph.building.draft import Draft, copy_of, prune
from hal.graph.nodes import is_tensor, nested, origin, signature, static_shape, subgraphs
from hal.graph.rewrites import shared_rewrites

Check = Callable[[ir.Node], str | None]
"""Gives the reason to rewrite a node. It raises UnsupportedError to refuse one outright."""
MAX_DEPTH = 12


@dataclass
class _Replacement:
    nodes: list[ir.Node]
    values: list[ir.Value | None]


class _Search:
    """A depth-first search for accepted nodes that compute what a refused one does."""

    def __init__(self, check: Check, own: Mapping[str, Rewrite], allowance: Allowance) -> None:
        self._check = check
        self._own = own
        self._memo: inference.Memo = {}
        self._allowance = allowance
        self._path: list[tuple[str, Rewrite]] = []
        self._winners: dict[Hashable, Rewrite] = {}
        # Kinds of node that are being rewritten, or couldn't be. This is what ends cycles.
        self._closed: dict[Hashable, None] = {}
        self._unsolvable: set[Hashable] = set()

    def run(self, node: ir.Node, verbatim: bool = False) -> _Replacement | str:
        """What to put in the node's place, or why it is refused."""
        if reason := node.meta.get("refusal") or _untyped(node):
            return str(reason)
        self._closed.clear()
        found = self._solve(node, verbatim)
        if isinstance(found, str):
            self._unsolvable.add(signature(node))
            if node.meta.get("dispensable"):  # A precaution isn't worth refusing the model for.
                return _Replacement([], [node.inputs[0]])
        return found

    def _solve(self, node: ir.Node, verbatim: bool) -> _Replacement | str:
        # An earlier rewrite may have made its inputs constant.
        if constants := folded(node, self._allowance):
            return _Replacement([], [*constants])
        try:
            reason = self._check(node) or self._check_inside(node)
        except UnsupportedError as error:
            return str(error)
        if reason is None:
            return _Replacement([node], list(node.outputs))
        key = signature(node)
        if subgraphs(node):
            return reason
        if key in self._closed or key in self._unsolvable or len(self._path) >= MAX_DEPTH:
            return reason
        closed_before = len(self._closed)
        self._closed[key] = None
        own = [self._own[node.op_type]] if node.op_type in self._own else []
        winner = [self._winners[key]] if key in self._winners else []
        for rewrite in dict.fromkeys([*own, *winner, *shared_rewrites(node.op_type)]):
            if found := self._attempt(rewrite, node, verbatim):
                self._winners[key] = rewrite
                # What failed on the way may have failed only because this node was open.
                while len(self._closed) > closed_before:
                    self._closed.popitem()
                return found
        return reason

    def _check_inside(self, node: ir.Node) -> str | None:
        """Subgraphs aren't rewritten, so the runtime has to take each of their nodes as it is."""
        for inner in itertools.islice(nested(node), 1, None):
            try:
                reason = inner.meta.get("refusal") or _untyped(inner) or self._check(inner)
            except UnsupportedError as error:
                reason = str(error)
            if reason:
                return f"its subgraph has a {inner.op_type} that is refused: {reason}"
        return None

    def _attempt(self, rewrite: Rewrite, node: ir.Node, verbatim: bool) -> _Replacement | None:
        step = (node.op_type, rewrite)
        if self._path.count(step) >= 2:
            return None
        b = Builder(origin(node), self._memo, self._allowance, verbatim=verbatim)
        self._path.append(step)
        try:
            values = _apply(rewrite, b, node)
            found = None if values is None else self._solve_all(b, values, verbatim)
        finally:
            self._path.pop()
        if found is None:
            b.discard()
        return found

    def _solve_all(
        self, b: Builder, values: list[ir.Value | None], verbatim: bool
    ) -> _Replacement | None:
        accepted: list[ir.Node] = []
        for node in prune(b.nodes, values):
            found = "untyped" if _untyped(node) else self._solve(node, verbatim)
            if isinstance(found, str):
                b.nodes += accepted
                return None
            accepted += found.nodes
            moved = _substitute(node, found)
            values = [None if value is None else moved.get(value, value) for value in values]
        return _Replacement(accepted, values)


def _untyped(node: ir.Node) -> str | None:
    values = [value for value in (*node.inputs, *node.outputs) if value is not None]
    if any(value.type is None for value in values):
        return "the type of a value that it reads or makes is unknown"
    return None if all(map(is_tensor, values)) else "it works on sequences or optional values"


def _apply(rewrite: Rewrite, b: Builder, node: ir.Node) -> list[ir.Value | None] | None:
    try:
        result = rewrite(b, node)
    except (NotApplicableError, ModelError):  # The second: an operator doesn't take these types.
        return None
    if result is None:
        return None
    values = [result] if isinstance(result, ir.Value) else list(result)
    values += [None] * (len(node.outputs) - len(values))
    for old, new in zip(node.outputs, values, strict=False):
        if new is None:
            if old.uses() or old.meta.get("wanted"):
                return None
            continue
        shapes = {static_shape(old), static_shape(new)} - {None}
        if new.dtype != old.dtype or len(shapes) > 1:
            return None
        if static_shape(new) is None and old.shape is not None and new.producer() in b.nodes:
            new.shape = old.shape
        new.meta["wanted"] = True
    return values[: len(node.outputs)]


def _substitute(node: ir.Node, found: _Replacement) -> dict[ir.Value, ir.Value]:
    if found.nodes == [node]:
        return {}
    moved = {
        old: new for old, new in zip(node.outputs, found.values, strict=True) if new is not None
    }
    for old, new in moved.items():
        old.replace_all_uses_with(new)
        new.name = new.name or old.name
        if old.meta.get("non_negative"):
            new.meta["non_negative"] = True
    detach(node)
    return moved


def legalize(
    draft: Draft, check: Check, rewrites: Mapping[str, Rewrite] | None = None
) -> dict[ir.Node, str]:
    """Rewrite the draft in place, and give the nodes that are still refused, with the reasons.

    Afterwards each output is a constant, or comes from a node and has only one name.
    """
    search, refused, nodes = _Search(check, rewrites or {}, draft.allowance), {}, []
    moved: dict[ir.Value, ir.Value] = {}

    def rewrite_all(pending: Sequence[ir.Node], verbatim: bool = False) -> None:
        for value in draft.outputs.values():
            value.meta["wanted"] = True
        for node in pending:
            found = search.run(node, verbatim)
            if isinstance(found, str):
                refused[node] = found
                nodes.append(node)
            else:
                nodes.extend(found.nodes)
                moved.update(_substitute(node, found))
        draft.outputs = {name: moved.get(value, value) for name, value in draft.outputs.items()}

    rewrite_all(draft.nodes)
    copies, seen = Builder(), set(draft.inputs)
    for name, value in draft.outputs.items():
        if value in seen and value.const_value is None:
            copies.origin = draft.origins.get(name)
            draft.outputs[name] = copy_of(copies, value)
        seen.add(value)
    rewrite_all(copies.nodes, verbatim=True)
    draft.nodes = prune(nodes, draft.outputs.values())
    return {node: refused[node] for node in draft.nodes if node in refused}
