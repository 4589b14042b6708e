"""`hal.tune`: search, and record the winner."""

import errno
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hal.config import registry
from hal.config.backend import REFERENCE
from hal.config.context import Context, checked_context
from hal.errors import ContextError, InputError, RunError
from hal.loading import reload
from hal.model import Model, ModelSource, read_model
from hal.progress import Progress, silent
from hal.storage import locking
from hal.storage.cache import Cache
from hal.tuning import tuned_file
from hal.tuning.arena import Arena, Contender
from hal.tuning.budget import Budget, Metric
from hal.tuning.candidate import Attempt
from hal.tuning.entry import PRECISION, Split, TunedEntry
from hal.tuning.lineup import Lineup
from hal.tuning.recipes import Recipes
from hal.tuning.samples import Samples, gather
from hal.tuning.search import Search
from hal.tuning.target import Target
from hal.tuning.tournament import Tournament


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


@dataclass(frozen=True)
class Tuning:
    file: Path
    entry: TunedEntry
    """What was written: the `backend`, `candidate`, `speedup` and `accuracy`, among the rest."""
    attempts: list[Attempt]
    """Every candidate, each with its `speedup`, `accuracy` and `verdict`."""


def tune(
    model: ModelSource,
    samples: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    backend: str | None = None,
    context: Context | None = None,
    min_agreement: float | None = None,
    min_cosine: float | None = None,
    max_error: float | None = None,
    metric: Metric | None = None,
    max_drop: float | None = None,
    time_limit: float | None = None,
    embeddable: bool = False,
    progress: Progress = silent,
) -> Tuning:
    """Find the quickest way to run a model here, and record it in the tuned file `output`.

    `samples` is an `.npz` whose first axis counts them, a folder of `.npz` files, or an iterable
    of inputs. With no budget, only results equal to fp32 within rounding qualify. `metric` scores
    one sample from its position and its outputs. `backend` keeps the search to one backend, and
    whatever `context` sets is left as it is: its `devices` say where to search. `embeddable` leaves
    out derived models.
    """
    context = checked_context(context)
    if output is not None:
        context = context.replace(tuned_file=output)
    budget = Budget(
        min_agreement=min_agreement, min_cosine=min_cosine, max_error=max_error, max_drop=max_drop
    )
    if (metric is None) != (max_drop is None):
        raise ContextError("metric and max_drop go together")
    if time_limit is not None and not time_limit > 0:
        raise ContextError(f"bad value {time_limit} for time_limit: it must be over 0")
    if budget.limits and context.given().get("fast_math") is False:
        raise ContextError("fast_math=False asks for true fp32, so it can't go with a budget")
    plugin = registry.plugin(backend or REFERENCE)
    source = read_model(model, Cache(None), plugin.backend.formats)
    job = Job(source, backend and plugin.name, context, budget, metric, embeddable, progress)
    return job.run(samples, time_limit, only_if_missing=False)


def _where(target: Target) -> dict[str, Any]:
    """The fields of an entry that say where it applies."""
    version = target.runtime["version"]
    return {"backend": target.plugin.name, "runtime_version": version, "hardware": target.hardware}


