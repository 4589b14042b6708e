"""Each candidate challenges the best so far, and must be both quicker and within the budget."""

import contextlib
import dataclasses
import enum
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import psutil

from hal.config.fields import SCHEDULING_FIELDS
from hal.errors import Error, RunTimeoutError, UnsupportedError, WorkerError
from hal.progress import Progress
from hal.system import cpu
from hal.tuning.arena import Arena, Attempt, Candidate, Contender
from hal.tuning.budget import SURE, Judge
from hal.tuning.entry import TunedEntry
from hal.tuning.samples import Sample
from hal.tuning.trial import OutOfTime

OUT_OF_TIME = "the time ran out"
_FAILURES = {UnsupportedError: "unsupported", WorkerError: "crashed", RunTimeoutError: "too slow"}
_FINAL_ROUNDS = 7


class Result(enum.Enum):
    WON = enum.auto()
    SLOW = enum.auto()
    INACCURATE = enum.auto()
    FAILED = enum.auto()
    UNTRIED = enum.auto()


def failure(error: Error) -> str:
    cause = " ".join(str(error).partition("Its last words")[0].split())[:200]
    kind = _FAILURES.get(type(error), "failed")
    return cause if cause.startswith(kind) else f"{kind}: {cause}"


@dataclass(frozen=True)
class AccuracyTest:
    new_judge: Callable[[], Judge]
    samples: Sequence[Sample]
    """Those that calibration never sees."""
    enough: int
    """How many to judge by, unless the verdict is then still in doubt."""


def _why_slow(ratio: float, best: float) -> str:
    rival = "the defaults" if best == 1 else "the best before it"
    if ratio < 0.97:
        return f"slower than {rival}"
    return f"level with {rival}" if ratio < 1.05 else f"not steadily quicker than {rival}"


def _passes(contender: Contender, judge: Judge) -> bool:
    lossless = judge.exact and not (judge.missed or contender.candidate.lossy)
    # When the time cuts a judgement short, one or two samples show no spread, and so seem certain.
    sure = judge.count >= judge.budget.fewest_samples and judge.chance >= SURE
    return sure or (lossless and judge.count > 0)


def _why_inaccurate(judge: Judge) -> str:
    if judge.missed:
        return "not within the budget"
    needed = judge.samples_needed()
    hint = f"about {needed} would do" if needed else "it is too near the limit"
    return f"too few samples to be sure of the budget: {hint}"


def _idle_cores() -> float:
    cores, idle = set(cpu.allowed_cores()), psutil.cpu_percent(0.1, percpu=True)
    return float(sum(1 - busy / 100 for core, busy in enumerate(idle) if core in cores))


