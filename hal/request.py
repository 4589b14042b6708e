"""What a plugin is asked for, and the account it gives of each option."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hal.context import Context
from hal.errors import OptionWarning, UnsupportedError
from hal.model import Model
from hal.report import Outcome, Status

_AS_ASKED: Any = object()
_OWN_FOLDER = str(Path(__file__).parent)


@dataclass(frozen=True)
class Settings:
    """A Context in the runtime's own terms. Both parts are JSON."""

    prepare: dict[str, Any] = field(default_factory=dict)
    """All that `hal_prepare` depends on. It is part of the cache key."""
    open: dict[str, Any] = field(default_factory=dict)
    """What only `hal_open` needs."""


@dataclass
class Request:
    backend: str
    model: Model
    context: Context
    options: Any
    """The backend's own options, as an instance of the class that it declared."""
    runtime: Mapping[str, Any]
    """What the driver's `probe` returned."""
    device: str
    """The first of the context's devices that the runtime has."""
    threads: int
    cores: tuple[int, ...] | None
    """The cores that hal keeps all of the network's threads on, if any."""
    isolated: bool
    sources: Mapping[str, str]
    """Who set each option that isn't at its default, by its name in the report."""
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    def applied(self, name: str, reason: str = "", value: Any = _AS_ASKED) -> None:
        """The runtime does what this option, of the Context or of the backend, asks."""
        self._record(name, Status.APPLIED, reason, value)

    def emulated(self, name: str, reason: str, value: Any = _AS_ASKED) -> None:
        """hal or the plugin does it for the runtime."""
        self._record(name, Status.EMULATED, reason, value)

    def unsupported(self, name: str, reason: str, value: Any = _AS_ASKED) -> None:
        """It can't be done. `value` is what holds instead, if that isn't the option's default."""
        self._record(name, Status.UNSUPPORTED, reason, value)

    def _record(self, name: str, status: Status, reason: str, value: Any) -> None:
        owner = self.context if name in Context.model_fields else self.options
        if value is _AS_ASKED:
            default = type(owner).model_fields[name].get_default(call_default_factory=True)
            asked = self.threads if name == "threads" else getattr(owner, name)
            value = default if status is Status.UNSUPPORTED else asked
        key = name if owner is self.context else f"{self.backend}.{name}"
        self.outcomes[key] = Outcome(value, status, reason, self.sources.get(key, "default"))

    def account_for_the_rest(self) -> None:
        """Give an outcome to each option that was set and that nobody spoke of."""
        silence = f"the {self.backend} backend doesn't implement it"
        if "threads" not in self.outcomes:
            self.unsupported("threads", silence)
        for owner, prefix in ((self.context, ""), (self.options, f"{self.backend}.")):
            for name, value in owner.given().items():
                if name == "options" or prefix + name in self.outcomes:
                    continue
                if value == type(owner).model_fields[name].default:
                    self.applied(name)
                else:
                    self.unsupported(name, silence)

    def object_to_unsupported(self, *names: str) -> None:
        """Warn once or, under `strict`, raise. Without names, it covers all the options."""
        problems = "; ".join(
            f"{name} ({outcome.reason})"
            for name, outcome in self.outcomes.items()
            if outcome.status is Status.UNSUPPORTED
            and outcome.source != "default"
            and (name in names or not names)
        )
        if not problems:
            return
        message = f"unsupported on {self.backend}: {problems}"
        if self.context.strict:
            raise UnsupportedError(message)
        warnings.warn(message, OptionWarning, stacklevel=_callers_level())


def _callers_level() -> int:
    """The `stacklevel` of the nearest code outside hal."""
    import inspect

    frame, level = inspect.currentframe(), 0
    while frame and frame.f_code.co_filename.startswith(_OWN_FOLDER):
        frame, level = frame.f_back, level + 1
    return level
