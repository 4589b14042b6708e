"""What a session will really run, with any tuning applied."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from hal.config import registry
from hal.config.backend import DEFAULT_BACKEND
from hal.config.context import Context
from hal.config.fields import SCHEDULING_FIELDS
from hal.config.report import Outcome
from hal.model import Model, ModelSource, read_model
from hal.session.input_ranges import InputRange
from hal.storage import files
from hal.storage.cache import Cache


def cache_for(context: Context, model: "Model | ModelSource") -> Cache:
    """A model in memory may be a secret, so only `cache_dir` puts it on the disk."""
    in_memory = not isinstance(
        model.origin if isinstance(model, Model) else model, str | os.PathLike
    )
    if not context.cache or (in_memory and context.cache_dir is None):
        return Cache(None)
    return Cache(context.cache_dir or files.cache_folder())


def read_for(source: ModelSource, context: Context, *backends: str | None) -> Model:
    """Read a model through the context's cache, in any format that one of these backends takes."""
    plugins = [registry.plugin(DEFAULT_BACKEND if name is None else name) for name in backends]
    formats = tuple(name for plugin in plugins for name in plugin.backend.formats)
    return read_model(source, cache_for(context, source), formats)


def _set_by(context: Context, source: str) -> dict[str, str]:
    own = [f"{backend}.{name}" for backend, names in context.options.items() for name in names]
    run = [
        f"run.{backend}.{name}" for backend, names in context.run_options.items() for name in names
    ]
    return dict.fromkeys([*context.given(), *own, *run], source)


class Cure(NamedTuple):
    """The part of a backend's graph optimiser that miscomputes a model."""

    backend: str
    passes: str
    """Joined by semicolons. With none, it is the whole optimiser."""

    def __str__(self) -> str:
        passes = self.passes.replace(";", " + ")
        return f"{self.backend}'s {f'optimiser pass {passes}' if passes else 'optimiser'}"


@dataclass(frozen=True)
class Plan:
    model: Model
    """The caller's, whose inputs and outputs are the contract."""
    runs: Model
    """That model, or one derived from it."""
    backend: str
    context: Context
    sources: Mapping[str, str]
    lossy: bool = False
    """Tuning has traded accuracy for speed, within a budget."""
    tuning: Mapping[str, tuple[bool, str]] = field(default_factory=dict)
    """For `tuned_file` and `embedded_tuning`: whether it took effect, and how or why not."""
    tuning_results: Sequence[Mapping[str, Any]] = ()
    """What the runtime's own tuner found. Its source is under `BACKEND.tuning_results`."""
    outcomes: Mapping[str, Outcome] = field(default_factory=dict)
    """What became of the configuration in the model, where no option of hal's tells of it."""
    cures: tuple[Cure, ...] = ()
    """What verification has switched off. The context has the options for it."""
    quiet: bool = False
    """It is for a further network of a session, which has given its warnings already."""
    input_ranges: Mapping[str, InputRange] = field(default_factory=dict)
    """What `runs` was calibrated on. Requests far outside them run on `model`."""
    asked_backend: str | None = None
    asked_context: Context | None = None
    """These two are what the caller gave, before tuning was applied."""

    @classmethod
    def untuned(cls, model: Model, backend: str, context: Context) -> Self:
        return cls(model, model, backend, context, _set_by(context, "caller"))

    @classmethod
    def tuned(
        cls,
        model: Model,
        runs: Model,
        backend: str,
        context: Context,
        *,
        fields: Mapping[str, Any],
        options: Mapping[str, Any],
        lossy: bool,
        source: str,
    ) -> Self:
        """The caller's `context` laid over the fields and backend options that tuning chose."""
        chosen = Context(**fields, options={backend: options})
        sources = _set_by(context, "caller")
        return cls(model, runs, backend, context, sources, lossy).over(chosen, source)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def cache(self) -> Cache:
        return cache_for(self.context, self.model)

    def over(self, below: Context, source: str) -> Self:
        """With the settings of `below`, wherever it has none of its own."""
        fields = below.given() | self.context.given()
        for name in ("options", "run_options"):
            lower, upper = getattr(below, name), getattr(self.context, name)
            if lower:
                fields[name] = {
                    b: {**lower.get(b, {}), **upper.get(b, {})} for b in {**lower, **upper}
                }
        sources = {**_set_by(below, source), **self.sources}
        return self.replace(context=Context(**fields), sources=sources)

    def with_tuning_results(self, results: Sequence[Mapping[str, Any]], source: str = "") -> Self:
        """With no source, those that don't suit the session give no warning."""
        named = {f"{self.backend}.tuning_results": source} if results and source else {}
        return self.replace(tuning_results=results, sources={**self.sources, **named})

    def for_copy(self, **changes: Any) -> Self:
        """For a further network of the same session, which leaves dumps and queues to that."""
        context = self.context.without("dump_dir", "record_dir", "run_options", *SCHEDULING_FIELDS)
        context = context.replace(**changes)
        return self.replace(context=context, sources={}, outcomes={}, input_ranges={}, quiet=True)

    def for_fallback(self) -> Self:
        """What the chosen backend's device leaves over may always go to the CPU."""
        context = self.context
        if "cpu" not in context.devices:
            context = context.replace(devices=[*context.devices, "cpu"])
        runs = self.model if self.runs.side_file else self.runs  # That is for the first backend.
        return self.replace(
            runs=runs, backend=context.fallback, context=context, tuning_results=(), outcomes={}
        )

    def cured(self, cure: Cure) -> Self:
        optimizer = registry.plugin(cure.backend).backend.optimizer
        assert optimizer
        old = self.context.options.get(cure.backend, {})
        new = optimizer.without(old, cure.passes) if cure.passes else {**old, **optimizer.off}
        changed = [f"{cure.backend}.{name}" for name in new if new[name] != old.get(name)]
        return self.replace(
            context=self.context.replace(options={**self.context.options, cure.backend: new}),
            sources={**self.sources, **dict.fromkeys(changed, "verify")},
            cures=(*self.cures, cure),
        )
