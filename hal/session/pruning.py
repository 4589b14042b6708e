"""Skipping the nodes that `outputs=` doesn't need.

Runtimes run a whole graph, whichever outputs are fetched. So a selection that leaves out enough
work runs on a pruned copy of the model, which is opened, cached and verified like any other.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from hal.errors import Error
from hal.model import Model
from hal.runtime.base import closed_error
from hal.session.plan import Plan, cache_for
from hal.session.relaxing import Answer, Open
from hal.storage import files
from hal.storage.cache import CacheEntry
from hal.system import forking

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


class PrunedCopies:
    """One for each of the first few selections that it pays for."""

    def __init__(self, plan: Plan, entry: CacheEntry | None) -> None:
        self._plan, self._entry = plan, entry
        self._answers: dict[frozenset[str], Answer | None] = {}
        self._resources = contextlib.ExitStack()
        self._lock = forking.Lock()
        self._closed = False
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
        if outputs in self._answers:
            return self._answers[outputs] is not None
        fewer = 0 < len(outputs) < len(self._plan.runs.description.outputs)
        return fewer and self._possible and len(self._answers) < _REMEMBERED

    def get(self, outputs: frozenset[str], open_plan: Open) -> Answer | None:
        if outputs not in self._answers and self.may_pay(outputs):
            with self._lock:
                if self._closed:
                    raise closed_error()
                if outputs not in self._answers:
                    self._answers[outputs] = self._open(outputs, open_plan)
        return self._answers.get(outputs)

    def _open(self, outputs: frozenset[str], open_plan: Open) -> Answer | None:
        from hal.model.editing import as_model

        plan, entry = self._plan, self._entry
        futile = f"unpruned-{files.digest_json(sorted(outputs))}"
        full = sum(map(bool, self._answers.values())) >= _OPEN_COPIES
        if full or (entry and entry.read_note(futile)):
            return None
        # Whatever keeps a copy from opening, the whole model still gives the answer.
        with contextlib.suppress(Error, OSError, MemoryError), contextlib.ExitStack() as resources:
            plan.runs.check_unchanged()
            if (proto := prune(plan.runs, outputs)) is None:
                if entry:
                    entry.write_note(futile, True)
                return None
            cache = cache_for(plan.context, in_memory=plan.model.path is None)
            runs = resources.enter_context(as_model(proto, plan.runs, cache))
            # Two objects mark a model that tuning derived, which has guards of its own.
            model = runs if plan.runs is plan.model else dataclasses.replace(runs)
            copy = plan.for_copy(cache_dir=cache.folder)
            answer = open_plan(copy.replace(model=model, runs=runs, input_ranges={}), resources)
            self._resources.push(resources.pop_all())
            return answer
        return None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._answers.clear()
            self._resources.close()
