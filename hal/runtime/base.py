"""What the core asks of a driver, wherever it runs, and what a driver's exceptions mean."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from hal import errors
from hal.config import registry
from hal.tensors import Feeds

Arguments = Callable[[], dict[str, Any]]
"""Gives the arguments of the driver's `open_network`. It is called again for each reopening."""


@dataclass(frozen=True)
class Call:
    """What sets one run apart from the others."""

    timeout: float | None = None
    tag: str | None = None
    settings: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """For each backend's driver, if it has any."""
    outputs: frozenset[str] | None = None
    """The only ones that the caller reads, if computing fewer may be quicker."""


class Compute(Protocol):
    """From checked inputs to outputs, in order."""

    def __call__(self, feeds: Feeds, call: Call | None = None) -> Sequence[Any]: ...


class StandIn(list[Any]):
    """Outputs that a fallback computed in the backend's place, which say nothing of the backend."""


class Network(Protocol):
    info: Mapping[str, Any]

    def run(self, feeds: Feeds, call: Call | None = None) -> Sequence[Any]: ...

    def ask(self, method: str) -> Any:
        """Call one of the optional methods of the driver's network. None if it lacks that one."""

    def close(self) -> None: ...


class Runtime(Protocol):
    def call(self, function: str, /, **arguments: Any) -> Any:
        """Call a function of the driver."""

    def open(self, arguments: Arguments) -> Network: ...

    def lent(self) -> AbstractContextManager[None]:
        """Within the block, networks that need just such a worker are opened in this one."""

    def close(self) -> None: ...


# A driver can't import hal, so it speaks through Python's own exceptions.
_ANY_TIME: dict[str, type[errors.Error]] = {
    "NotImplementedError": errors.UnsupportedError,
    "ImportError": errors.BackendUnavailableError,
    "TimeoutError": errors.RunTimeoutError,
}
_MACHINE_FAULTS = dict.fromkeys(("MemoryError", "OSError"), errors.BackendUnavailableError)
WHILE_LOADING = _ANY_TIME | _MACHINE_FAULTS | {"Exception": errors.ModelError}
WHILE_LOADING["ContextError"] = errors.ContextError  # A driver's own class, for a native option.
WHILE_RUNNING = _ANY_TIME | {"ValueError": errors.InputError, "Exception": errors.RunError}


def translated(
    backend: str, error: Exception, meanings: Mapping[str, type[errors.Error]]
) -> errors.Error:
    if isinstance(error, errors.Error):
        return error
    message = str(error).strip()
    if (text := errors.printable(str(error))) != str(error):
        error.args = (text,)  # A traceback shows the cause too.
    kinds = getattr(error, "kinds", None) or [kind.__name__ for kind in type(error).__mro__]
    kind = next(kind for kind in (*kinds, "Exception") if kind in meanings)
    meaning = meanings[kind]
    if patterns := registry.plugin(backend).backend.error_patterns:
        if "MemoryError" in kinds:
            message = f"out of memory: {message or kinds[0]}"
        elif kind == "Exception" and "RuntimeError" in kinds:
            meaning, message = patterns.classified(message, running=meanings is WHILE_RUNNING)
        message = patterns.cleaned(message)
    return meaning(f"{backend}: {errors.printable(message) or kinds[0]}")


def closed_error() -> errors.RunError:
    return errors.RunError("the session is closed")
