"""What a case is, and the ways in which it can end."""

import contextlib
import functools
import importlib
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import onnx

import hal
from hal.config.backend import Backend
from hal_conformance import recorder
from hal_conformance.results import Form, Group, Result
from hal_conformance.tflite_form import as_tflite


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


def is_refusal(error: BaseException | None) -> bool:
    """A guard declines what the plugin said it can't take. A driver's own ValueError is a fault."""
    if not isinstance(error, hal.InputError):
        return isinstance(error, hal.UnsupportedError)
    return error.declined or is_refusal(error.__cause__)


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
    format: Literal["onnx", "tflite"] = "onnx"
    """That in which the case's ONNX models are given to the backend."""

    def content(self, model: onnx.ModelProto) -> bytes:
        """What a file of the model holds."""
        return as_tflite(model) if self.format == "tflite" else model.SerializeToString()

    def load(self, model: Any, **options: Any) -> "hal.Session":
        """Verification is off unless asked for, so that the plugin itself is judged.

        A case's loads share a cache of their own: none converts twice or fills the user's cache.
        """
        defaults = {"threads": 1, "verify": False, "cache_dir": self.folder / "cache"}
        merged = {**defaults, **self.base, **options}
        chosen = {name: value for name, value in merged.items() if value is not None}
        converts = self.format == "tflite" and isinstance(model, onnx.ModelProto)
        given = self.content(model) if converts else model
        return recorder.load(given, self.backend.name, hal.Context(**chosen), source=model)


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
    float32: bool | None = None
    parts: tuple["Case", ...] = ()
    """If it has these, they run in place of `check`. One must pass, and none may fail."""

    @property
    def id(self) -> str:
        return f"{self.name}:constant" if self.form == "constant" else self.name

    def result(self, outcome: Any, reason: str, began: float) -> Result:
        seconds = round(time.monotonic() - began, 3)
        traits = self.form, self.operator, seconds, self.float32
        return Result(self.id, self.group, outcome, reason, *traits)


def cases_of(group: str, backend: Backend) -> list[Case]:
    """Each group is a module of `groups`, with a function `cases(backend)`."""
    return list(importlib.import_module(f"hal_conformance.groups.{group}").cases(backend))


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


@dataclass(frozen=True)
class OptionTest:
    """Trying one option: the report must account for it, and then the case checks its effect."""

    target: Target
    field: str

    def load(self, model: Any, **options: Any) -> "hal.Session":
        """A session on which the option under test is applied or emulated.

        If it is honestly unsupported instead, the case ends here as a refusal.
        """
        options = {"threads": None} | options
        with warnings.catch_warnings(record=True, action="always") as caught:
            session = self.target.load(model, **options)
        said = [str(w.message) for w in caught if w.category is hal.OptionWarning]
        warned = [message for message in said if f"{self.field} (" in message]
        outcome = session.report.get(self.field)
        if outcome is None or outcome.source != "caller":
            raise Wrong(f"the report doesn't show that the caller set {self.field}")
        if outcome.status != "unsupported":
            expect(not warned, f"{self.field} is {outcome.status}, and yet it warned: {warned}")
            return session
        session.close()
        expect(outcome.reason, f"{self.field} is unsupported, with no reason given")
        expect(len(warned) == 1, f"{self.field} is unsupported, with {len(warned)} warnings")
        try:
            self.target.load(model, **options | {"strict": True}).close()
        except hal.UnsupportedError as error:
            expect(self.field in str(error), f"strict doesn't name {self.field}: {error}")
            raise
        raise Wrong(f"{self.field} is unsupported, and strict didn't raise")


Effect = Callable[[OptionTest], None]
OPTION_CASES: dict[str, list[Case]] = {}
"""The cases of each Context field."""


def option(field: str, **traits: Any) -> Callable[[Effect], Effect]:
    """Make a function a case for a Context field. `traits` are those of `Case`."""

    def add(effect: Effect) -> Effect:
        def check(target: Target) -> None:
            effect(OptionTest(target, field))

        case = Case(f"options.{field}.{effect.__name__}", "options", check, **traits)
        OPTION_CASES.setdefault(field, []).append(case)
        return effect

    return add
