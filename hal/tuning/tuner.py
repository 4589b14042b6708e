"""The whole job for one model: prepare the samples, search, and store the winner."""

import errno
import functools
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hal.config.context import Context
from hal.errors import ContextError, InputError, RunError
from hal.model import Description, Model, read_model
from hal.progress import Progress, silent
from hal.session.input_ranges import is_calibrated, measure_ranges
from hal.session.plan import Plan
from hal.session.session import Session
from hal.storage import locking
from hal.storage.cache import Cache
from hal.tuning import tuned_file
from hal.tuning.arena import Arena, Attempt, Candidate, Contender
from hal.tuning.budget import Budget, Judge, Metric, check_outputs, find_state
from hal.tuning.entry import PRECISION, Split, TunedEntry
from hal.tuning.recipes import Recipes
from hal.tuning.samples import Sample, by_row, gather, split_batches
from hal.tuning.search import Search
from hal.tuning.selection import existing_entry, stored_name
from hal.tuning.target import Lineup, Target
from hal.tuning.tournament import AccuracyTest, Tournament


@dataclass(frozen=True)
class _Level:
    seconds: float
    calibrated: int
    judged: int


_LEVELS = {
    "rapid": _Level(55, 16, 200),
    "normal": _Level(290, 32, 400),
    "exhaustive": _Level(math.inf, 128, 2000),
}
_FEWEST_CALIBRATED = 2
_LOSSLESS_SAMPLES = 32
_CALIBRATION_SHARE = 0.02  # Of the time limit, for one pass. A recipe makes several.
_PATIENCE_SHARE = 0.04  # Of the time limit, for one race or one judgement.


@dataclass(frozen=True)
class Tuning:
    file: Path
    entry: TunedEntry
    """What was written: the `backend`, `candidate`, `speedup` and `accuracy`, among the rest."""
    attempts: list[Attempt]
    """Every candidate, each with its `speedup`, `accuracy` and `verdict`."""
    notes: list[str] = field(default_factory=list)
    """What to know before relying on it, such as that the time ran out or the machine was busy."""


def _where(target: Target) -> dict[str, Any]:
    """The fields of an entry that say where it applies."""
    version = target.runtime["version"]
    return {"backend": target.plugin.name, "runtime_version": version, "hardware": target.hardware}


def _count(samples: Sequence[Sample]) -> int:
    return sum(sample.count for sample in samples)


def _placed(new: TunedEntry, others: list[TunedEntry]) -> list[TunedEntry]:
    """A load takes the first that suits. So one backend's unfinished search hides none quicker."""

    def stays_ahead(old: TunedEntry) -> bool:
        same_terms = (old.budget, old.judged_outputs) == (new.budget, new.judged_outputs)
        return not new.complete and same_terms and old.speedup > new.speedup

    return sorted([new, *others], key=lambda entry: not stays_ahead(entry))


def _as_candidate(entry: TunedEntry, runs: Model) -> Candidate:
    traits = {trait.partition("=")[0]: trait for trait in entry.candidate.split(", ")[1:]}
    derived = (runs.side_file or runs).path if entry.derived else None
    lossy = entry.lowers_precision
    return Candidate(entry.backend, traits, entry.context, entry.options, derived, lossy)


