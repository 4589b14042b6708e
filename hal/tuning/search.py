"""The search: each candidate challenges the best so far, and must be quicker and within budget."""

import contextlib
import dataclasses
import enum
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hal import cpu, registry
from hal.errors import Error, RunTimeoutError, UnsupportedError, WorkerError
from hal.progress import Progress
from hal.tuning.arena import GUEST, Arena, Contender
from hal.tuning.budget import check_applies
from hal.tuning.candidate import Attempt, Candidate
from hal.tuning.entry import PRECISION
from hal.tuning.offers import Recipe, Variant
from hal.tuning.trial import OutOfTime, Trial

Offers = Mapping[str, Sequence[Variant | Recipe]]
"""By backend, with the baseline's first."""

_BATCHES = {"rapid": (8, 32), "normal": (8, 32, 128), "exhaustive": (4, 8, 16, 32, 64, 128, 256)}
_FAILURES = {UnsupportedError: "unsupported", WorkerError: "crashed", RunTimeoutError: "too slow"}
_FINAL_ROUNDS = 7
_WITHIN_REACH = 0.7


class _Result(enum.Enum):
    WON = enum.auto()
    SLOW = enum.auto()
    INACCURATE = enum.auto()
    FAILED = enum.auto()


class Search:
    def __init__(
        self,
        arena: Arena,
        offers: Offers,
        recipes: Sequence[tuple[str, Recipe]],
        calibration: list[str],
        progress: Progress,
    ) -> None:
        self.attempts: list[Attempt] = []
        self._arena = arena
        self._offers = offers
        self._recipes = recipes
        self._calibration = calibration
        self._progress = progress
        self._level = arena.context.tuning_level
        self._fixed = arena.context.given()
        self._deriver: Trial | None = None
        self._numbers = itertools.count()
        self._tried: list[Candidate] = []
        self._trials = contextlib.ExitStack()

    def run(self, deadline: float) -> Contender:
        """The winner. The search stops early enough to time it once more by the deadline."""
        with self._trials:
            baseline = Candidate(next(iter(self._offers)))
            self._baseline = self._champion = self._enter(
                baseline, self._attempt(baseline.name), None
            )
            self._baseline.attempt.speedup, self._baseline.attempt.accuracy = 1.0, "the reference"
            check_applies(
                self._arena.budget, next(self._arena.references(self._baseline, slice(1)))
            )
            self._arena.deadline = deadline - 4 - 4 * _FINAL_ROUNDS * self._baseline.seconds
            try:
                self._explore()
            except OutOfTime:
                self.attempts[-1].verdict = self.attempts[-1].verdict or "the time ran out"
                self.attempts.append(Attempt("(any others)", verdict="the time ran out"))
            self._arena.deadline = math.inf
            self._confirm()
        return self._champion

    def _explore(self) -> None:
        throughput = self._arena.context.tuning_goal == "throughput"
        if throughput:
            self._turn_scheduling_knobs()  # First, since it changes which of the rest is best.
        if self._arena.budget.limits:
            self._try_recipes(lossy=True)
        if self._speedup(self._fresh(self._baseline.candidate.backend)) > self._reach():
            self._try_recipes(lossy=False)
        self._try_variants(self._champion.candidate)
        for backend in self._offers:
            self._try_backend(backend)
        if throughput:
            self._turn_scheduling_knobs()
        self._turn_other_knobs()

    def _confirm(self) -> None:
        """Wins were chained from one champion to the next, so measure the whole gain afresh."""
        winner = self._champion
        if winner is not self._baseline:
            self._progress("Timing the winner against the defaults")
            self._revive(winner)
            self._revive(self._baseline)
            winner.attempt.speedup, won = self._arena.race(winner, self._baseline, _FINAL_ROUNDS)
            if not won:
                winner.attempt.verdict = "no quicker than the defaults when timed again"
                self._champion = self._baseline
        self._champion.attempt.verdict = "chosen"

    def _attempt(self, name: str) -> Attempt:
        self._progress(f"Trying {name}")
        self.attempts.append(Attempt(name))
        return self.attempts[-1]

    def _enter(self, candidate: Candidate, attempt: Attempt, rival: Contender | None) -> Contender:
        self._tried.append(candidate)
        contender = self._arena.enter(candidate, attempt, rival)
        self._trials.callback(contender.trial.close)
        return contender

    def _revive(self, contender: Contender) -> None:
        """Its process is stopped if the time runs out while it is at work."""
        if not contender.trial.alive:
            contender.trial = self._enter(contender.candidate, contender.attempt, None).trial

    def _challenge(self, candidate: Candidate) -> _Result:
        if any(_same(candidate, other) for other in self._tried):
            return _Result.SLOW
        self._revive(self._baseline)
        self._revive(champion := self._champion)
        attempt, challenger = self._attempt(candidate.name), None
        try:
            challenger = self._enter(candidate, attempt, champion)
            ratio, won = self._arena.race(challenger, champion)
            attempt.speedup = ratio * (champion.attempt.speedup or 1)
            if not won:
                attempt.verdict = "slower" if ratio < 0.97 else "no quicker, beyond the noise"
                return _Result.SLOW
            if not self._arena.judge(challenger, self._baseline):
                attempt.verdict = "not within the budget"
                return _Result.INACCURATE
            champion.attempt.verdict = "a later one is quicker"
            self._champion, challenger = challenger, champion
            return _Result.WON
        except Error as error:
            attempt.verdict = _failure(error)
            return _Result.FAILED
        finally:
            if challenger and challenger is not self._baseline:
                challenger.trial.close()

    def _fresh(self, backend: str) -> Candidate:
        """A backend's defaults, with the streams and batches that have done best so far."""
        best = self._champion.candidate
        kept = [knob for knob in ("streams", "max_batch") if knob in best.fields]
        return Candidate(
            backend, {k: best.traits[k] for k in kept}, {k: best.fields[k] for k in kept}
        )

    def _try_backend(self, backend: str) -> None:
        plain = self._fresh(backend)
        if self._challenge(plain) is _Result.FAILED:
            return
        if self._speedup(plain) > self._reach():
            self._try_variants(plain)
        for name in PRECISION if self._arena.budget.limits else ():
            if name not in self._fixed:
                self._challenge(plain.changed(name, name, {name: True}, lossy=True))

    def _speedup(self, candidate: Candidate) -> float:
        return max(
            (a.speedup or 0 for a in self.attempts if a.candidate == candidate.name), default=0
        )

    def _reach(self) -> float:
        """The speed from which a lossless change might still beat the champion."""
        share = 0 if self._level == "exhaustive" else _WITHIN_REACH
        return share * (self._champion.attempt.speedup or 1)

    def _try_variants(self, best: Candidate) -> None:
        fixed = self._arena.context.options.get(best.backend, {})
        for offer in self._offers[best.backend]:
            if isinstance(offer, Recipe) or (offer.lossy and not self._arena.budget.limits):
                continue
            candidate = best.changed(offer.name, offer.name, None, offer.options, offer.lossy)
            if fixed.keys().isdisjoint(offer.options) and self._challenge(candidate) is _Result.WON:
                best = candidate

    def _try_recipes(self, lossy: bool) -> None:
        families: dict[tuple[str, str], list[Recipe]] = {}
        for backend, recipe in self._recipes:
            if recipe.lossy == lossy:
                families.setdefault((backend, recipe.family or recipe.name), []).append(recipe)
        for (backend, _), family in families.items():
            self._try_family(backend, family)
        if self._deriver:
            self._deriver.close()

    def _try_family(self, owner: str, family: Sequence[Recipe]) -> None:
        """The first recipe that is within budget, or else the first with some layers in float."""
        runners = [
            name
            for name in self._offers
            if name == owner or (family[0].portable and registry.plugin(name).backend.int8_kernels)
        ]
        if not runners:
            return
        missed = False
        for recipe in family:
            result = self._try_derived(owner, recipe, (), runners)
            missed |= result is _Result.INACCURATE
            if result is _Result.SLOW or (result is _Result.WON and self._level != "exhaustive"):
                return
        if missed:
            self._spare_sensitive_layers(owner, family[0], runners)

    def _spare_sensitive_layers(self, owner: str, recipe: Recipe, runners: list[str]) -> None:
        self._progress(f"Finding the layers that {recipe.name} harms most")
        try:
            ranking = self._derive("hal_rank_layers", owner, recipe, ())[1] or ()
        except Error as error:
            self.attempts.append(Attempt(f"{recipe.name}, ranking layers", verdict=_failure(error)))
            return
        harm = list(itertools.accumulate(share for _, share in ranking))
        # Each step halves the harm that is left.
        counts = {sum(h < harm[-1] * (1 - 0.5**step) for h in harm) + 1 for step in range(1, 9)}
        too_few = 0
        for count in sorted(count for count in counts if count < len(ranking)):
            result = self._try_derived(
                owner, recipe, [name for name, _ in ranking[:count]], runners
            )
            between = (too_few + count) // 2
            if result is _Result.WON and between > too_few and self._level != "rapid":
                self._try_derived(owner, recipe, [name for name, _ in ranking[:between]], runners)
            if result is not _Result.INACCURATE:
                return
            too_few = count

    def _try_derived(
        self, owner: str, recipe: Recipe, keep_float: Sequence[str], runners: list[str]
    ) -> _Result:
        """Derive one model and try it on the `runners`, from which the slow ones are removed."""
        spared = f", {len(keep_float)} of its layers in float" if keep_float else ""
        trait = recipe.name + spared
        attempt = self._attempt(trait)
        try:
            derived, _ = self._derive("hal_derive", owner, recipe, keep_float)
        except Error as error:
            attempt.verdict = _failure(error)
            return _Result.FAILED
        self.attempts.pop()
        results = set()
        for backend in list(runners):
            candidate = self._fresh(backend).changed("recipe", trait, lossy=recipe.lossy)
            result = self._challenge(dataclasses.replace(candidate, derived=derived))
            results.add(result)
            if result is _Result.INACCURATE:
                break  # The fault is the model's, so the time is better spent on the next one.
            if result is not _Result.WON:
                runners.remove(backend)
        if self._champion.candidate.derived != derived:
            derived.unlink(missing_ok=True)
        order = (_Result.WON, _Result.INACCURATE, _Result.SLOW)
        return next((result for result in order if result in results), _Result.SLOW)

    def _derive(
        self, hook: str, owner: str, recipe: Recipe, keep_float: Sequence[str]
    ) -> tuple[Path, Any]:
        if self._deriver is None or not self._deriver.alive:
            self._deriver = Trial(owner, GUEST, self._arena.context.verbose)
            self._trials.callback(self._deriver.close)
        target = self._arena.folder / f"derived-{next(self._numbers)}.onnx"
        answer = self._arena.call(
            self._deriver,
            "derive",
            hook=hook,
            backend=owner,
            model=str(self._arena.model),
            context=self._arena.context.to_json(),
            parameters=dict(recipe.parameters),
            samples=self._calibration,
            keep_float=list(keep_float),
            target=str(target),
        )
        return target, answer

    def _climb(self, knob: str, values: Sequence[Any]) -> None:
        """Turn one knob of the champion through its values, until one does worse."""
        if knob in self._fixed:
            return
        for value in values:
            candidate = self._champion.candidate.changed(knob, f"{knob}={value}", {knob: value})
            if any(_same(candidate, other) for other in self._tried):
                continue
            result = self._challenge(candidate)
            if result is _Result.FAILED or (
                result is not _Result.WON and self._level != "exhaustive"
            ):
                return

    def _turn_scheduling_knobs(self) -> None:
        threads = cpu.plan(self._arena.context).threads
        current = self._champion.candidate.fields.get("max_batch", 1)
        self._climb("max_batch", [size for size in _BATCHES[self._level] if size > current])
        self._climb("streams", sorted({*_halvings(threads), threads} - {1}))

    def _turn_other_knobs(self) -> None:
        self._try_variants(self._champion.candidate)
        self._climb("threads", list(_halvings(cpu.plan(self._arena.context).threads)))
        if cpu.CAN_BIND:
            self._climb("bind_mode", ["higher_cpu"])


def _halvings(number: int) -> Iterator[int]:
    while number := number // 2:
        yield number


def _same(one: Candidate, other: Candidate) -> bool:
    return dataclasses.replace(one, traits={}) == dataclasses.replace(other, traits={})


def _failure(error: Error) -> str:
    cause = " ".join(str(error).partition("Its last words")[0].split())[:200]
    kind = _FAILURES.get(type(error), "failed")
    return cause if cause.startswith(kind) else f"{kind}: {cause}"
