"""Batch sizes for derived models, against a table of speeds in place of trials."""

import math
from types import SimpleNamespace

import pytest

import hal
from hal.plugin.tuning import Recipe
from hal.tuning.budget import Budget
from hal.tuning.recipes import Recipes
from hal.tuning.tournament import Tournament

SPEEDS = {
    ("", 1): 1,
    ("", 8): 2,
    ("dynamic", 1): 4,
    ("static", 1): 3,
    ("static", 8): 3.9,
    ("static", 32): 6,
}


@pytest.mark.parametrize("order", [("dynamic", "static"), ("static", "dynamic")])
def test_a_winner_that_cannot_batch_keeps_no_later_recipe_from_its_best_batch(tmp_path, order):
    def speed(candidate):
        key = candidate.traits.get("recipe", ""), candidate.fields.get("max_batch", 1)
        if key not in SPEEDS:
            raise hal.UnsupportedError("max_batch")
        return SPEEDS[key]

    def enter(candidate, attempt, rival):
        trial = SimpleNamespace(alive=True, close=lambda: None)
        seconds = 1 / speed(candidate)
        return SimpleNamespace(candidate=candidate, attempt=attempt, trial=trial, seconds=seconds)

    arena = SimpleNamespace(
        context=hal.Context(),
        model=SimpleNamespace(path=None),
        folder=tmp_path,
        enter=enter,
        race=lambda new, old: (old.seconds / new.seconds, new.seconds < old.seconds),
        judge=lambda *_: None,
        start_trial=lambda _: SimpleNamespace(alive=True, call=lambda *_, **__: None),
    )
    tournament = Tournament(arena, "b", math.inf, lambda _: None)
    passing = SimpleNamespace(count=99, chance=1, exact=False, budget=Budget())
    tournament.test = SimpleNamespace(new_judge=lambda: passing, samples=[], enough=0)
    tournament.challenge(tournament.fresh("b").changed("max_batch", "", {"max_batch": 8}))
    offered = [("b", Recipe(name, {})) for name in order]
    Recipes(tournament, offered, []).try_all(["b"], lossy=True)
    assert tournament.champion.candidate.name == "b, max_batch=32, static"