@dataclass
class Tuner:
    model: Model
    backend: str | None
    context: Context
    budget: Budget
    metric: Metric | None = None
    outputs: Sequence[str] = ()
    embeddable: bool = False
    progress: Progress = silent
    file_mode: int | None = None
    """For a derived model, if `model` is a recording's private copy."""

    def run(self, samples: Any, time_limit: float | None, only_if_missing: bool = False) -> Tuning:
        self._limit = time_limit or _LEVELS[self.context.tuning_level].seconds
        self._deadline = time.monotonic() + self._limit
        self._notes: list[str] = []
        self._path = path = self.checked_path(self.context)
        for name in sorted({name for names in PRECISION.values() for name in names}):
            if getattr(self.context, name):
                raise ContextError(
                    f"tuning compares with fp32, so {name} can't be set: under a budget, "
                    "the search tries it by itself"
                )
        if self.budget.limits and self.model.description.stateful:
            raise ContextError(
                "the model keeps a state, in which errors add up, so single samples can't show "
                "that a budget holds: tune it without one"
            )
        self.progress("Asking the backends")
        lineup = Lineup(self.model, self.backend, self.context, self.embeddable)
        try:
            with locking.temporary_folder() as folder:
                entry, derived, attempts = self._search(lineup, samples, folder)
                self.model.check_unchanged()
                # The entries that this search could have found again.
                outdated = [entry.model_copy(update=_where(x)).key for x in lineup.targets.values()]

                def change(entries: list[TunedEntry]) -> list[TunedEntry]:
                    if not only_if_missing:
                        return _placed(entry, [e for e in entries if e.key not in outdated])
                    present = any(e.key == entry.key and not e.lowers_precision for e in entries)
                    return entries if present else [*entries, entry]

                tuned_file.update(path, change, derived, self.file_mode or self.model.file_mode)
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            hint = ": make room in the temporary folder, or set TMPDIR" if full else ""
            raise RunError(f"tuning failed ({error}){hint}") from error
        skipped = [Attempt(name, verdict=why) for name, why in lineup.skipped.items()]
        return Tuning(path, entry, [*attempts, *skipped], self._notes)

    @staticmethod
    def checked_path(context: Context) -> Path:
        """Before the search, so that none of it is wasted."""
        path = context.tuned_file
        if path is None:
            raise ContextError("name the tuned file to write, with output (-o)")
        tuned_file.read_entries(path, missing_ok=True)
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise ContextError(f"can't write {path}: {path.parent} is missing or read-only")
        return path

    def _search(
        self, lineup: Lineup, source: Any, folder: Path
    ) -> tuple[TunedEntry, Path | None, list[Attempt]]:
        """The winner's entry, the derived model that it runs, and the table of candidates."""
        self.progress("Reading the samples")
        context = self._trial_context(folder)
        description = self._describe(next(iter(lineup.targets)), context)
        check_outputs(self.outputs, [spec.name for spec in description.outputs])
        samples = self._gather(source, description, folder)
        patience = max(3, _PATIENCE_SHARE * self._limit)
        arena = Arena(self._on_disk(folder), context, lineup.device, folder, samples, patience)
        offers = lineup.offers(one_shape=arena.shapes == 1)
        with arena.trials:
            tournament = Tournament(arena, next(iter(offers)), self._deadline, self.progress)
            calibration = self._set_accuracy_test(tournament)
            if lineup.device == "cpu":
                arena.find_padding(tournament.baseline)
            old = self._race_existing_entries(tournament, lineup)
            recipes = Recipes(tournament, lineup.recipes(offers), [x.path for x in calibration])
            winner = Search(tournament, offers, recipes).run()
            entry = self._entry(winner, tournament, lineup.targets[winner.candidate.backend], old)
        self._take_notes(tournament, entry, old)
        return entry, winner.candidate.derived, tournament.attempts

    def _describe(self, backend: str, context: Context) -> Description:
        if self.model.description.outputs:
            return self.model.description
        # Only its runtime can describe this format.
        with Session(Plan.untuned(self.model, backend, context)) as session:
            return Description(session.inputs, session.outputs)

    def _gather(self, source: Any, description: Description, folder: Path) -> list[Sample]:
        level, most = _LEVELS[self.context.tuning_level], _LOSSLESS_SAMPLES
        if self.budget.limits:
            most = level.calibrated + 3 * max(level.judged, self.budget.fewest_samples)
        samples = gather(source, description, most, folder, self.progress)
        self._require_enough(max(len(samples), _count(by_row(samples))))  # Before any trial.
        return samples

    def _require_enough(self, count: int, calibrated: int = _FEWEST_CALIBRATED) -> None:
        fewest = self.budget.fewest_samples
        if self.budget.limits and count < fewest + calibrated:
            raise InputError(
                f"this budget needs at least {fewest + calibrated} different samples, and "
                f"there are {count}: {calibrated} to calibrate on and {fewest} to judge by"
            )

    def _set_accuracy_test(self, tournament: Tournament) -> Sequence[Sample]:
        """Gives the samples that it leaves for calibration."""
        arena, baseline = tournament.arena, tournament.baseline
        samples, level = arena.samples, _LEVELS[self.context.tuning_level]
        first = arena.reference(baseline, samples[0])
        state = find_state(samples[0].read(), first)
        new_judge = functools.partial(Judge, self.budget, self.metric, self.outputs, state)
        # A metric scores whole requests.
        if not self.metric and arena.rows_are_independent(baseline):
            first = {name: array[:1] for name, array in first.items()}
            if len(samples) < 8 and self.budget.limits and self._batch_is_free:
                samples = list(split_batches(samples, math.ceil(8 / len(samples))))
            samples = by_row(samples)
        new_judge().check_applies(first)
        cut = self._calibrated(samples, baseline.seconds) if self.budget.limits else 0
        self._require_enough(_count(samples), max(cut, _count(samples[:cut])))
        tournament.test = AccuracyTest(new_judge, samples[cut:], level.judged)
        return samples[:cut] or samples

    @property
    def _batch_is_free(self) -> bool:
        shapes = [spec.shape for spec in self.model.description.inputs]
        return bool(shapes) and not any(shape and isinstance(shape[0], int) for shape in shapes)

    def _calibrated(self, samples: Sequence[Sample], seconds_each: float) -> int:
        """How many requests to calibrate on: few enough to leave time, and samples to judge by."""
        most = _LEVELS[self.context.tuning_level].calibrated
        rows = min(4 * most, _count(samples) - self.budget.fewest_samples)
        cut = int(min(most, len(samples) // 4, _CALIBRATION_SHARE * self._limit / seconds_each))
        while cut > _FEWEST_CALIBRATED and _count(samples[:cut]) > rows:
            cut -= 1
        return max(cut, _FEWEST_CALIBRATED)

    def _race_existing_entries(self, tournament: Tournament, lineup: Lineup) -> TunedEntry | None:
        """Each backend's, since the result replaces them all. Gives the best of them."""
        found = filter(None, (existing_entry(self.model, x, self.context) for x in lineup.targets))
        best = None
        for entry, runs in sorted(found, key=lambda each: -each[0].speedup):
            covered = not entry.judged_outputs or {*self.outputs} == {*entry.judged_outputs}
            met_before = not self.metric and self.budget.is_implied_by(entry.budget)
            # The same limit on a metric is taken to mean the same metric.
            trusted = met_before or entry.budget == self.budget.limits or not entry.lowers_precision
            allowed, before = self.budget.limits or not entry.lowers_precision, tournament.incumbent
            if allowed and not (entry.derived and self.embeddable):
                tournament.defend(_as_candidate(entry, runs), entry, covered and trusted)
            if best is None or tournament.incumbent is not before:
                best = entry
        return best

    def _on_disk(self, folder: Path) -> Model:
        if self.model.path:
            return self.model
        path = folder / f"model.{self.model.format}"
        path.write_bytes(self.model.read())
        return read_model(path, Cache(None), (self.model.format,))

    def _trial_context(self, folder: Path) -> Context:
        """Trials record nothing, which would slow them, and the losers fill no cache."""
        dropped = ("tuned_file", "tuning_mode", "strict", "dump_dir", "record_dir", "profiling")
        return self.context.without(*dropped).replace(cache=True, cache_dir=folder / "cache")

    def _entry(
        self, winner: Contender, tournament: Tournament, target: Target, old: TunedEntry | None
    ) -> TunedEntry:
        candidate, arena = winner.candidate, tournament.arena
        form = target.plugin.hook.hal_tuning_results_format()
        if old and winner is tournament.incumbent:  # Its trial has ended if it lost a race.
            results = old.tuning_results
        else:
            results = form.check(tournament.tuning_results(winner)) if form else []
        file = candidate.derived
        derived = tuned_file.name_derived(self._path, file) if file else None
        ranges: dict[str, Any] = {}
        if old and derived and derived == old.derived and old.input_ranges:
            ranges = old.input_ranges
        elif file and candidate.lossy and self._needs_ranges(file):
            ranges = measure_ranges(sample.read() for sample in arena.samples)
        return TunedEntry(
            model=self.model.identity,
            model_name=stored_name(self.model),
            goal=self.context.tuning_goal,
            **_where(target),
            split=Split.of(self.context),
            context=arena.fields(candidate),
            options=dict(candidate.options),
            tuning_results=results,
            derived=derived,
            lossy=not winner.exact,
            candidate=candidate.name,
            speedup=round(winner.attempt.speedup or 1, 3),
            budget=self.budget.limits,
            accuracy=winner.attempt.accuracy,
            judged_outputs=list(self.outputs),
            input_ranges=ranges,
            complete=not tournament.seconds_needed,
        )

    @staticmethod
    def _needs_ranges(derived: Path) -> bool:
        if derived.suffix != ".onnx":  # A side file may hold anything.
            return True
        description = read_model(derived, Cache(None)).description
        return is_calibrated(description) or description.quantises_dynamically

    def _take_notes(self, tournament: Tournament, new: TunedEntry, old: TunedEntry | None) -> None:
        if seconds := tournament.seconds_needed:
            self._notes.append(
                f"The search is incomplete: the time ran out after {self._limit:.0f} s, and the "
                f"rest would need at least {seconds:.0f} s more. Raise the time limit to try it."
            )
        if (busy := tournament.busy_cores) >= 0.5:
            self._notes.append(
                f"Other work took {busy:.1f} of the cores and disturbed the timings, so the choice "
                "may not be the best. Tune again on an idle machine."
            )
        if old and old.lowers_precision and not tournament.incumbent and old.speedup > new.speedup:
            self._notes.append(
                f"It replaces {old.candidate} ({old.speedup:.2f}x when tuned), which isn't shown "
                "to be quicker and within this budget."
            )
