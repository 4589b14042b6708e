"""Enforcing guards, around any way of computing a model."""

from collections.abc import Sequence
from typing import Any

from hal.model.guards import Guard
from hal.runtime.base import Call, Compute
from hal.tensors import Feeds


def enforce(guards: Sequence[Guard], run: Compute, outputs: int) -> Compute:
    """Check inputs before the run and results after it. Only the first `outputs` are handed on."""
    before = [(guard.tensor, guard.check) for guard in guards if isinstance(guard.tensor, str)]
    after = [(guard.tensor, guard.check) for guard in guards if isinstance(guard.tensor, int)]

    def guarded(feeds: Feeds, call: Call | None = None) -> Sequence[Any]:
        for name, check in before:
            check(feeds[name])
        results = run(feeds, call)
        for position, check in after:
            check(results[position])
        return results[:outputs]

    return guarded if guards else run
