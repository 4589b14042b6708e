"""Every error that hal raises on purpose, and the wording that they share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


class Error(Exception):
    """The base of all hal errors. Whatever names a message quotes, it is safe to print."""

    def __str__(self) -> str:
        return printable(super().__str__())


class ContextError(Error):
    """An option has an unknown name or a bad value."""


class ModelError(Error):
    """The model can't be read, or isn't valid."""


class InputError(Error):
    """The inputs don't fit the model."""

    declined = False
    """A guard raised it, for values that the backend is known to get wrong."""


class BackendUnavailableError(Error):
    """The backend, its runtime or the device is missing."""


@dataclass(frozen=True)
class Refusal:
    """One node of the model that a backend can't run."""

    node: str
    op_type: str
    reason: str


class UnsupportedError(Error):
    """The backend can't run an operator or a type or, under `strict`, apply an option."""

    def __init__(self, message: str, refusals: Sequence[Refusal] = ()) -> None:
        super().__init__(message)
        self.refusals = tuple(refusals)


class MismatchError(Error):
    """The backend's result differs from the reference's."""


class RunError(Error):
    """The runtime failed during a run."""


class WorkerError(Error):
    """The worker process died. The next call starts a new one."""

    starved = False
    """It ran out of memory or was killed, as the system does then, and didn't crash."""


class RunTimeoutError(Error):
    """A run or a load took longer than allowed."""


class _Warning(UserWarning):
    def __str__(self) -> str:
        return printable(super().__str__())


class OptionWarning(_Warning):
    """An option that was set has no effect on this backend."""


class BackendWarning(_Warning):
    """The model runs, but likely not as its user expects: on a slow reference, for one."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest one, else all of them."""
    import difflib

    names = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1)
    if nearest:
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(map(repr, names))}" if names else "there are none"


def printable(text: str) -> str:
    """Escape control codes, so that names from a model stay text on a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
