"""Trying derived models, and keeping layers in float until one is within the budget."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hal.config import registry
from hal.errors import Error
from hal.plugin.tuning import Recipe
from hal.tuning.arena import LEAST_GAIN, Attempt, Candidate
from hal.tuning.tournament import Result, Tournament, failure
from hal.tuning.trial import Trial

_MOST_STEPS = 8
_BISECTIONS = 2
_SMALL_EXCESS = 4
"""Another recipe of the same family seldom divides the error by more."""
_WITHIN_REACH = 0.6
_LARGEST_BATCH = 128


class Recipes:
    def __init__(
        self, tournament: Tournament, offered: Sequence[tuple[str, Recipe]], calibration: list[str]
    ) -> None:
        """Each recipe is offered with the backend that carries it out."""
        self.tournament = tournament
        self.exact: dict[str, Candidate] = {}
        """For each backend, the last winner among its lossless recipes and variants."""
        self._offered = offered
        self._calibration = calibration
        self._deriver: Trial | None = None
        self._numbers = itertools.count()

    def base(self, backend: str) -> Candidate:
        """The backend with the lossless changes that have paid."""
        return self.exact.get(backend, Candidate(backend)).joined(self.tournament.fresh(backend))

    def try_all(self, backends: Sequence[str], lossy: bool) -> None:
        """The first recipe of every family, and then the others of those that look quickest."""
        grouped: dict[tuple[str, str], list[Recipe]] = {}
        for owner, recipe in self._offered:
            if recipe.lossy == lossy:
                grouped.setdefault((owner, recipe.family or recipe.name), []).append(recipe)
        families = []
        for (owner, _), recipes in grouped.items():
            if runners := [name for name in backends if name == owner or _runs(name, recipes[0])]:
                families.append(family := _Family(self, owner, recipes, runners))
                family.start()
        families.sort(key=lambda family: -family.speedup)
        postponed = [family for family in families if family.refine()]
        for family in postponed:
            family.refine()

    def close(self) -> None:
        """Free the model and its calibration."""
        if self._deriver:
            self._deriver.close()

    def derive(
        self, hook: str, owner: str, recipe: Recipe, keep_float: Sequence[str], attempt: Attempt
    ) -> tuple[Path, Any] | None:
        """Call one of the owner's hooks. Gives where it was to write, and what it returned."""
        arena = self.tournament.arena
        target = arena.folder / f"derived-{next(self._numbers)}.{recipe.side_file or 'onnx'}"
        self.tournament.set_deadline()
        try:
            with self.tournament.step("derivation", attempt):
                if self._deriver is None or not self._deriver.alive:
                    self._deriver = arena.start_trial(owner)
                answer = self._deriver.call(
                    "derive",
                    deadline=arena.deadline,
                    hook=hook,
                    backend=owner,
                    model=str(arena.model.path),
                    context=arena.context.to_json(),
                    parameters=dict(recipe.parameters),
                    samples=self._calibration,
                    keep_float=list(keep_float),
                    target=str(target),
                )
                self.tournament.attempts.remove(attempt)  # Its candidates get lines of their own.
                return target, answer
        except Error as error:
            attempt.verdict = failure(error)
        return None


def _challenge_at_its_best_batch(
    tournament: Tournament, candidate: Candidate
) -> tuple[Candidate, Result]:
    """The batch size that suited fp32 may be too small for int8, or not allowed."""
    result = tournament.challenge(candidate)
    if "max_batch" not in candidate.fields or "max_batch" in tournament.arena.context.given():
        return candidate, result
    if result is Result.FAILED:  # Requests that would share int8's scales are never joined.
        alone = candidate.without("max_batch")
        return alone, tournament.challenge(alone)
    before = _WITHIN_REACH * (tournament.champion.attempt.speedup or 1)
    best = candidate, result
    while result is not Result.INACCURATE and (speedup := tournament.speedup(candidate)) > before:
        if (size := 4 * candidate.fields["max_batch"]) > _LARGEST_BATCH:
            break
        candidate = candidate.changed("max_batch", f"max_batch={size}", {"max_batch": size})
        before, result = LEAST_GAIN * speedup, tournament.challenge(candidate)
        if result is Result.WON or (result is Result.INACCURATE and best[1] is Result.SLOW):
            best = candidate, result
    return best


def _runs(backend: str, recipe: Recipe) -> bool:
    """Whether to give it another backend's derived model."""
    return recipe.portable and (not recipe.lossy or registry.plugin(backend).backend.int8_kernels)


