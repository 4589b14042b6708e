"""Skipping the nodes that `outputs=` doesn't need.

Runtimes run a whole graph, whichever outputs are fetched. So a selection that leaves out enough
work runs on a pruned copy of the model, which is opened, cached and verified like any other.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

from hal.errors import Error, UnsupportedError
from hal.model import Model
from hal.session.copies import Copies, Copy
from hal.session.plan import Plan
from hal.storage import files
from hal.storage.cache import CacheEntry

_OPEN_COPIES = 4
_REMEMBERED = 256
_LARGEST_HELD_TWICE = 2 << 30
_COSTLY = ("Attention", "Conv", "Einsum", "Gemm", "GRU", "Loop", "LSTM", "MatMul", "RNN", "Scan")
# A copy pays if it leaves out this share of the costly nodes, their weights, or all nodes.
_LEAST_SHARES = (0.1, 0.1, 0.25)


def _work(graph: Any) -> tuple[int, int, int]:
    costly = [node for node in graph.node if any(name in node.op_type for name in _COSTLY)]
    operands = {name for node in costly for name in node.input}
    weights = sum(math.prod(t.dims) for t in graph.initializer if t.name in operands)
    return len(costly), weights, len(graph.node)


def prune(model: Model, outputs: Iterable[str]) -> Any:
    """The model's proto with only these outputs, or None if that would save too little."""
    from hal.model.protos import free_names, remove_where

    proto, wanted = model.proto(), set(outputs)
    graph = proto.graph
    producers = {name: node for node in graph.node for name in node.output if name}
    needed, pending = set[str](), list(wanted)
    while pending:
        if (name := pending.pop()) and name not in needed:
            needed.add(name)
            pending.extend(free_names(producers[name]) if name in producers else ())
    before = _work(graph)
    needed.update(value.name for value in graph.input)  # It takes the same requests.
    remove_where(graph.output, lambda value: value.name not in wanted)
    remove_where(graph.node, lambda node: needed.isdisjoint(node.output))
    remove_where(graph.initializer, lambda tensor: tensor.name not in needed)
    remove_where(graph.value_info, lambda value: value.name not in needed)
    work = zip(before, _work(graph), _LEAST_SHARES, strict=True)
    return proto if any(whole - kept >= share * whole > 0 for whole, kept, share in work) else None


class Pruner:
    """Opens a copy for each of the first few selections that it pays for."""

    def __init__(self, plan: Plan, entry: CacheEntry | None) -> None:
        self._entry = entry
        self._outputs = len(plan.runs.description.outputs)
        self._pays: dict[frozenset[str], bool] = {}
        model, context = plan.runs, plan.context
        self._possible = not (
            model.format != "onnx"
            or model.side_file  # It is for the whole model.
            or model.size > _LARGEST_HELD_TWICE
            or model.description.random  # A copy would start the seeded sequence again.
            or context.dump_dir  # A dump has every output.
            or context.force_unsupported  # Its indices are the whole model's.
        )

    def may_pay(self, outputs: frozenset[str]) -> bool:
        """It is quick, and never waits."""
        if outputs in self._pays:
            return self._pays[outputs]
        return self._possible and 0 < len(outputs) < self._outputs and len(self._pays) < _REMEMBERED

    def copy(self, copies: Copies[Copy], outputs: frozenset[str]) -> Copy | None:
        try:
            if self.may_pay(outputs):
                return copies.get(outputs, functools.partial(self._plan, outputs))
        except (Error, OSError, MemoryError):  # The whole model still gives the answer.
            self._pays[outputs] = False
        return None

    def _plan(self, outputs: frozenset[str], plan: Plan, resources: contextlib.ExitStack) -> Plan:
        from hal.model.editing import as_model

        entry, futile = self._entry, f"unpruned-{files.digest_json(sorted(outputs))}"
        if sum(self._pays.copy().values()) >= _OPEN_COPIES or (entry and entry.read_note(futile)):
            raise UnsupportedError("another copy doesn't pay")
        plan.runs.check_unchanged()
        if (proto := prune(plan.runs, outputs)) is None:
            if entry:
                entry.write_note(futile, True)
            raise UnsupportedError("this copy doesn't pay")
        self._pays[outputs], cache = True, plan.cache()
        runs = resources.enter_context(as_model(proto, plan.runs, cache))
        # Two objects mark a model that tuning derived, which has guards of its own.
        model = runs if plan.runs is plan.model else dataclasses.replace(runs)
        return plan.for_copy(cache_dir=cache.folder).replace(model=model, runs=runs)
