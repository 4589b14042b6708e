"""Where candidates are loaded, raced against each other and judged against the budget."""

import collections
import contextlib
import dataclasses
import itertools
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from hal.config.context import Context
from hal.errors import Error
from hal.model import Model
from hal.plugin.tuning import Variant
from hal.session.difference import FP32_TOLERANCE, disagreement
from hal.session.padding.layout import Layout, find_layout
from hal.storage import npz
from hal.tensors import Array, Feeds
from hal.tuning.budget import Judge, Outputs
from hal.tuning.entry import TUNABLE
from hal.tuning.samples import Sample, take_rows
from hal.tuning.trial import OutOfTime, Trial

_GUEST = Path(__file__).with_name("guest.py")
LEAST_GAIN = 1.03
_TIMED_SAMPLES, _TIMED_BYTES = 32, 256 << 20
_SLICE_SECONDS = 0.1
_SETTLING_SECONDS = 0.05  # Threads spin on after a run, which would slow the next contender.
_ROUNDS, _FEWEST_ROUNDS = 11, 3
_CHECKED_RUNS = 3  # A session verifies its first runs before it returns from them.
_CHUNK = 8
_BEYOND_DOUBT, _CERTAIN = 0.95, 0.999
_FEWEST_TO_BE_CERTAIN = 32
_SAMPLES_TO_SHOW_EXACTNESS = 16


@dataclass(frozen=True)
class Candidate:
    backend: str
    traits: Mapping[str, str] = field(default_factory=dict)
    """What sets it apart from the backend's defaults, in words, by the knob that was turned."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    derived: Path | None = None
    lossy: bool = False
    while_tuning: Mapping[str, Any] = field(default_factory=dict)
    """Further options, which its trial has and its entry doesn't."""

    @classmethod
    def of(cls, backend: str, variant: Variant) -> Self:
        return cls(
            backend,
            {variant.name: variant.name},
            options=variant.options,
            lossy=variant.lossy,
            while_tuning=variant.while_tuning,
        )

    @property
    def name(self) -> str:
        return ", ".join([self.backend, *filter(None, self.traits.values())])

    def changed(
        self, knob: str, trait: str, fields: Mapping[str, Any] | None = None, lossy: bool = False
    ) -> Self:
        return self.joined(Candidate(self.backend, {knob: trait}, fields or {}, lossy=lossy))

    def without(self, knob: str) -> Self:
        traits, fields = ({k: x[k] for k in x if k != knob} for x in (self.traits, self.fields))
        return dataclasses.replace(self, traits=traits, fields=fields)

    def joined(self, other: "Candidate") -> Self:
        """With the other's settings laid over its own."""
        return dataclasses.replace(
            self,
            traits={**self.traits, **other.traits},
            fields={**self.fields, **other.fields},
            options={**self.options, **other.options},
            lossy=self.lossy or other.lossy,
            while_tuning={**self.while_tuning, **other.while_tuning},
        )


@dataclass
class Attempt:
    """One line of the table of candidates."""

    candidate: str
    speedup: float | None = None
    """Over the first line, where it could be timed."""
    accuracy: str = ""
    verdict: str = ""
    """"chosen", or why it lost."""


@dataclass
class Contender:
    """A candidate that is loaded."""

    candidate: Candidate
    attempt: Attempt
    trial: Trial
    burst: int
    """The requests that it takes to keep all its streams busy."""
    expendable: bool
    """Its process may be stopped in the middle of a run when the time is up."""
    seconds: float = 0.0
    """For a request of the mean size, when it was last timed."""
    exact: bool = True


def _verdict(ratios: Sequence[float], hurried: bool = False) -> bool | None:
    """Whether the challenger is quicker beyond the noise, or None while that is open."""
    rounds, losses = len(ratios), sum(ratio <= 1 for ratio in ratios)
    # Nine wins in eleven rounds would happen by chance once in thirty races.
    if losses > 2 or max(ratios) < (0.85 if rounds > 1 else 0.55):
        return False
    if (rounds >= 3 and min(ratios) > 1.25) or (rounds >= 6 and min(ratios) > LEAST_GAIN):
        return True
    if hurried and rounds >= _FEWEST_ROUNDS:
        return statistics.median(ratios) > (1.2 if losses else 1.06)
    return statistics.median(ratios) > LEAST_GAIN if rounds >= _ROUNDS else None