@dataclasses.dataclass
class _Family:
    """The search through recipes that are equally quick."""

    search: Recipes
    owner: str
    recipes: Sequence[Recipe]
    runners: list[str]
    """Those that prove slow with one of these models aren't given the next."""
    result: Result = Result.UNTRIED
    """Of the first recipe."""
    speedup: float = 0
    """The most that any of them has shown, within the budget or not."""
    excess: float = 1
    """The first recipe's error, as a multiple of what the budget allows."""
    ranked: bool = False
    """Whether keeping layers in float has been tried."""

    def start(self) -> None:
        self.result = self.try_recipe(self.recipes[0])
        if self.result is Result.INACCURATE:
            self.excess = self.search.tournament.excess

    def refine(self) -> bool:
        """Gives whether it left its other recipes, as a last resort, for a second call."""
        tournament, result = self.search.tournament, self.result
        exhaustive = tournament.arena.context.tuning_level == "exhaustive"
        missed = result is Result.INACCURATE
        if missed and self.speedup < LEAST_GAIN * (tournament.champion.attempt.speedup or 1):
            return False
        if self.excess > _SMALL_EXCESS and not exhaustive and not self.ranked:
            champion, runners = tournament.champion, list(self.runners)
            if self._keep_sensitive_layers_in_float():
                self.runners = runners  # One that is slow with float layers may be quick with none.
                return tournament.champion is champion
        for recipe in self.recipes[1:]:
            if result in (Result.SLOW, Result.UNTRIED) or (result is Result.WON and not exhaustive):
                return False
            result = self.try_recipe(recipe)
            missed |= result is Result.INACCURATE
        unsolved = result is not Result.SLOW and (result is not Result.WON or exhaustive)
        if missed and unsolved and not self.ranked:
            self._keep_sensitive_layers_in_float()
        return False

    def _keep_sensitive_layers_in_float(self) -> bool:
        """Gives whether there was a ranking of the layers to go by."""
        tournament, recipe = self.search.tournament, self.recipes[0]
        self.ranked = True
        attempt = tournament.attempt(f"{recipe.name}, sensitive layers in float")
        derived = self.search.derive("hal_rank_layers", self.owner, recipe, (), attempt)
        ranking = (derived and derived[1]) or ()
        layers = [name for name, _ in ranking]
        errors = list(itertools.accumulate(share for _, share in ranking))
        rapid, too_few, excess = tournament.arena.context.tuning_level == "rapid", 0, self.excess
        for _ in range(_MOST_STEPS if ranking else 0):
            # Aim inside the budget, since the layers' errors add up only roughly.
            left = (errors[-1] - [0, *errors][too_few]) / (1.5 * excess)
            count = max(too_few, sum(error < errors[-1] - left for error in errors)) + 1
            if count >= len(layers):
                break
            result = self.try_recipe(recipe, layers[:count])
            if result is Result.WON and not rapid:
                self._bisect(recipe, layers[:count], too_few)
            if result is not Result.INACCURATE:
                break
            too_few, excess = count, tournament.excess
        return bool(ranking)

    def _bisect(self, recipe: Recipe, enough: Sequence[str], too_few: int) -> None:
        for _ in range(_BISECTIONS):
            if (count := (too_few + len(enough)) // 2) == too_few:
                return
            result = self.try_recipe(recipe, enough[:count])
            if result is Result.WON:
                enough = enough[:count]
            elif result is Result.INACCURATE:
                too_few = count
            else:
                return

    def try_recipe(self, recipe: Recipe, keep_float: Sequence[str] = ()) -> Result:
        """Derive one model, and give its best result on the runners."""
        tournament = self.search.tournament
        trait = recipe.name + (f", {len(keep_float)} of its layers in float" if keep_float else "")
        attempt = tournament.attempt(trait)
        if not (
            derived := self.search.derive("hal_derive", self.owner, recipe, keep_float, attempt)
        ):
            # Only a fault is worth another recipe of the same kind.
            return Result.FAILED if attempt.verdict.startswith(("failed", "crash")) else Result.SLOW
        results = set()
        leader = tournament.champion.candidate.backend
        for backend in sorted(self.runners, key=lambda name: name != leader):
            candidate = self.search.base(backend).changed("recipe", trait, lossy=recipe.lossy)
            candidate = dataclasses.replace(candidate, derived=derived[0])
            candidate, result = _challenge_at_its_best_batch(tournament, candidate)
            results.add(result)
            self.speedup = max(self.speedup, tournament.speedup(candidate))
            if result is Result.INACCURATE:
                break  # The fault is the model's, so the time is better spent on the next one.
            if result is not Result.WON:
                self.runners.remove(backend)
            elif not recipe.lossy:
                self.search.exact[backend] = candidate
        if Result.WON not in results:
            derived[0].unlink(missing_ok=True)
        return next(
            (best for best in (Result.WON, Result.INACCURATE) if best in results), Result.SLOW
        )
