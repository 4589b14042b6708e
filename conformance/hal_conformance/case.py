"""What a case is, and the ways in which it can end."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import hal
from hal.config.backend import Backend
from hal_conformance.results import Form, Group, Result


class Wrong(Exception):
    """The backend broke a promise."""


class Permitted(Exception):
    """The result differs in a way that ONNX permits, and the plugin has said so."""


def expect(condition: object, complaint: str) -> None:
    # Not `assert`, which `python -O` would turn into a pass.
    if not condition:
        raise Wrong(complaint)


@contextlib.contextmanager
def raises(kinds: type[Exception] | tuple[type[Exception], ...], what: str) -> Iterator[None]:
    """The block must end in one of these errors. A crash or a hang stays what it is."""
    try:
        yield
    except kinds:
        return
    except (hal.WorkerError, hal.RunTimeoutError):
        raise
    except hal.Error as error:
        raise Wrong(f"{what} raised the wrong error, {type(error).__name__}: {error}") from None
    raise Wrong(f"{what} raised no error")


CLEAN_ERRORS = (hal.InputError, hal.MismatchError, hal.RunError, hal.UnsupportedError)
"""The ways to decline to answer for particular values."""


@dataclass(frozen=True)
class Target:
    """The backend under test, as one case sees it."""

    backend: Backend
    case: str
    verify: bool
    """Whether a model that passes is run once more, with verification on."""
    folder: Path
    """Empty, and deleted after the case."""
    base: Mapping[str, Any]
    """The `devices`, `vendor`, `fallback` and `options` that the whole run is for."""

    def load(self, model: Any, **options: Any) -> "hal.Session":
        """Verification is off unless asked for, so that the plugin itself is judged.

        A case's loads share a cache of their own: none converts twice or fills the user's cache.
        """
        defaults = {"threads": 1, "verify": False, "cache_dir": self.folder / "cache"}
        merged = {**defaults, **self.base, **options}
        chosen = {name: value for name, value in merged.items() if value is not None}
        return hal.load(model, self.backend.name, hal.Context(**chosen))


@dataclass(frozen=True)
class Case:
    name: str
    group: Group
    check: Callable[[Target], None]
    """Returns if the backend passes, and raises otherwise."""
    form: Literal["", Form] = ""
    """Only a node case has one."""
    operator: str = ""
    refusable: bool = True
    """If not, the case is so plain that a refusal fails it."""
    quick: bool = False
    alone: bool = False
    """It watches or harms processes, so it gets a new one and shares no worker."""
    exclusive: bool = False
    """No other case runs meanwhile. Some runtimes' threads stand aside when the cores are busy."""

    @property
    def id(self) -> str:
        return f"{self.name}:constant" if self.form == "constant" else self.name

    def result(self, outcome: Any, reason: str, began: float) -> Result:
        seconds = round(time.monotonic() - began, 3)
        return Result(self.id, self.group, outcome, reason, self.form, self.operator, seconds)


Check = Callable[[Target], None]


CONTRACT: list[Case] = []
"""The cases of the group `contract`, which these decorators add."""


def contract(refusable: bool = False, **traits: Any) -> Callable[[Check], Check]:
    def add(check: Check) -> Check:
        name = f"contract.{check.__name__}"
        CONTRACT.append(Case(name, "contract", check, refusable=refusable, **traits))
        return check

    return add


def contract_for_each(
    name: str, variants: Iterable[Any], quick: object = None, refusable: bool = True
) -> Callable[[Callable[[Any, Target], None]], None]:
    """A case for each variant, which fills the `{}` of `name` and is the check's first argument."""

    def add(check: Callable[[Any, Target], None]) -> None:
        for variant in variants:
            full_name, run = f"contract.{name.format(variant)}", functools.partial(check, variant)
            CONTRACT.append(
                Case(full_name, "contract", run, refusable=refusable, quick=variant == quick)
            )

    return add