@dataclass
class Arena:
    model: Model
    """The caller's, with a path."""
    context: Context
    """The caller's own choices, which every candidate keeps."""
    device: str
    """The kind that every candidate runs on."""
    folder: Path
    samples: Sequence[Sample]
    """All of them. The first few are timed."""
    patience: float
    """The seconds after which a race or a judgement makes do with less evidence."""
    layout: Layout | None = None
    """Where the padding is, if the model has a mask for it."""
    deadline: float = math.inf
    trials: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """Closing it ends every process that is still running."""

    def __post_init__(self) -> None:
        sizes = itertools.accumulate(sample.size for sample in self.samples[:_TIMED_SAMPLES])
        self._timed = self.samples[: max(_CHUNK, sum(size <= _TIMED_BYTES for size in sizes))]
        mean = statistics.fmean(sample.size for sample in self._timed)
        self._weights = [sample.size / mean for sample in self._timed]
        self._together = self.context.tuning_goal == "throughput"
        self._noiseless: dict[Path, Path] = {}
        counts = list(collections.Counter(sample.shapes for sample in self.samples).values())
        self.shapes = len(counts)
        # Good and Turing's estimate of the chance that the next request has a shape not yet seen.
        self._new_shapes = counts.count(1) / len(self.samples)

    def fields(self, candidate: Candidate) -> dict[str, Any]:
        """What its entry would set: its own choices and the caller's."""
        given = self.context.given()
        fixed = {name: given[name] for name in TUNABLE[self.device] if name in given}
        return {**candidate.fields, **fixed}

    def start_trial(self, name: str) -> Trial:
        self._check_time()
        trial = Trial(name, _GUEST, self.context.verbose)
        self.trials.callback(trial.close)
        return trial

    def _check_time(self) -> None:
        if time.monotonic() >= self.deadline:
            raise OutOfTime

    def call(self, contender: Contender, function: str, patience: float, **arguments: Any) -> Any:
        self._check_time()
        deadline = self.deadline if contender.expendable else math.inf
        return contender.trial.call(function, patience=patience, deadline=deadline, **arguments)

    def _comparable(self, path: Path | None) -> str | None:
        """The model, with its noise fixed if it has any."""
        if path is None or path.suffix != ".onnx" or not self.model.description.random:
            return str(path) if path else None
        if path not in self._noiseless:
            from hal.graph.noise import save_with_fixed_noise

            self._noiseless[path] = self.folder / f"fixed-noise-{len(self._noiseless)}.onnx"
            save_with_fixed_noise(path, self._noiseless[path])
        return str(self._noiseless[path])

    def enter(self, candidate: Candidate, attempt: Attempt, rival: Contender | None) -> Contender:
        """Load a candidate and run it a little, giving up on one far slower than its rival."""
        trial, fields = self.start_trial(candidate.backend), self.fields(candidate)
        burst = fields.get("streams", 1) * fields.get("max_batch", 1)
        contender = Contender(candidate, attempt, trial, burst, expendable=rival is not None)
        # One that is slow to start mustn't use up the time of all the others.
        patience = min(self.context.load_timeout, max(20, (self.deadline - time.monotonic()) / 3))
        # The defaults give the results that the rest are judged by, so only they need verifying.
        plain = candidate == Candidate(candidate.backend) and rival is None
        context = self.context if plain else self.context.replace(verify=False)
        try:
            self.call(
                contender,
                "load",
                patience,
                model=self._comparable(self.model.path),
                derived=self._comparable(candidate.derived),
                backend=candidate.backend,
                context=context.to_json(),
                tuned={
                    "fields": fields,
                    "options": {**candidate.options, **candidate.while_tuning},
                    "lossy": candidate.lossy,
                },
                timed=[sample.path for sample in self._timed],
                varied=self.shapes > 1 or bool(fields.get("trim_padding")),
            )
            # The first runs may convert the model for its shapes, or open the streams.
            first_runs = max(burst, _CHECKED_RUNS if plain and context.verify else 1)
            self._time(contender, 0, first_runs, rival, grace=patience)
            if plain:  # Every time limit is reckoned from this.
                self._time(contender, 0, burst, rival, grace=patience)
        except BaseException:
            trial.close()
            raise
        return contender

    def _weight(self, first: int, count: int) -> float:
        """How many requests of the mean size these amount to."""
        return sum(self._weights[n % len(self._weights)] for n in range(first, first + count))

    def _time(
        self, contender: Contender, first: int, count: int, rival: Contender | None, grace: float
    ) -> None:
        slow = (rival or contender).seconds * contender.burst > _SLICE_SECONDS
        warm_up = 0 if slow else contender.burst  # Its threads have slept and its caches cooled.
        weight = self._weight(first, count)
        patience = (
            grace + 20 * rival.seconds * (max(weight, count) + warm_up) if rival else math.inf
        )
        arguments = {"first": first, "count": count, "warm_up": warm_up, "together": self._together}
        seconds = self.call(
            contender, "seconds", patience, new_shapes=self._new_shapes, **arguments
        )
        contender.seconds = seconds / weight

    def race(
        self, challenger: Contender, champion: Contender, rounds: int = 1
    ) -> tuple[float, bool]:
        """How many times quicker the challenger is, and whether that is a win.

        They take turns on the same samples, so that changes in the machine's load affect both.
        """
        ratios: list[float] = []
        burst = max(challenger.burst, champion.burst) * (4 if self._together else 1)
        first, hurry_at = 0, time.monotonic() + self.patience
        while True:
            count = least = burst * math.ceil(_SLICE_SECONDS / champion.seconds / burst)
            while self._weight(first, count) < least / 2:  # Small requests get no round alone.
                count += burst
            turns = [(challenger, champion), (champion, None)]
            for contender, rival in turns[:: -1 if len(ratios) % 2 else 1]:
                time.sleep(_SETTLING_SECONDS)
                self._time(contender, first, count, rival, grace=10)
            ratios.append(champion.seconds / challenger.seconds)
            first += count
            hurried = time.monotonic() > hurry_at
            enough = len(ratios) >= (min(rounds, _FEWEST_ROUNDS) if hurried else rounds)
            if enough and (won := _verdict(ratios, hurried)) is not None:
                return statistics.median(ratios), won

    def _outputs(
        self, contender: Contender, samples: Sequence[Sample], together: bool = False
    ) -> list[Outputs]:
        patience = self.context.load_timeout + 100 * contender.seconds * len(samples)
        paths = [sample.path for sample in samples]
        return list(self.call(contender, "outputs", patience, paths=paths, together=together))

    def reference(self, baseline: Contender, sample: Sample) -> Outputs:
        """The fp32 result, computed once and only if some candidate gets that far."""
        path = Path(sample.path).with_suffix(".reference.npz")
        if not path.exists():
            npz.write_arrays(path, self._outputs(baseline, [sample])[0])
        return dict(npz.flattened(npz.read_arrays(path)))

    def _run(self, contender: Contender, feeds: Feeds) -> dict[str, Array]:
        return dict(self._outputs(contender, [Sample.save(feeds, self.folder / "probe.npz", 0)])[0])

    def find_padding(self, baseline: Contender) -> None:
        typical = sorted(self._timed, key=lambda sample: sample.size)[len(self._timed) // 2]
        with contextlib.suppress(Error):
            self.layout = find_layout(self.model, typical.read(), lambda x: self._run(baseline, x))

    def _real_positions(self, sample: Sample, outputs: Outputs) -> dict[str, Array]:
        if not (self.layout and self.layout.outputs):
            return {}
        feeds = sample.read()
        found = {name: self.layout.real_positions(feeds, name, outputs[name]) for name in outputs}
        return {name: real for name, real in found.items() if real is not None}

    def rows_are_independent(self, baseline: Contender) -> bool:
        """Whether a row's results stay the same when the rest of its batch is replaced by it."""
        batches = [sample for sample in self.samples if len(set(sample.row_digests)) > 1]
        if not batches:
            return False
        sample = min(batches, key=lambda sample: sample.size)
        expected, size = self.reference(baseline, sample), len(sample.row_digests)
        try:
            actual = self._run(baseline, take_rows(sample.read(), [0] * size))
        except Error:
            return False
        return actual.keys() == expected.keys() and all(
            array.shape[:1] == (size,)
            and not disagreement(actual[name], np.repeat(array[:1], size, 0), FP32_TOLERANCE)
            for name, array in expected.items()
        )

    def judge(
        self,
        contender: Contender,
        baseline: Contender,
        judge: Judge,
        samples: Sequence[Sample],
        enough: int,
    ) -> None:
        """Add samples to `judge` until its verdict is settled."""
        each = contender.seconds + baseline.seconds
        chunk = contender.burst * math.ceil(min(_CHUNK, 1 / each) / contender.burst)
        trims = self.fields(contender.candidate).get("trim_padding")
        hurry_at = time.monotonic() + self.patience
        for start in range(0, len(samples), chunk):
            some = samples[start : start + chunk]
            results = self._outputs(contender, some, together=contender.burst > 1)
            for sample, actual in zip(some, results, strict=True):
                expected = self.reference(baseline, sample)
                real = self._real_positions(sample, expected) if trims else {}
                judge.add(sample.position, actual, expected, sample.rows, real)
            exact = judge.exact and not judge.fault and not contender.candidate.lossy
            contender.exact = exact and not judge.zeroes_padding
            contender.attempt.accuracy = judge.summary(exact)
            shown = exact and judge.count >= _SAMPLES_TO_SHOW_EXACTNESS and start + chunk >= 4
            hurried = time.monotonic() > hurry_at and judge.count >= _FEWEST_TO_BE_CERTAIN
            needed = _BEYOND_DOUBT if judge.count >= enough else _CERTAIN if hurried else math.inf
            if judge.hopeless or shown or judge.chance >= needed:
                return
