"""A model's inner tensors as one side computes them, with a bound on how many are kept."""

from collections.abc import Iterable
from typing import Any

from hal.tensors import Feeds
from hal.tools.compare import flow as flows
from hal.tools.compare.sides import Side


class Tensors:
    def __init__(self, flow: flows.Flow, side: Side, start: Feeds | None = None) -> None:
        """`start` takes the place of these tensors, so it is always kept."""
        self.side = side
        self._flow = flow
        self._given = flow.feeds | (start or {})
        self._known: dict[str, Any] = dict(self._given)

    def get(self, names: Iterable[str]) -> dict[str, Any]:
        """What is missing is computed from the nearest tensors that are known."""
        flow, wanted = self._flow, dict.fromkeys(names)
        missing = [name for name in wanted if name not in self._known]
        steps = flow.upstream(missing, lambda name: name in self._known and flow.can_feed(name))
        for window in flow.windows(steps):
            rest = [at for at in steps if at > window[-1]]
            useful = {*wanted, *flow.inputs_of(rest)}
            if outputs := [name for name in flow.made_by(window) if name in useful]:
                needed = flow.needed(outputs, within=window)
                piece = flow.cut(needed, outputs, self.get(flow.inputs_of(needed)))
                self._make_room(outputs, {*useful, *flow.leaving(range(window[0]))})
                self._known |= self.side.run(piece)
        return {name: self._known[name] for name in wanted}

    def _make_room(self, coming: list[str], kept: set[str]) -> None:
        if sum(map(self._flow.size, (*self._known, *coming))) > flows.WINDOW_BYTES:
            kept.update(self._given)
            self._known = {name: value for name, value in self._known.items() if name in kept}
