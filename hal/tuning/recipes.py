"""Trying derived models, and keeping layers in float until one is within the budget."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hal.config import registry
from hal.errors import Error
from hal.plugin.tuning import Recipe
from hal.tuning.candidate import Attempt
from hal.tuning.tournament import Result, Tournament, failure
from hal.tuning.trial import Trial

_HALVINGS = 8


class Recipes:
    def __init__(
        self, offered: Sequence[tuple[str, Recipe]], backends: Sequence[str], calibration: list[str]
    ) -> None:
        """Each recipe is offered with the backend that carries it out. `backends` may run them."""
        self._offered = offered
        self._backends = backends
        self._calibration = calibration
        self._deriver: Trial | None = None
        self._numbers = itertools.count()

    def try_all(self, tournament: Tournament, lossy: bool) -> None:
        families: dict[tuple[str, str], list[Recipe]] = {}
        for owner, recipe in self._offered:
            if recipe.lossy == lossy:
                families.setdefault((owner, recipe.family or recipe.name), []).append(recipe)
        for (owner, _), family in families.items():
            portable = family[0].portable
            runners = [
                name
                for name in self._backends
                if name == owner or (portable and registry.plugin(name).backend.int8_kernels)
            ]
            if runners:
                _Family(self, tournament, owner, runners).search(family)
        if self._deriver:
            self._deriver.close()  # It holds the model and its calibration.

    def derive(
        self,
        tournament: Tournament,
        hook: str,
        owner: str,
        recipe: Recipe,
        keep_float: Sequence[str],
    ) -> tuple[Path, Any]:
        """Call one of the owner's hooks. Gives where it was to write, and what it returned."""
        arena = tournament.arena
        if self._deriver is None or not self._deriver.alive:
            self._deriver = arena.start_trial(owner)
        target = arena.folder / f"derived-{next(self._numbers)}.onnx"
        answer = arena.call(
            self._deriver,
            "derive",
            hook=hook,
            backend=owner,
            model=str(arena.model),
            context=arena.context.to_json(),
            parameters=dict(recipe.parameters),
            samples=self._calibration,
            keep_float=list(keep_float),
            target=str(target),
        )
        return target, answer


@dataclasses.dataclass
class _Family:
    """The search through recipes that are equally quick."""

    recipes: Recipes
    tournament: Tournament
    owner: str
    runners: list[str]
    """Those that prove slow with one of these models aren't given the next."""

    def search(self, family: Sequence[Recipe]) -> None:
        exhaustive = self.tournament.arena.context.tuning_level == "exhaustive"
        missed = False
        for recipe in family:
            result = self._try(recipe, ())
            missed |= result is Result.INACCURATE
            if result is Result.SLOW or (result is Result.WON and not exhaustive):
                return
        if missed:
            self._spare_sensitive_layers(family[0])

    def _spare_sensitive_layers(self, recipe: Recipe) -> None:
        tournament = self.tournament
        tournament.progress(f"Finding the layers that {recipe.name} harms most")
        try:
            ranking = self.recipes.derive(tournament, "hal_rank_layers", self.owner, recipe, ())[1]
        except Error as error:
            tournament.attempts.append(Attempt(f"{recipe.name}, ranking", verdict=failure(error)))
            return
        layers = [name for name, _ in ranking or ()]
        harm = list(itertools.accumulate(share for _, share in ranking or ()))
        # Each step halves the harm that is left.
        steps = range(1, _HALVINGS + 1)
        counts = {sum(h < harm[-1] * (1 - 0.5**step) for h in harm) + 1 for step in steps}
        rapid, too_few = tournament.arena.context.tuning_level == "rapid", 0
        for count in sorted(count for count in counts if count < len(layers)):
            result = self._try(recipe, layers[:count])
            between = (too_few + count) // 2
            if result is Result.WON and between > too_few and not rapid:
                self._try(recipe, layers[:between])
            if result is not Result.INACCURATE:
                return
            too_few = count

    def _try(self, recipe: Recipe, keep_float: Sequence[str]) -> Result:
        """Derive one model, and give its best result on the runners."""
        tournament = self.tournament
        trait = recipe.name + (f", {len(keep_float)} of its layers in float" if keep_float else "")
        attempt = tournament.attempt(trait)
        try:
            derived, _ = self.recipes.derive(
                tournament, "hal_derive", self.owner, recipe, keep_float
            )
        except Error as error:
            attempt.verdict = failure(error)
            return Result.FAILED
        tournament.attempts.pop()  # Each runner gets a line of its own instead.
        results = set()
        for backend in list(self.runners):
            candidate = tournament.fresh(backend).changed("recipe", trait, lossy=recipe.lossy)
            result = tournament.challenge(dataclasses.replace(candidate, derived=derived))
            results.add(result)
            if result is Result.INACCURATE:
                break  # The fault is the model's, so the time is better spent on the next one.
            if result is not Result.WON:
                self.runners.remove(backend)
        if tournament.champion.candidate.derived != derived:
            derived.unlink(missing_ok=True)
        return next(
            (best for best in (Result.WON, Result.INACCURATE) if best in results), Result.SLOW
        )
