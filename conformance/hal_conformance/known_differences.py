"""Keeping a plugin's `known_differences` true: each entry is eligible, and is still needed."""

import dataclasses
import functools
import re
from collections.abc import Sequence

from hal.config.backend import Backend
from hal.errors import suggest
from hal_conformance.case import Case, Target, Wrong, cases_of
from hal_conformance.comparison import leaves_room
from hal_conformance.node_cases import depends_on_ml_dtypes, node_cases
from hal_conformance.results import Group, Result

# ONNX doesn't say what maxima, orders and integers make of NaN.
_NAN_LEFT_OPEN = re.compile(
    r"contract\.nan_(from_log_into_(max_pool|reduce_max|arg_max)|into_\w+|beside_padding)"
)


def _why_ineligible(name: str, cases: Sequence[Case]) -> str:
    if all(case.name != name for case in cases):
        nearest = suggest(name, {case.name for case in cases})
        return "no case has that name" + f": {nearest}" * nearest.endswith("?")
    if node := next((case for case in node_cases() if case.name == name), None):
        model, feeds, expected = node.read(constant=False)
        eligible = leaves_room(model, node.operator, feeds, expected)
    else:
        eligible = bool(_NAN_LEFT_OPEN.fullmatch(name))
    return "" if eligible else "ONNX permits only one result for it"


def _reject(name: str, why: str, target: Target) -> None:
    raise Wrong(f"known_differences can't list {name!r}: {why}")


def _group_of(name: str) -> str:
    prefix = name.partition(".")[0]
    return prefix if prefix in ("contract", "options", "graphs") else "operators"


def with_ineligible_entries(backend: Backend, group: Group) -> list[Case]:
    """The group's cases, and a failing one for each ineligible entry that is meant for it."""
    cases, errors = cases_of(group, backend), []
    for name in backend.known_differences:
        if _group_of(name) == group and (why := _why_ineligible(name, cases)):
            check = functools.partial(_reject, name, why)
            errors.append(Case(f"known_differences.{name}", group, check, quick=True))
    return cases + errors


def with_stale_entries_failed(backend: Backend, results: Sequence[Result]) -> list[Result]:
    """An entry is stale when its case passes and neither form of it differs or fails."""
    ran = {result.name for result in results if result.form != "constant"}
    needed = {result.name for result in results if result.failed or result.outcome == "permitted"}
    stale = (set(backend.known_differences) & ran) - needed
    stale = {name for name in stale if not depends_on_ml_dtypes(name)}
    reason = "it passes now: remove it from known_differences"
    return [
        dataclasses.replace(result, outcome="wrong", reason=reason)
        if result.name in stale and result.outcome == "pass"
        else result
        for result in results
    ]
