"""Trying one option: the report must account for it, and then the case checks its effect."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import hal
from hal_conformance.case import Case, Target, Wrong, expect


@dataclass(frozen=True)
class OptionTest:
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
