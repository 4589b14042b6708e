"""What a session will really run, once any tuning has had its say."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from hal.context import Context
from hal.model import Model


def _set_by(context: Context, source: str) -> dict[str, str]:
    own = [f"{backend}.{name}" for backend, names in context.options.items() for name in names]
    return dict.fromkeys([*context.given(), *own], source)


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
    measured_batch: int = 1
    """The batch size at which that accuracy was measured."""
    tuning: Mapping[str, tuple[bool, str]] = field(default_factory=dict)
    """For `tuned_file` and `embedded_tuning`: whether it took effect, and how or why not."""
    tuning_results: Sequence[Mapping[str, Any]] = ()
    """What the runtime's own tuner found. Its source is under `BACKEND.tuning_results`."""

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
        merged = {**context.options, backend: {**options, **context.options.get(backend, {})}}
        return cls(
            model,
            runs,
            backend,
            chosen.replace(**context.given() | {"options": merged}),
            _set_by(chosen, source) | _set_by(context, "caller"),
            lossy,
            chosen.max_batch if lossy else 1,
        )