class Tournament:
    """It opens with a backend's defaults, and leaves time to confirm its winner by the deadline."""

    test: AccuracyTest
    """Set before the first challenge: choosing the samples takes the baseline's results."""

    def __init__(self, arena: Arena, backend: str, deadline: float, progress: Progress) -> None:
        self.arena = arena
        self.progress = progress
        self.attempts: list[Attempt] = []
        self.incumbent: Contender | None = None
        """The tuned file's entry, if it still holds."""
        self.excess = 1.0
        """How many times the budget's error the last inaccurate challenger had."""
        self._deadline = deadline
        self._idle, self._sampled = [_idle_cores()], time.monotonic()
        self._seconds: dict[str, list[float]] = {}
        self._winners: list[Candidate] = []
        self._untried: list[str] = []
        """The kind of each step that there was no time for."""
        defaults, attempt = Candidate(backend), self.attempt(backend)
        attempt.speedup, attempt.accuracy = 1.0, "the original results"
        self._tried = [(defaults, attempt)]
        with self.step("trial", attempt):
            self.baseline = self.champion = arena.enter(defaults, attempt, None)

    def attempt(self, name: str) -> Attempt:
        """Start a line of the table."""
        if not self._untried:
            self.progress(f"Trying {name}")
        self.attempts.append(Attempt(name))
        return self.attempts[-1]

    @contextlib.contextmanager
    def step(self, kind: str, attempt: Attempt) -> Iterator[None]:
        """Work that the time limit may cut short. Later steps of its kind will take as long."""
        began = time.monotonic()
        try:
            yield
        except OutOfTime:
            attempt.verdict = OUT_OF_TIME
            self._untried.append(kind)
            self.arena.deadline = -math.inf
            began -= time.monotonic() - began  # On average, it was half done.
        if (seconds := time.monotonic() - began) > 0.1:
            self._seconds.setdefault(kind, []).append(seconds)

    @property
    def seconds_needed(self) -> float:
        """A low estimate for the rest of the search, which is 0 if it is complete."""
        trial = statistics.fmean(self._seconds.get("trial", [1]))
        # Deriving a model takes several trials' time, and then the model needs a trial.
        derivation = trial + max(self._seconds.get("derivation", [2 * trial]))
        return sum(trial if kind == "trial" else derivation for kind in self._untried)

    @property
    def busy_cores(self) -> float:
        """How many of the cores that it needs were taken by other work."""
        return max(0, cpu.plan(self.arena.context).threads - statistics.median(self._idle))

    def _attempt_of(self, candidate: Candidate) -> Attempt | None:
        settings = dataclasses.replace(candidate, traits={})
        return next((attempt for tried, attempt in self._tried if tried == settings), None)

    def has_tried(self, candidate: Candidate) -> bool:
        return self._attempt_of(candidate) is not None

    def speedup(self, candidate: Candidate) -> float:
        """Zero if it hasn't been timed."""
        attempt = self._attempt_of(candidate)
        return (attempt and attempt.speedup) or 0

    def fresh(self, backend: str) -> Candidate:
        """A backend's defaults, with what hal does around any backend and has paid so far."""
        candidate = Candidate(backend)
        for winner, knob in itertools.product(self._winners, SCHEDULING_FIELDS):
            if knob in winner.fields:
                trait = winner.traits.get(knob, "")
                candidate = candidate.changed(knob, trait, {knob: winner.fields[knob]})
        return candidate

    def set_deadline(self) -> None:
        """The shortest last race is kept back, since any challenger may need it."""
        if not self._untried:
            pair = max(0.3, self.baseline.seconds + self.champion.seconds)
            self.arena.deadline = self._deadline - 0.5 - 3 * pair

    def challenge(self, candidate: Candidate) -> Result:
        if self.has_tried(candidate):
            return Result.SLOW
        attempt = self.attempt(candidate.name)
        self._tried.append((dataclasses.replace(candidate, traits={}), attempt))
        self.set_deadline()
        with self.step("trial", attempt):
            self._revive()
            return self._play(candidate, attempt, self._challenge)
        return Result.UNTRIED

    def _play(
        self, candidate: Candidate, attempt: Attempt, contest: Callable[[Contender], Result]
    ) -> Result:
        champion, loser = self.champion, None
        try:
            challenger = loser = self.arena.enter(candidate, attempt, champion)
            self._sample_idle_cores()
            if (result := contest(challenger)) is Result.WON:
                self._winners.append(candidate)
                champion.attempt.verdict = "a later one is quicker"
                self.champion, loser, challenger.expendable = challenger, champion, False
            return result
        except Error as error:
            attempt.verdict = failure(error)
            return Result.FAILED
        finally:
            if loser and loser is not self.baseline:
                loser.trial.close()

    def _sample_idle_cores(self) -> None:
        """Between runs, every few seconds."""
        if time.monotonic() > self._sampled + 3:
            time.sleep(0.05)  # The trials' own threads spin on for a while.
            self._idle.append(_idle_cores())
            self._sampled = time.monotonic()

    def _challenge(self, challenger: Contender) -> Result:
        attempt, best = challenger.attempt, self.champion.attempt.speedup or 1
        ratio, won = self.arena.race(challenger, self.champion)
        attempt.speedup = ratio * best
        if not won:
            attempt.verdict = _why_slow(ratio, best)
            return Result.SLOW
        judge = self._judge(challenger)
        if _passes(challenger, judge):
            return Result.WON
        if not judge.missed and time.monotonic() >= self.arena.deadline:
            raise OutOfTime
        attempt.verdict, self.excess = _why_inaccurate(judge), judge.excess
        return Result.INACCURATE

    def _judge(self, contender: Contender) -> Judge:
        """When the time is up, the verdict rests on the samples so far."""
        judge, contender.expendable = self.test.new_judge(), False
        with contextlib.suppress(OutOfTime):
            self.arena.judge(contender, self.baseline, judge, self.test.samples, self.test.enough)
        return judge

    def defend(self, candidate: Candidate, entry: TunedEntry, trusted: bool) -> None:
        """Race the tuned file's entry first, whatever the time, so that no search loses it unseen.

        A `trusted` one has met a budget like this before, and stays unless the samples refute that.
        """

        def contest(incumbent: Contender) -> Result:
            best = self.champion.attempt.speedup or 1
            ratio, _ = self.arena.race(incumbent, self.champion, 3)
            attempt.speedup = ratio * best
            if ratio <= 1:
                attempt.verdict = _why_slow(ratio, best)
                return Result.SLOW
            if trusted:  # Any other would be lost for want of time.
                self.set_deadline()
            judge = self._judge(incumbent)
            if not _passes(incumbent, judge):
                if not trusted or (judge.missed and judge.hopeless):
                    attempt.verdict = _why_inaccurate(judge)
                    return Result.INACCURATE
                attempt.accuracy, incumbent.exact = entry.accuracy, not entry.lossy
            self.incumbent = incumbent
            return Result.WON

        if not self.has_tried(candidate):
            attempt = self.attempt(f"{candidate.name} (in the file)")
            self._tried.append((dataclasses.replace(candidate, traits={}), attempt))
            self.arena.deadline = math.inf
            failed = self._play(candidate, attempt, contest) is Result.FAILED
            if failed and "max_batch" in candidate.fields:  # Dynamic int8 applies without it.
                self.defend(candidate.without("max_batch"), entry, trusted)

    def _revive(self) -> None:
        """After a crash or a hang."""
        for each in (self.baseline, self.champion):
            if not each.trial.alive:
                each.trial = self.arena.enter(each.candidate, each.attempt, None).trial

    def confirmed_winner(self) -> Contender:
        """Wins were chained from one champion to the next, so measure the whole gain afresh."""
        self.arena.deadline, winner = math.inf, self.champion
        self.arena.patience = min(self.arena.patience, self._deadline - time.monotonic() - 1)
        if winner is not self.baseline and winner is not self.incumbent:
            self.progress("Timing the winner against the defaults")
            self._revive()
            speedup, won = self.arena.race(winner, self.baseline, _FINAL_ROUNDS)
            self._rescale(winner.attempt.speedup or 1, speedup)
            winner.attempt.speedup = speedup
            # It has won once already, so a noisy machine shouldn't cost a plain gain.
            if not (won or speedup > 1.1):
                winner.attempt.verdict = "no quicker than the defaults when timed again"
                winner = self.incumbent or self.baseline
        winner.attempt.verdict = "chosen"
        return winner

    def _rescale(self, chained: float, measured: float) -> None:
        """Spread the chain's error over the table, so that the lines stay in their order."""
        if min(chained, measured) > 1:
            for attempt in self.attempts:
                if attempt.speedup and attempt.speedup > 1:
                    share = min(1, math.log(attempt.speedup) / math.log(chained))
                    attempt.speedup *= (measured / chained) ** share

    def tuning_results(self, winner: Contender) -> Any:
        """What the runtime's own tuner found while the winner ran."""
        self._revive()
        return self.arena.call(winner, "tuning_results", math.inf)
