"""What the tuner tries, and in which order: cheap and exact candidates go first."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from hal.config import registry
from hal.plugin.tuning import Recipe, Variant
from hal.system import cpu
from hal.tuning.arena import LEAST_GAIN, Attempt, Candidate, Contender
from hal.tuning.entry import PRECISION
from hal.tuning.recipes import Recipes
from hal.tuning.target import Offers
from hal.tuning.tournament import Result, Tournament

_BATCHES = {"rapid": (8, 32), "normal": (8, 32, 128), "exhaustive": (4, 8, 16, 32, 64, 128, 256)}
_ACCELERATOR_STREAMS = (2, 4)
_PARALLEL_GROUPS = (2, 4, 8)
_WITHIN_REACH = 0.7
_MOST_SHAPES = 8


class Search:
    def __init__(self, tournament: Tournament, offers: Offers, recipes: Recipes) -> None:
        self._tournament = tournament
        self._offers = offers
        self._recipes = recipes
        self._context = tournament.arena.context
        self._device = tournament.arena.device
        self._has_budget = bool(tournament.test.new_judge().budget.limits)
        self._exhaustive = self._context.tuning_level == "exhaustive"
        self._threads = cpu.plan(self._context).threads

    @property
    def _best(self) -> Candidate:
        return self._tournament.champion.candidate

    def run(self) -> Contender:
        """Once the time is up it goes on with no trials, to list what is left."""
        self._turn_scheduling_knobs()  # First too, since it changes which of the rest is best.
        if self._device == "cpu":
            self._explore_cpu()
        else:
            self._explore_accelerator()
        return self._tournament.confirmed_winner()

    def _explore_accelerator(self) -> None:
        for backend in self._offers:
            plain, variants = self._tournament.fresh(backend), self._variants(backend)
            if self._tournament.challenge(plain) in (Result.FAILED, Result.INACCURATE):
                continue
            combining = [Candidate.of(backend, each) for each in variants if each.combines]
            others = [Candidate.of(backend, each) for each in variants if not each.combines]
            combining += self._precisions(backend, PRECISION[self._device])
            Combinations(self._tournament, plain, combining, others).search()
        self._turn_scheduling_knobs()

    def _explore_cpu(self) -> None:
        tournament, first = self._tournament, self._tournament.baseline.candidate.backend
        backends = [b for b in self._offers if b == first or self._takes_the_shapes(b)]
        self._try_trimming()
        # Those with int8 are the likely winners, and the rest are often slow to load.
        likely = [b for b in backends if b == first or self._has_int8(b)]
        working = [
            b for b in likely if tournament.challenge(self._recipes.base(b)) is not Result.FAILED
        ]
        self._recipes.try_all([b for b in working if self._within_reach(b)], lossy=False)
        if self._within_reach(leader := self._best.backend):
            base = self._recipes.base(leader)
            self._recipes.exact[leader] = self._try_variants(base, lossy=False)
        if any("bf16" in feature for feature in cpu.features()):  # It needs no calibration.
            for backend in working:
                self._try_precisions(backend, ["fast_math"])
        if self._has_budget:
            self._recipes.try_all(likely, lossy=True)
        self._recipes.close()
        self._try_parallel_groups()
        self._try_variants(self._best)
        for backend in backends:
            self._try_backend(backend)
        self._turn_scheduling_knobs()
        self._try_variants(self._best)
        self._climb("threads", list(_halvings(self._threads)))
        if cpu.CAN_BIND:
            self._climb("bind_mode", ["higher_cpu"])

    def _try_trimming(self) -> None:
        """It leaves zeros in outputs that have a value per position, and that takes a budget."""
        layout = self._tournament.arena.layout
        if not layout or "trim_padding" in {*self._context.given(), *self._best.fields}:
            return
        if layout.outputs and not self._has_budget:
            why = "not tried: it zeroes the padded positions, which any budget allows"
            self._tournament.attempts.append(Attempt("trim_padding", verdict=why))
            return
        trimmed = self._best.changed("trim_padding", "trim_padding", {"trim_padding": True})
        self._tournament.challenge(trimmed)
        given = {*self._context.given(), *trimmed.fields}
        if self._context.tuning_goal == "throughput" and "max_batch" not in given:
            # Only with it can requests of unequal length be joined.
            self._tournament.challenge(
                trimmed.changed("max_batch", "max_batch=8", {"max_batch": 8})
            )

    def _within_reach(self, backend: str) -> bool:
        """Whether a lossless change might yet make it the best."""
        speedup = self._tournament.speedup(self._recipes.base(backend))
        best = self._tournament.speedup(self._best)
        return self._exhaustive or not speedup or speedup > _WITHIN_REACH * best

    def _has_int8(self, backend: str) -> bool:
        own = any(isinstance(offer, Recipe) and offer.lossy for offer in self._offers[backend])
        return registry.plugin(backend).backend.int8_kernels or (own and self._has_budget)

    def _takes_the_shapes(self, backend: str) -> bool:
        static = registry.plugin(backend).backend.static_shapes
        if refused := static and self._tournament.arena.shapes > _MOST_SHAPES:
            why = "not tried: it compiles a network for each shape, and the samples have many"
            self._tournament.attempts.append(Attempt(backend, verdict=why))
        return not refused

    def _try_backend(self, backend: str) -> None:
        """Its speed in fp32 says nothing of its lossy candidates, so those are always tried."""
        tournament, plain = self._tournament, self._recipes.base(backend)
        tournament.challenge(plain)
        if tournament.speedup(plain):
            self._try_variants(plain, lossy=None if self._within_reach(backend) else True)
            self._try_precisions(backend, PRECISION["cpu"])

    def _try_precisions(self, backend: str, names: Sequence[str]) -> None:
        for precision in self._precisions(backend, names):
            self._tournament.challenge(self._recipes.base(backend).joined(precision))

    def _precisions(self, backend: str, names: Sequence[str]) -> list[Candidate]:
        return [
            Candidate(backend).changed(name, name, {name: True}, lossy=True)
            for name in names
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

    def _try_variants(self, best: Candidate, lossy: bool | None = None) -> Candidate:
        """Gives `best` with those that won. `lossy` narrows them to one kind."""
        for variant in (x for x in self._variants(best.backend) if lossy in (None, x.lossy)):
            candidate = best.joined(Candidate.of(best.backend, variant))
            if self._tournament.challenge(candidate) is Result.WON:
                best = candidate
        return best

    def _turn_scheduling_knobs(self) -> None:
        if self._context.tuning_goal == "throughput":
            sizes, current = (
                _BATCHES[self._context.tuning_level],
                self._best.fields.get("max_batch", 1),
            )
            self._climb("max_batch", [size for size in sizes if size > current])
            shares = sorted({*_halvings(self._threads), self._threads} - {1})
            self._climb("streams", shares if self._device == "cpu" else _ACCELERATOR_STREAMS)

    def _try_parallel_groups(self) -> None:
        trims = self._tournament.arena.fields(self._best).get("trim_padding")
        if trims and self._context.tuning_goal == "latency":
            self._climb("parallel_groups", [n for n in _PARALLEL_GROUPS if n <= self._threads])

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


_Chosen = frozenset[int]
"""Some of the settings, by position."""


class Combinations:
    """The search on an accelerator, where settings that are slower alone can be best together.

    It starts with all that combine switched on, and then switches one setting at a time.
    """

    def __init__(
        self,
        tournament: Tournament,
        plain: Candidate,
        combining: Sequence[Candidate],
        others: Sequence[Candidate],
    ) -> None:
        """Each setting is a candidate that differs from the backend's defaults in that alone."""
        self._tournament = tournament
        self._plain = plain
        self._settings = [*combining, *others]
        self._combining = range(len(combining))
        self._speeds: dict[_Chosen, float] = {}

    def search(self) -> None:
        lossy = [n for n in self._combining if self._settings[n].lossy]
        lossless = [n for n in self._combining if n not in lossy]
        if not self._speed(self._together(lossless)):
            lossless = [n for n in lossless if self._speed(frozenset({n}))]
        # The lossless ones go first, so that precision is given up only for a gain over them.
        starts = [self._together(lossless), *(self._together([*lossless, n]) for n in lossy)]
        best, *rest = sorted(starts, key=self._speed, reverse=True)
        defaults: _Chosen = frozenset()
        further = {
            "rapid": [defaults] if self._speed(best) < self._speed(defaults) else [],
            "normal": [defaults],
            "exhaustive": [defaults, *rest, *(frozenset({n}) for n in range(len(self._settings)))],
        }
        for start in (best, *further[self._tournament.arena.context.tuning_level]):
            self._climb(start)

    def _together(self, settings: Sequence[int]) -> _Chosen:
        """Of two that set the same option, the earlier is kept."""
        return functools.reduce(self._switched, reversed(settings), frozenset())

    def _switched(self, chosen: _Chosen, setting: int) -> _Chosen:
        if setting in chosen:
            return chosen - {setting}
        names = self._settings[setting].options.keys()
        kept = (n for n in chosen if names.isdisjoint(self._settings[n].options))
        return frozenset({*kept, setting})

    def _climb(self, chosen: _Chosen) -> None:
        """By measured speed, so the way may lead through candidates that are not the best."""
        before = None
        while chosen != before:
            before = chosen
            for setting in range(len(self._settings)):
                neighbour = self._switched(chosen, setting)
                if self._speed(neighbour) > LEAST_GAIN * self._speed(chosen):
                    chosen = neighbour

    def _speed(self, chosen: _Chosen) -> float:
        """Zero for what fails or misses the budget, and for what holds a setting that does."""
        if any(self._speeds.get(frozenset({n})) == 0 for n in chosen):
            return 0
        if chosen not in self._speeds:
            settings = (self._settings[n] for n in sorted(chosen))
            candidate = functools.reduce(Candidate.joined, settings, self._plain)
            usable = self._tournament.challenge(candidate) in (Result.WON, Result.SLOW)
            self._speeds[chosen] = self._tournament.speedup(candidate) if usable else 0
        return self._speeds[chosen]
