"""The order of the search on an accelerator, against tables of times in place of trials."""

import itertools
from types import SimpleNamespace

import pytest

from hal.plugin.tuning import Variant
from hal.tuning.arena import LEAST_GAIN, Candidate
from hal.tuning.search import Combinations
from hal.tuning.tournament import Result

LEVELS = ("rapid", "normal", "exhaustive")


class Table:
    """Stands in for the tournament. `factors` multiply the time when all of a key's are on."""

    def __init__(self, level, factors, failing=(), inaccurate=()):
        self.arena = SimpleNamespace(context=SimpleNamespace(tuning_level=level))
        self.factors, self.failing, self.inaccurate = factors, set(failing), set(inaccurate)
        self.best, self.tried = Candidate("b"), []

    def speedup(self, candidate):
        speed = 1
        for names, factor in self.factors.items():
            speed /= factor if set(names.split()) <= candidate.traits.keys() else 1
        return speed

    def challenge(self, candidate):
        self.tried.append(set(candidate.traits))
        if self.failing & candidate.traits.keys():
            return Result.FAILED
        if self.speedup(candidate) <= LEAST_GAIN * self.speedup(self.best):
            return Result.SLOW
        if self.inaccurate & candidate.traits.keys():
            return Result.INACCURATE
        self.best = candidate
        return Result.WON

    def winner(self):
        def setting(name, option=None, lossy=False):
            return Candidate.of("b", Variant(name, {option or name: name}, lossy))

        combining = [setting("graph"), setting("nhwc")]
        combining += [setting("fp16", lossy=True), setting("tf32", lossy=True)]
        others = [setting("full", "search"), setting("none", "search"), setting("tunable")]
        Combinations(self, Candidate("b"), combining, others).search()
        return " ".join(self.best.traits)


TOGETHER = {"fp16": 1.1, "nhwc": 1.1, "fp16 nhwc": 0.4, "graph": 0.7, "tf32": 0.6, "fp16 tf32": 1.7}


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    ("factors", "faults", "winner"),
    [
        (TOGETHER, {}, "graph nhwc fp16"),
        (TOGETHER, {"failing": ["graph"]}, "nhwc fp16"),
        (TOGETHER, {"failing": ["graph", "nhwc"]}, "tf32"),
        (TOGETHER, {"inaccurate": ["fp16"]}, "graph tf32"),
        (TOGETHER, {"inaccurate": ["fp16", "tf32"]}, "graph"),
        (TOGETHER | {"graph": 5}, {}, "nhwc fp16"),
        (TOGETHER | {"full": 0.9, "none": 0.8}, {}, "graph nhwc fp16 none"),
        ({"graph": 2, "nhwc": 2, "tunable": 0.5}, {}, "tunable"),
        ({"graph": 2, "nhwc": 2}, {}, ""),
    ],
)
def test_it_finds_the_best_combination(level, factors, faults, winner):
    assert Table(level, factors, **faults).winner() == winner


@pytest.mark.parametrize("level", LEVELS)
def test_precision_is_not_given_up_for_nothing(level):
    assert Table(level, {"graph": 0.5, "nhwc": 0.9}).winner() == "graph nhwc"


def test_the_likely_winner_comes_early_and_few_are_tried():
    table = Table("normal", TOGETHER)
    table.winner()
    assert {"graph", "nhwc", "fp16"} in table.tried[:2]
    assert len(table.tried) <= 30  # Of 96.
    assert all(a != b for a, b in itertools.combinations(table.tried, 2))
    assert not any({"full", "none"} <= tried for tried in table.tried)
