"""What a plugin is asked for, and the account it gives of each option."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hal.config.context import Context
from hal.config.options import Options
from hal.config.report import Outcome, Status
from hal.errors import BackendWarning, OptionWarning, UnsupportedError, printable
from hal.model import Model

_AS_ASKED: Any = object()
_OWN_FOLDER = str(Path(__file__).parents[1])


@dataclass(frozen=True)
class Settings:
    """A Context in the runtime's own terms. Both parts are JSON."""

    prepare: dict[str, Any] = field(default_factory=dict)
    """All that `hal_prepare` depends on. It is part of the cache key."""
    open: dict[str, Any] = field(default_factory=dict)
    """What only `hal_open` needs."""
    reference_kernels: bool = False
    """Its kernels are slow ones for testing, so no fallback answers while a shape is prepared."""
    compiles_at_run: bool = False
    """It compiles kernels for each new shape, so a fallback answers a split model's new shapes."""


class _Account:
    """`name` is a declared option or, if `value` is given, any other key of the backend's."""

    outcomes: dict[str, Outcome]

    def applied(
        self, name: str, reason: str = "", value: Any = _AS_ASKED, source: str = ""
    ) -> None:
        """The runtime does what this option asks."""
        self._record(name, Status.APPLIED, reason, value, source)

    def emulated(self, name: str, reason: str, value: Any = _AS_ASKED, source: str = "") -> None:
        """hal or the plugin does it for the runtime."""
        self._record(name, Status.EMULATED, reason, value, source)

    def unsupported(self, name: str, reason: str, value: Any = _AS_ASKED, source: str = "") -> None:
        """It can't be done. `value` is what holds instead, if that isn't the option's default."""
        self._record(name, Status.UNSUPPORTED, reason, value, source)

    def _record(self, name: str, status: Status, reason: str, value: Any, source: str) -> None:
        key, owner, set_by = self._look_up(name)
        if value is _AS_ASKED:
            default = type(owner).model_fields[name].get_default(call_default_factory=True)
            value = default if status is Status.UNSUPPORTED else self._asked(owner, name)
        self.outcomes[key] = Outcome(value, status, reason, source or set_by)

    def _look_up(self, name: str) -> tuple[str, Options, str]:
        """The option's name in the report, the options that it is among, and who set it."""
        raise NotImplementedError

    def _asked(self, owner: Options, name: str) -> Any:
        return getattr(owner, name)

    def _account_for(self, owner: Options, silence: str) -> None:
        """Give an outcome to each option that was set and that nobody spoke of."""
        for name, value in owner.given().items():
            if name in ("options", "run_options") or self._look_up(name)[0] in self.outcomes:
                continue
            if value == type(owner).model_fields[name].get_default(call_default_factory=True):
                self.applied(name)
            else:
                self.unsupported(name, silence)


@dataclass
class Request(_Account):
    backend: str
    model: Model
    context: Context
    options: Any
    """The backend's own options, as an instance of the class that it declared."""
    runtime: Mapping[str, Any]
    """What the driver's `probe` returned."""
    device: str
    """The first of the context's devices that the runtime has, unless the plugin chose."""
    threads: int
    cores: tuple[int, ...] | None
    """The cores that hal keeps all of the network's threads on, if any."""
    isolated: bool
    sources: Mapping[str, str]
    """Who set each option that isn't at its default, by its name in the report."""
    tuning_results: Sequence[Mapping[str, Any]] = ()
    """What the runtime's own tuner found earlier, in the form that the driver gave it."""
    takes_turns: bool = False
    """Another runtime computes between this one's runs, so idle threads shouldn't spin."""
    quiet: bool = False
    """It is for a further network of a session, which has given its warnings already."""
    loaded: bool = False
    """Set when `load` ends, after which the model's files may have changed."""
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    places: dict[str, tuple[str, str]] = field(default_factory=dict)

    def place(self, node: str, device: str, reason: str) -> None:
        """This node of the model runs elsewhere than on `self.device`."""
        self.places[node] = (device, reason)

    def warn(self, message: str) -> None:
        """Tell the user of something that is no option's fault."""
        if not self.quiet:
            self._warn(message, BackendWarning)

    def _warn(self, message: str, category: type[Warning]) -> None:
        named = f"{self.context.name}: {message}" if self.context.name else message
        warnings.warn(printable(named), category, stacklevel=_callers_level())

    def _look_up(self, name: str) -> tuple[str, Options, str]:
        shared = name in Context.model_fields
        key = name if shared else f"{self.backend}.{name}"
        return key, self.context if shared else self.options, self.sources.get(key, "default")

    def _asked(self, owner: Options, name: str) -> Any:
        return self.threads if name == "threads" else getattr(owner, name)

    def in_effect(self, name: str) -> Any:
        """The option's value as it is reported, if it is."""
        outcome = self.outcomes.get(name)
        return outcome and outcome.value

    def took_effect(self, name: str) -> bool:
        outcome = self.outcomes.get(name)
        return bool(outcome and outcome.value and outcome.status is not Status.UNSUPPORTED)

    def account_for_the_rest(self) -> None:
        silence = f"the {self.backend} backend doesn't implement it"
        if "threads" not in self.outcomes:
            self.unsupported("threads", silence)
        self._account_for(self.context, silence)
        self._account_for(self.options, silence)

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
            raise UnsupportedError(printable(message))
        self._warn(message, OptionWarning)


@dataclass
class RunRequest(_Account):
    """One set of run options, for one backend. `timeout` and `tag` can be spoken of too."""

    session: Request
    settings: Settings
    """What `hal_configure` returned."""
    options: Any
    """The backend's own run options, as an instance of the class that it declared."""
    timeout: float | None
    """Set only if it is up to the driver: in a worker, hal enforces it."""
    tag: str | None
    sources: Mapping[str, str]
    """Who set each of `options`, by field."""
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    def _look_up(self, name: str) -> tuple[str, Options, str]:
        if name in ("timeout", "tag"):
            from hal.config.run_options import RunOptions

            return f"run.{name}", RunOptions(timeout=self.timeout, tag=self.tag), "caller"
        key = f"run.{self.session.backend}.{type(self.options).native_name(name)}"
        return key, self.options, self.sources.get(name, "default")

    def account_for_the_rest(self) -> None:
        self._account_for(self.options, f"the {self.session.backend} backend doesn't implement it")


def _callers_level() -> int:
    """The `stacklevel` of the nearest code outside hal and its plugins' hooks."""
    import inspect

    frame, level, outermost = inspect.currentframe(), 0, 0
    while frame:
        level += 1
        if frame.f_code.co_filename.startswith(_OWN_FOLDER + os.sep):
            outermost = level
        frame = frame.f_back
    return outermost