@dataclass
class Job:
    model: Model
    backend: str | None
    context: Context
    budget: Budget
    metric: Metric | None = None
    embeddable: bool = False
    progress: Progress = silent

    def run(self, samples: Any, time_limit: float | None, only_if_missing: bool) -> Tuning:
        deadline = time.monotonic() + (time_limit or _LEVELS[self.context.tuning_level].seconds)
        path = self._checked_path()
        for name in sorted({name for names in PRECISION.values() for name in names}):
            if getattr(self.context, name):
                raise ContextError(
                    f"tuning compares with fp32, so {name} can't be set: under a budget, "
                    "the search tries it by itself"
                )
        self.progress("Asking the backends")
        lineup = Lineup(self.model, self.backend, self.context, self.embeddable)
        try:
            with locking.temporary_folder() as folder:
                entry, derived, attempts = self._search(lineup, samples, folder, deadline)
                self.model.check_unchanged()
                # The entries that this search could have found again.
                outdated = [entry.model_copy(update=_where(x)).key for x in lineup.targets.values()]

                def change(entries: list[TunedEntry]) -> list[TunedEntry]:
                    if not only_if_missing:
                        return [entry, *(other for other in entries if other.key not in outdated)]
                    present = any(e.key == entry.key and not e.lowers_precision for e in entries)
                    return entries if present else [*entries, entry]

                tuned_file.update(path, change, derived)
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            hint = ": make room in the temporary folder, or set TMPDIR" if full else ""
            raise RunError(f"tuning failed ({error}){hint}") from error
        return Tuning(path, entry, [*attempts, *lineup.skipped])

    def _search(
        self, lineup: Lineup, samples: Any, folder: Path, deadline: float
    ) -> tuple[TunedEntry, Path | None, list[Attempt]]:
        """The winner's entry, the derived model that it runs, and the table of candidates."""
        self.progress("Reading the samples")
        calibration, judged = self._split(samples, next(iter(lineup.targets)), folder)
        offers = lineup.offers(judged.one_shape)
        arena = Arena(
            self._on_disk(folder),
            self._trial_context(folder),
            lineup.device,
            folder,
            self.budget,
            self.metric,
            judged,
            _LEVELS[self.context.tuning_level].judged,
        )
        with arena.trials:
            tournament = Tournament(arena, next(iter(offers)), deadline, self.progress)
            recipes = Recipes(lineup.recipes(offers), list(offers), calibration)
            winner = Search(tournament, offers, recipes).run()
            entry = self._entry(winner, tournament, lineup.targets[winner.candidate.backend])
        return entry, winner.candidate.derived, tournament.attempts

    def _checked_path(self) -> Path:
        """Before the search, so that none of it is wasted."""
        path = self.context.tuned_file
        if path is None:
            raise ContextError("name the tuned file to write")
        tuned_file.read_entries(path, missing_ok=True)
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise ContextError(f"can't write {path}: {path.parent} is missing or read-only")
        return path

    def _split(self, source: Any, backend: str, folder: Path) -> tuple[list[str], Samples]:
        """The samples to calibrate on, and the others, to judge by."""
        specs = self.model.description.inputs
        if not self.model.description.outputs:  # Only its runtime can describe this format.
            with reload(self.model, backend, self._trial_context(folder)) as session:
                specs = session.inputs
        if not self.budget.limits:
            return [], gather(source, specs, _LOSSLESS_SAMPLES, folder)
        level, fewest = _LEVELS[self.context.tuning_level], self.budget.fewest_samples
        samples = gather(source, specs, level.calibrated + 3 * max(level.judged, fewest), folder)
        count = len(samples.paths)
        if count < fewest + _FEWEST_CALIBRATED:
            raise InputError(
                f"this budget needs at least {fewest + _FEWEST_CALIBRATED} different samples, and "
                f"there are {count}: {_FEWEST_CALIBRATED} to calibrate on and {fewest} to judge by"
            )
        cut = max(_FEWEST_CALIBRATED, min(level.calibrated, count // 4, count - fewest))
        judged = Samples(samples.paths[cut:], samples.positions[cut:], samples.one_shape)
        return samples.paths[:cut], judged

    def _on_disk(self, folder: Path) -> Path:
        if self.model.path:
            return self.model.path
        path = folder / f"model.{self.model.format}"
        path.write_bytes(self.model.read())
        return path

    def _trial_context(self, folder: Path) -> Context:
        """Trials record nothing, which would slow them, and the losers fill no cache."""
        dropped = ("tuned_file", "tuning_mode", "strict", "dump_dir", "record_dir", "profiling")
        return self.context.without(*dropped).replace(cache=True, cache_dir=folder / "cache")

    def _entry(self, winner: Contender, tournament: Tournament, target: Target) -> TunedEntry:
        candidate, path = winner.candidate, self._checked_path()
        form = target.plugin.hook.hal_tuning_results_format()
        return TunedEntry(
            model=self.model.identity,
            model_name=ascii(self.model.path.name)[1:-1] if self.model.path else "",
            goal=self.context.tuning_goal,
            **_where(target),
            split=Split.of(self.context),
            context=tournament.arena.fields(candidate),
            options=dict(candidate.options),
            tuning_results=form.check(tournament.tuning_results(winner)) if form else [],
            derived=tuned_file.name_derived(path, candidate.derived) if candidate.derived else None,
            lossy=not winner.exact,
            candidate=candidate.name,
            speedup=round(winner.attempt.speedup or 1, 3),
            budget=self.budget.limits,
            accuracy=winner.attempt.accuracy,
        )
