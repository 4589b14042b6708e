"""Exposing a model's inner tensors, to check each node on its own in very few loads."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hal.session.difference import Difference
from hal.session.verification.tolerance import FP32, Precision
from hal.tensors import Feeds
from hal.tools.compare.flow import Flow
from hal.tools.compare.results import TensorTolerance, sharp_difference
from hal.tools.compare.sides import Side


class Tensors:
    """As one side computes them, with a bound on how many are kept."""

    def __init__(self, flow: Flow, side: Side, start: Feeds | None = None) -> None:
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
        if not self._flow.fits([*self._known, *coming]):
            kept.update(self._given)
            self._known = {name: value for name, value in self._known.items() if name in kept}


def _is_a_step_off(expected: Any, found: Difference) -> bool:
    return found.absolute == 1 and getattr(expected, "dtype", None) in (np.int8, np.uint8)


class Survey:
    """The suspect side runs with every tensor as an output. The trusted side then computes each
    node from the suspect's own inputs to it, so no error is carried from one node to the next."""

    def __init__(
        self,
        flow: Flow,
        trusted: Tensors,
        suspect: Tensors,
        tolerance: TensorTolerance,
        precision: Precision,
    ) -> None:
        self._measure, self._precision = tolerance.measure, precision
        self._flow, self._trusted, self._suspect = flow, trusted, suspect
        self.own: dict[str, Difference] = {}
        """The error that each tensor's node adds."""
        self.unmasked: dict[str, Difference] = {}
        """The same, where huge values such as an attention mask's don't set the scale."""
        self.carried: dict[str, Difference] = {}
        """The error of each tensor when each side runs from the model's inputs."""

    def suspects(
        self, steps: Sequence[int], limit: TensorTolerance, carry: bool = True
    ) -> Iterator[list[str]]:
        """For each part of the model that fits in memory, the tensors whose nodes differ.

        With `carry`, a part's carried errors are measured once the caller goes on from it.
        """
        for window in self._flow.windows(steps):
            if names := self._flow.made_by(at for at in window if at in self._flow.repeatable):
                self._check_alone(window, names)
                yield [name for name in names if not limit.passes(self.own[name])]
                if carry:
                    self._measure_carried(names)

    def _measure_carried(self, names: Sequence[str]) -> None:
        ours, theirs = self._trusted.get(names), self._suspect.get(names)
        self.carried |= {name: self._measure(theirs[name], ours[name]) for name in names}

    def _check_alone(self, window: Sequence[int], names: Sequence[str]) -> None:
        steps = self._flow.needed(names, within=self._flow.repeatable.intersection(window))
        theirs = self._suspect.get([*self._flow.read_by(steps), *names])
        alone = self._trusted.side.run(self._flow.apart(steps, names, theirs))
        for name in names:
            found = self._measure(theirs[name], alone[name])
            if self._flow.model.description.quantises and _is_a_step_off(alone[name], found):
                found = dataclasses.replace(found, needs=0)
            self.own[name] = self.unmasked[name] = found
            if found.needs and self._precision is not FP32:  # In fp32 the output's error tells.
                self.unmasked[name] = sharp_difference(theirs[name], alone[name], self._precision)


def first_beyond(
    flow: Flow, errors: Mapping[str, Difference], output: str, tolerance: TensorTolerance
) -> str:
    """Follow an output's error upstream, to the tensor where it first passes the tolerance."""
    name = output
    while True:
        reads = flow.steps[flow.makers[name]].reads
        between = flow.upstream(reads, stop=errors.__contains__)
        nearest = [read for read in (*reads, *flow.read_by(between)) if read in errors]
        beyond = [read for read in nearest if not tolerance.passes(errors[read])]
        if not beyond:
            return name
        name = max(beyond, key=lambda read: errors[read].needs)
