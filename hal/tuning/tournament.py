"""Each candidate challenges the best so far, and must be both quicker and within the budget."""

import dataclasses
import enum
import math
from typing import Any

from hal.errors import Error, RunTimeoutError, UnsupportedError, WorkerError
from hal.progress import Progress
from hal.tuning.arena import Arena, Contender
from hal.tuning.budget import check_applies
from hal.tuning.candidate import Attempt, Candidate

_FAILURES = {UnsupportedError: "unsupported", WorkerError: "crashed", RunTimeoutError: "too slow"}
_FINAL_ROUNDS = 7


class Result(enum.Enum):
    WON = enum.auto()
    SLOW = enum.auto()
    INACCURATE = enum.auto()
    FAILED = enum.auto()


def failure(error: Error) -> str:
    cause = " ".join(str(error).partition("Its last words")[0].split())[:200]
    kind = _FAILURES.get(type(error), "failed")
    return cause if cause.startswith(kind) else f"{kind}: {cause}"


class Tournament:
    """It opens with a backend's defaults, and leaves time to confirm its winner by the deadline."""

    def __init__(self, arena: Arena, backend: str, deadline: float, progress: Progress) -> None:
        self.arena = arena
        self.progress = progress
        self.attempts: list[Attempt] = []
        self._tried = [defaults := Candidate(backend)]
        self.baseline = self.champion = arena.enter(defaults, self.attempt(defaults.name), None)
        self.baseline.attempt.speedup, self.baseline.attempt.accuracy = 1.0, "the reference"
        check_applies(arena.budget, next(arena.references(self.baseline, slice(1))))
        arena.deadline = deadline - 4 - 4 * _FINAL_ROUNDS * self.baseline.seconds

    def attempt(self, name: str) -> Attempt:
        """Start a line of the table."""
        self.progress(f"Trying {name}")
        self.attempts.append(Attempt(name))
        return self.attempts[-1]

    def has_tried(self, candidate: Candidate) -> bool:
        return dataclasses.replace(candidate, traits={}) in self._tried

    def speedup(self, candidate: Candidate) -> float:
        """Zero if it hasn't been timed."""
        return max(
            (a.speedup or 0 for a in self.attempts if a.candidate == candidate.name), default=0
        )

    def fresh(self, backend: str) -> Candidate:
        """A backend's defaults, with the streams and batches that have done best so far."""
        best = self.champion.candidate
        kept = [knob for knob in ("streams", "max_batch") if knob in best.fields]
        return Candidate(
            backend, {k: best.traits[k] for k in kept}, {k: best.fields[k] for k in kept}
        )

    def challenge(self, candidate: Candidate) -> Result:
        if self.has_tried(candidate):
            return Result.SLOW
        self._tried.append(dataclasses.replace(candidate, traits={}))
        self._revive()
        champion, attempt, loser = self.champion, self.attempt(candidate.name), None
        try:
            challenger = loser = self.arena.enter(candidate, attempt, champion)
            ratio, won = self.arena.race(challenger, champion)
            attempt.speedup = ratio * (champion.attempt.speedup or 1)
            if not won:
                attempt.verdict = "slower" if ratio < 0.97 else "no quicker, beyond the noise"
                return Result.SLOW
            if not self.arena.judge(challenger, self.baseline):
                attempt.verdict = "not within the budget"
                return Result.INACCURATE
            champion.attempt.verdict = "a later one is quicker"
            self.champion, loser = challenger, champion
            return Result.WON
        except Error as error:
            attempt.verdict = failure(error)
            return Result.FAILED
        finally:
            if loser and loser is not self.baseline:
                loser.trial.close()

    def _revive(self) -> None:
        """A contender's process is stopped if the time runs out while it is at work."""
        for contender in (self.baseline, self.champion):
            if not contender.trial.alive:
                contender.trial = self.arena.enter(
                    contender.candidate, contender.attempt, None
                ).trial

    def confirmed_winner(self) -> Contender:
        """Wins were chained from one champion to the next, so measure the whole gain afresh."""
        self.arena.deadline, winner = math.inf, self.champion
        if winner is not self.baseline:
            self.progress("Timing the winner against the defaults")
            self._revive()
            winner.attempt.speedup, won = self.arena.race(winner, self.baseline, _FINAL_ROUNDS)
            if not won:
                winner.attempt.verdict = "no quicker than the defaults when timed again"
                winner = self.baseline
        winner.attempt.verdict = "chosen"
        return winner

    def tuning_results(self, winner: Contender) -> Any:
        """What the runtime's own tuner found while the winner ran."""
        self._revive()
        return self.arena.call(winner.trial, "tuning_results")
