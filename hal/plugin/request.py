"""What a plugin is asked for, and how it reports what became of each option."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hal.config.context import Context
from hal.config.options import Options
from hal.config.report import LiveReport, Outcome, Status
from hal.model import Model

_AS_ASKED: Any = object()


def _unreachable(function: str, /, **arguments: Any) -> Any:
    raise TypeError(f"this Request was made without a runtime, so it can't call {function}")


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
    delegated: bool = False
    """Another library's kernels compute in place of the runtime's own, so it is no reference."""
    static_shapes: bool = False
    """With these settings, hal prepares a network for each set of input shapes."""


class _OptionReporter:
    """`name` is a declared option or, if `value` is given, any other key of the backend's."""

    report: LiveReport

    @property
    def outcomes(self) -> dict[str, Outcome]:
        """What has been reported so far, by name."""
        return self.report.outcomes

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

    def _report_unmentioned(self, owner: Options, silence: str) -> None:
        """Give an outcome to each option that was set and that nobody spoke of."""
        for name, value in owner.given().items():
            if name in ("options", "run_options") or self._look_up(name)[0] in self.outcomes:
                continue
            if value == type(owner).model_fields[name].get_default(call_default_factory=True):
                self.applied(name)
            else:
                self.unsupported(name, silence)


@dataclass(frozen=True)
class Request(_OptionReporter):
    """The input of `hal_configure`: one model, and how the caller wants it to run."""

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
    """The number to use, which hal has worked out if the caller named none."""
    cores: tuple[int, ...] | None
    """The cores that hal keeps all of the network's threads on, if any."""
    isolated: bool
    """Whether the driver runs in a worker."""
    sources: Mapping[str, str]
    """Who set each option that isn't at its default, by its name in the report."""
    tuning_results: Sequence[Mapping[str, Any]] = ()
    """What the runtime's own tuner found earlier, in the form that the driver gave it."""
    takes_turns: bool = False
    """Another runtime computes between this one's runs, so idle threads shouldn't spin."""
    report: LiveReport = field(default_factory=LiveReport)
    """Where `applied`, `emulated`, `unsupported` and `warn` write."""
    places: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Where `place` writes."""
    call: Callable[..., Any] = _unreachable
    """`call(function, **arguments)` calls a function of the driver, wherever the runtime is."""

    def place(self, node: str, device: str, reason: str) -> None:
        """This node of the model runs elsewhere than on `self.device`."""
        self.places[node] = (device, reason)

    def warn(self, message: str) -> None:
        """Tell the user of something that is no option's fault."""
        self.report.warn(message)

    def _look_up(self, name: str) -> tuple[str, Options, str]:
        shared = name in Context.model_fields
        key = name if shared else f"{self.backend}.{name}"
        return key, self.context if shared else self.options, self.sources.get(key, "default")

    def _asked(self, owner: Options, name: str) -> Any:
        return self.threads if name == "threads" else getattr(owner, name)

    def is_set(self, name: str) -> bool:
        """Whether an option, shared or the backend's own, differs from its default."""
        owner = self._look_up(name)[1]
        default = type(owner).model_fields[name].get_default(call_default_factory=True)
        return bool(getattr(owner, name) != default)

    def if_set(self, report: Callable[[str, str], None], **reasons: str) -> None:
        """Call `report`, such as `self.emulated`, for those of these options that are set."""
        for name in filter(self.is_set, reasons):
            report(name, reasons[name])

    def apply_unless(self, name: str, obstacle: str | None, reason: str = "") -> bool:
        """Report an option that is set as applied or, with an `obstacle`, as unsupported.

        Returns whether it is to be applied.
        """
        if not self.is_set(name):
            return False
        if obstacle:
            self.unsupported(name, obstacle)
        else:
            self.applied(name, reason)
        return not obstacle

    def took_effect(self, name: str) -> bool:
        """Whether the option of this name in the report is on, and applied or emulated."""
        outcome = self.outcomes.get(name)
        return bool(outcome and outcome.value and outcome.status is not Status.UNSUPPORTED)

    def report_unmentioned(self) -> None:
        silence = f"the {self.backend} backend doesn't implement it"
        if "threads" not in self.outcomes:
            self.unsupported("threads", silence)
        self._report_unmentioned(self.context, silence)
        self._report_unmentioned(self.options, silence)


@dataclass(frozen=True)
class RunRequest(_OptionReporter):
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
    report: LiveReport = field(default_factory=LiveReport)

    def _look_up(self, name: str) -> tuple[str, Options, str]:
        if name in ("timeout", "tag"):
            from hal.config.run_options import RunOptions

            return f"run.{name}", RunOptions(timeout=self.timeout, tag=self.tag), "caller"
        key = f"run.{self.session.backend}.{type(self.options).native_name(name)}"
        return key, self.options, self.sources.get(name, "default")

    def report_unmentioned(self) -> None:
        self._report_unmentioned(
            self.options, f"the {self.session.backend} backend doesn't implement it"
        )
