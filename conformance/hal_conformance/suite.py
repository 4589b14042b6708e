"""The suite, set up for one backend."""

import contextlib
import dataclasses
import fnmatch
import functools
import time
from collections.abc import Sequence

import onnx

import hal
from hal.config import registry
from hal.config.backend import Backend
from hal.progress import Progress, silent
from hal.runtime.catalogue import examine
from hal.runtime.connect import locate
from hal.system import cpu
from hal_conformance.case import Case, cases_of
from hal_conformance.node_cases import depends_on_ml_dtypes
from hal_conformance.pool import Pool
from hal_conformance.results import DEFAULT_TIMEOUT, GROUPS, Result, Run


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


class Suite:
    """The arguments are those of `hal conformance`. It raises if the backend is unavailable."""

    def __init__(
        self,
        backend: str,
        *,
        groups: Sequence[str] = GROUPS,
        patterns: Sequence[str] = (),
        quick: bool = False,
        verify: bool = True,
        timeout: float = DEFAULT_TIMEOUT,
        context: hal.Context | None = None,
    ) -> None:
        base = (context or hal.Context()).given()
        if others := sorted(set(base) - {"devices", "vendor", "fallback", "options"}):
            raise hal.ContextError(
                f"the cases set {', '.join(others)} themselves: give only devices, vendor, "
                "fallback and options"
            )
        plugin = registry.plugin(backend)
        python = base.get("options", {}).get(plugin.name, {}).get("python")
        self._version = examine(plugin, locate(plugin, python)).version or ""
        if fallback := base.get("fallback"):
            # So that no table takes this for the backend's own.
            self._version += f" with {fallback}"
        self._backend = plugin.backend
        self._whole = set(groups) == set(GROUPS) and not (patterns or quick)
        self._verify = verify
        self.new_pool = functools.partial(Pool, plugin.name, verify, timeout, base)
        self.cases = select(plugin.backend, groups, patterns, quick)

    def run(self, jobs: int | None = None, progress: Progress = silent) -> Run:
        start, name = time.monotonic(), self._backend.name
        results: list[Result] = []
        failed = 0
        with contextlib.closing(self.new_pool()) as pool:
            for result in pool.run_all(self.cases, jobs or cpu.plan(hal.Context()).threads):
                results.append(result)
                failed += result.failed
                progress(f"{name}: {result.group}, {failed} failed", len(results), len(self.cases))
        return Run(
            backend=name,
            version=self._version,
            onnx=onnx.__version__,
            verify=self._verify,
            whole=self._whole,
            seconds=round(time.monotonic() - start, 1),
            results=self.with_stale_entries_failed(results),
        )

    def with_stale_entries_failed(self, results: Sequence[Result]) -> tuple[Result, ...]:
        """A known difference is stale when its case passes and neither form of it differs."""
        ran = {result.name for result in results if result.form != "constant"}
        needed = {result.name for result in results if result.outcome == "permitted"}
        stale = (set(self._backend.known_differences) & ran) - needed
        stale = {name for name in stale if not depends_on_ml_dtypes(name)}
        reason = "it passes now: remove it from known_differences"
        return tuple(
            dataclasses.replace(result, outcome="wrong", reason=reason)
            if result.name in stale and result.outcome == "pass"
            else result
            for result in results
        )
