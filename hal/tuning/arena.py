"""Where candidates are loaded, raced against each other and judged against the budget."""

import contextlib
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hal.config.context import Context
from hal.storage import npz
from hal.tuning.budget import SURE, Budget, Judge, Metric, Outputs
from hal.tuning.candidate import Attempt, Candidate
from hal.tuning.entry import TUNABLE
from hal.tuning.samples import Samples
from hal.tuning.trial import Trial

_GUEST = Path(__file__).with_name("guest.py")
LEAST_GAIN = 1.03
_TIMED_SAMPLES = 32
_SLICE_SECONDS = 0.1
_SETTLING_SECONDS = 0.05  # Threads spin on after a run, which would slow the next contender.
_ROUNDS = 11
_CHUNK = 8
_BEYOND_DOUBT = 0.95
_SAMPLES_TO_SHOW_EXACTNESS = 16


@dataclass
class Contender:
    candidate: Candidate
    attempt: Attempt
    trial: Trial
    burst: int
    """The requests that it takes to keep all its streams busy."""
    seconds: float = 0.0
    """For each request, when it was last timed."""
    exact: bool = True


def _verdict(ratios: Sequence[float]) -> bool | None:
    """Whether the challenger is quicker beyond the noise, or None while that is open."""
    rounds, losses = len(ratios), sum(ratio <= 1 for ratio in ratios)
    # Nine wins in eleven rounds would happen by chance once in thirty races.
    if losses > 2 or max(ratios) < 0.6:
        return False
    if (rounds >= 3 and min(ratios) > 1.25) or (rounds >= 6 and min(ratios) > LEAST_GAIN):
        return True
    return statistics.median(ratios) > LEAST_GAIN if rounds >= _ROUNDS else None


