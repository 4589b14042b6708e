"""One run of the suite on one backend."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence

import onnx

import hal
from hal import cpu, registry
from hal.backend import Backend
from hal.progress import Progress, silent
from hal.runtime.catalogue import examine
from hal.runtime.locate import locate
from hal_conformance.catalogue import select
from hal_conformance.pool import Pool, Settings
from hal_conformance.results import GROUPS, Result, Run


class NoCasesError(hal.Error):
    """Nothing matches what was asked for."""


def _fail_stale_entries(results: Sequence[Result], backend: Backend) -> list[Result]:
    """An entry of `known_differences` is stale when its case passes and no form of it differs."""
    ran = {result.name for result in results if result.form == "shipped"}
    needed = {result.name for result in results if result.outcome == "permitted"}
    stale = (set(backend.known_differences) & ran) - needed
    reason = "it passes now: remove it from known_differences"
    return [
        dataclasses.replace(result, outcome="wrong", reason=reason)
        if result.name in stale and result.outcome == "pass"
        else result
        for result in results
    ]


def run(
    backend: str,
    *,
    groups: Sequence[str] = GROUPS,
    patterns: Sequence[str] = (),
    quick: bool = False,
    verify: bool = True,
    jobs: int | None = None,
    timeout: float = 60,
    context: hal.Context | None = None,
    progress: Progress = silent,
) -> Run:
    """Run the suite. The arguments are those of `hal conformance`."""
    start = time.monotonic()
    base = (context or hal.Context()).given()
    if others := sorted(set(base) - {"devices", "options"}):
        raise hal.ContextError(
            f"the cases set {', '.join(others)} themselves: give only devices and options"
        )
    plugin = registry.plugin(backend)
    described = plugin.backend
    name = described.name
    progress(f"{name}: finding the cases")
    info = examine(plugin, locate(plugin, base.get("options", {}).get(name, {}).get("python")))
    groups = [group for group in GROUPS if group in groups]
    cases = select(described, groups, patterns, quick)
    if not cases:
        raise NoCasesError(f"no case matches {' or '.join(map(repr, patterns or groups))}")
    results: list[Result] = []
    failures = 0
    jobs = jobs or cpu.plan(hal.Context()).threads
    pool = Pool(Settings(name, verify, timeout, base))
    with contextlib.closing(pool.results(cases, jobs)) as arriving:
        for result in arriving:
            results.append(result)
            failures += result.failed
            progress(f"{name}: {result.group}, {failures} failed", len(results), len(cases))
    return Run(
        backend=name,
        version=info.version or "",
        onnx=onnx.__version__,
        verify=verify,
        whole=len(groups) == len(GROUPS) and not (patterns or quick),
        seconds=round(time.monotonic() - start, 1),
        results=tuple(_fail_stale_entries(results, described)),
    )
