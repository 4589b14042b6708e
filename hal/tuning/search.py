"""What the tuner tries, with the largest likely gains first in case the time runs out."""

from collections.abc import Iterator, Sequence
from typing import Any

from hal.plugin.tuning import Variant
from hal.system import cpu
from hal.tuning.arena import Contender
from hal.tuning.candidate import Attempt, Candidate
from hal.tuning.combinations import Combinations
from hal.tuning.entry import PRECISION
from hal.tuning.lineup import Offers
from hal.tuning.recipes import Recipes
from hal.tuning.tournament import Result, Tournament
from hal.tuning.trial import OutOfTime

_BATCHES = {"rapid": (8, 32), "normal": (8, 32, 128), "exhaustive": (4, 8, 16, 32, 64, 128, 256)}
_ACCELERATOR_STREAMS = (2, 4)
_WITHIN_REACH = 0.7


class Search:
    def __init__(self, tournament: Tournament, offers: Offers, recipes: Recipes) -> None:
        self._tournament = tournament
        self._offers = offers
        self._recipes = recipes
        self._context = tournament.arena.context
        self._device = tournament.arena.device
        self._has_budget = bool(tournament.arena.budget.limits)
        self._exhaustive = self._context.tuning_level == "exhaustive"
        self._threads = cpu.plan(self._context).threads

    @property
    def _best(self) -> Candidate:
        return self._tournament.champion.candidate

    def run(self) -> Contender:
        try:
            self._turn_scheduling_knobs()  # First too, since it changes which of the rest is best.
            if self._device == "cpu":
                self._explore_cpu()
            else:
                self._explore_accelerator()
        except OutOfTime:
            attempts = self._tournament.attempts
            attempts[-1].verdict = attempts[-1].verdict or "the time ran out"
            attempts.append(Attempt("(any others)", verdict="the time ran out"))
        return self._tournament.confirmed_winner()

    def _explore_accelerator(self) -> None:
        for backend in self._offers:
            plain, variants = self._tournament.fresh(backend), self._variants(backend)
            if self._tournament.challenge(plain) in (Result.FAILED, Result.INACCURATE):
                continue
            combining = [Candidate.of(backend, each) for each in variants if each.combines]
            others = [Candidate.of(backend, each) for each in variants if not each.combines]
            combining += self._precisions(backend)
            Combinations(self._tournament, plain, combining, others).search()
        self._turn_scheduling_knobs()

    def _explore_cpu(self) -> None:
        tournament = self._tournament
        if self._has_budget:
            self._recipes.try_all(tournament, lossy=True)
        if self._within_reach(tournament.fresh(tournament.baseline.candidate.backend)):
            self._recipes.try_all(tournament, lossy=False)
        self._try_variants(self._best)
        for backend in self._offers:
            self._try_backend(backend)
        self._turn_scheduling_knobs()
        self._try_variants(self._best)
        self._climb("threads", list(_halvings(self._threads)))
        if cpu.CAN_BIND:
            self._climb("bind_mode", ["higher_cpu"])

    def _within_reach(self, candidate: Candidate) -> bool:
        """Whether a lossless change might yet make it the best."""
        share = 0 if self._exhaustive else _WITHIN_REACH
        return self._tournament.speedup(candidate) > share * self._tournament.speedup(self._best)

    def _try_backend(self, backend: str) -> None:
        plain = self._tournament.fresh(backend)
        if self._tournament.challenge(plain) is Result.FAILED:
            return
        if self._within_reach(plain):
            self._try_variants(plain)
        for precision in self._precisions(backend):
            self._tournament.challenge(plain.joined(precision))

    def _precisions(self, backend: str) -> list[Candidate]:
        return [
            Candidate(backend).changed(name, name, {name: True}, lossy=True)
            for name in PRECISION[self._device]
            if self._has_budget and name not in self._context.given()
        ]

    def _variants(self, backend: str) -> list[Variant]:
        """Those that the budget allows, and that leave the caller's options alone."""
        fixed = self._context.options.get(backend, {}).keys()
        return [
            offer
            for offer in self._offers[backend]
            if isinstance(offer, Variant)
            and (self._has_budget or not offer.lossy)
            and fixed.isdisjoint({**offer.options, **offer.while_tuning})
        ]

    def _try_variants(self, best: Candidate) -> None:
        for variant in self._variants(best.backend):
            candidate = best.joined(Candidate.of(best.backend, variant))
            if self._tournament.challenge(candidate) is Result.WON:
                best = candidate

    def _turn_scheduling_knobs(self) -> None:
        if self._context.tuning_goal == "throughput":
            sizes, current = (
                _BATCHES[self._context.tuning_level],
                self._best.fields.get("max_batch", 1),
            )
            self._climb("max_batch", [size for size in sizes if size > current])
            shares = sorted({*_halvings(self._threads), self._threads} - {1})
            self._climb("streams", shares if self._device == "cpu" else _ACCELERATOR_STREAMS)

    def _climb(self, knob: str, values: Sequence[Any]) -> None:
        """Turn one knob of the best so far through its values, until one does worse."""
        for value in () if knob in self._context.given() else values:
            candidate = self._best.changed(knob, f"{knob}={value}", {knob: value})
            if self._tournament.has_tried(candidate):
                continue
            result = self._tournament.challenge(candidate)
            if result is Result.FAILED or not (result is Result.WON or self._exhaustive):
                return


def _halvings(number: int) -> Iterator[int]:
    while number := number // 2:
        yield number