@dataclass
class Arena:
    model: Path
    context: Context
    """The caller's own choices, which every candidate keeps."""
    device: str
    """The kind that every candidate runs on."""
    folder: Path
    budget: Budget
    metric: Metric | None
    judged: Samples
    """The samples that calibration never sees."""
    enough: int
    """How many of them to judge by, unless the verdict is then still in doubt."""
    deadline: float = math.inf
    trials: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """Closing it ends every process that is still running."""

    @property
    def _together(self) -> bool:
        return self.context.tuning_goal == "throughput"

    def fields(self, candidate: Candidate) -> dict[str, Any]:
        """What its entry would set: its own choices and the caller's."""
        given = self.context.given()
        fixed = {name: given[name] for name in TUNABLE[self.device] if name in given}
        return {**candidate.fields, **fixed}

    def start_trial(self, name: str) -> Trial:
        trial = Trial(name, _GUEST, self.context.verbose)
        self.trials.callback(trial.close)
        return trial

    def call(self, trial: Trial, function: str, **arguments: Any) -> Any:
        return trial.call(function, deadline=self.deadline, **arguments)

    def enter(self, candidate: Candidate, attempt: Attempt, rival: Contender | None) -> Contender:
        """Load a candidate and run it a little, giving up on one far slower than its rival."""
        trial, fields = self.start_trial(candidate.backend), self.fields(candidate)
        burst = fields.get("streams", 1) * fields.get("max_batch", 1)
        contender = Contender(candidate, attempt, trial, burst)
        # One that is slow to start mustn't use up the time of all the others.
        patience = min(self.context.load_timeout, max(10, (self.deadline - time.monotonic()) / 3))
        # The defaults give the results that the rest are judged by, so only they need verifying.
        plain = candidate == Candidate(candidate.backend) and rival is None
        context = self.context if plain else self.context.replace(verify=False)
        timed = self.judged.paths[:_TIMED_SAMPLES]
        try:
            self.call(
                trial,
                "load",
                patience=patience,
                model=str(self.model),
                derived=candidate.derived and str(candidate.derived),
                backend=candidate.backend,
                context=context.to_json(),
                tuned={
                    "fields": fields,
                    "options": {**candidate.options, **candidate.while_tuning},
                    "lossy": candidate.lossy,
                },
                timed=timed,
            )
            if self.device != "cpu" and not self.judged.one_shape:
                # An accelerator picks its kernels, or records a graph, on each shape's first run.
                self._time(contender, 0, len(timed), rival, grace=patience)
            # The first run may convert the model for its shapes, or open the streams.
            self._time(contender, 0, contender.burst, rival, grace=patience)
        except BaseException:
            trial.close()
            raise
        return contender

    def _time(
        self, contender: Contender, first: int, count: int, rival: Contender | None, grace: float
    ) -> float:
        slow = (rival or contender).seconds * contender.burst > _SLICE_SECONDS
        warm_up = 0 if slow else contender.burst  # Its threads have slept and its caches cooled.
        seconds: float = self.call(
            contender.trial,
            "seconds_each",
            patience=grace + 10 * rival.seconds * (count + warm_up) if rival else math.inf,
            first=first,
            count=count,
            warm_up=warm_up,
            together=self._together,
        )
        contender.seconds = seconds
        return seconds

    def race(
        self, challenger: Contender, champion: Contender, rounds: int = 1
    ) -> tuple[float, bool]:
        """How many times quicker the challenger is, and whether that is a win.

        They take turns on the same samples, so that a machine's moods fall on both alike.
        """
        ratios: list[float] = []
        burst = max(challenger.burst, champion.burst) * (4 if self._together else 1)
        while len(ratios) < rounds or (won := _verdict(ratios)) is None:
            count = burst * math.ceil(_SLICE_SECONDS / champion.seconds / burst)
            first = len(ratios) * count
            turns = [(challenger, champion), (champion, None)]
            for contender, rival in turns[:: -1 if len(ratios) % 2 else 1]:
                time.sleep(_SETTLING_SECONDS)
                self._time(contender, first, count, rival, grace=10)
            ratios.append(champion.seconds / challenger.seconds)
        return statistics.median(ratios), won

    def _outputs(self, contender: Contender, span: slice, together: bool) -> list[Outputs]:
        paths = self.judged.paths[span]
        patience = self.context.load_timeout + 100 * contender.seconds * len(paths)
        results: list[Outputs] = self.call(
            contender.trial, "outputs", patience=patience, paths=paths, together=together
        )
        return results

    def references(self, baseline: Contender, span: slice) -> Iterator[Outputs]:
        """fp32 results, computed once and only as far as some candidate gets."""
        for index in range(len(self.judged.paths))[span]:
            path = self.folder / f"reference-{index}.npz"
            if not path.exists():
                npz.write_arrays(path, self._outputs(baseline, slice(index, index + 1), False)[0])
            yield dict(npz.flattened(npz.read_arrays(path)))

    def judge(self, contender: Contender, baseline: Contender) -> bool:
        """Whether it meets the budget. Its attempt gets the figures."""
        judge, total = Judge(self.budget, self.metric), len(self.judged.paths)
        chunk = contender.burst * math.ceil(_CHUNK / contender.burst)
        for start in range(0, total, chunk):
            span, began = slice(start, start + chunk), time.monotonic()
            expected = list(self.references(baseline, span))
            actual = self._outputs(contender, span, together=contender.burst > 1)
            for row in zip(self.judged.positions[span], actual, expected, strict=True):
                judge.add(*row)
            contender.exact = judge.exact and not judge.fault and not contender.candidate.lossy
            contender.attempt.accuracy = judge.summary(contender.exact)
            settled = judge.count >= self.enough and judge.chance >= _BEYOND_DOUBT
            exact = contender.exact and judge.count >= _SAMPLES_TO_SHOW_EXACTNESS
            late = time.monotonic() + 2 * (time.monotonic() - began) > self.deadline
            if judge.hopeless or settled or exact or late:
                break
        return contender.exact or judge.chance >= SURE
