"""Choosing the cases to run."""

import fnmatch
import importlib
from collections.abc import Sequence

from hal.config.backend import Backend
from hal_conformance.case import Case
from hal_conformance.results import GROUPS


def cases_of(group: str, backend: Backend) -> list[Case]:
    return list(importlib.import_module(f"hal_conformance.groups.{group}").cases(backend))


def _matching(cases: Sequence[Case], pattern: str) -> list[Case]:
    if exact := [case for case in cases if pattern in (case.name, case.id)]:
        return exact
    wildcard = pattern.lower() if "*" in pattern else f"*{pattern.lower()}*"
    return [case for case in cases if fnmatch.fnmatchcase(case.id.lower(), wildcard)]


def select(
    backend: Backend, groups: Sequence[str], patterns: Sequence[str], quick: bool
) -> list[Case]:
    """A pattern is a case's whole name, else any part of one, or a name with `*` in it."""
    if unknown := set(groups) - set(GROUPS):
        raise ValueError(f"unknown groups {sorted(unknown)}: choose from {GROUPS}")
    cases = [case for group in GROUPS if group in groups for case in cases_of(group, backend)]
    cases = [case for case in cases if case.quick or not quick]
    if not patterns:
        return cases
    return list({c.id: c for pattern in patterns for c in _matching(cases, pattern)}.values())
