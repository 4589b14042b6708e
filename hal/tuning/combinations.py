"""The search on an accelerator, where settings that are slower alone can be the best together."""

import functools
from collections.abc import Sequence

from hal.tuning.arena import LEAST_GAIN
from hal.tuning.candidate import Candidate
from hal.tuning.tournament import Result, Tournament

_Chosen = frozenset[int]
"""Some of the settings, by position."""


class Combinations:
    """Starts with all that combine switched on, and then switches one setting at a time."""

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
