"""The suite, set up for one backend."""

import contextlib
import dataclasses
import fnmatch
import functools
import json
import re
import shlex
import time
from collections.abc import Collection, Sequence
from pathlib import Path

import onnx

import hal
from hal.config import registry
from hal.config.backend import Backend
from hal.config.command_line import flags
from hal.errors import printable
from hal.progress import Progress, silent
from hal.runtime.catalogue import examine
from hal.runtime.connect import locate
from hal.system import cpu
from hal_conformance import recorder
from hal_conformance.case import Case
from hal_conformance.known_differences import with_ineligible_entries, with_stale_entries_failed
from hal_conformance.pool import Pool
from hal_conformance.results import DEFAULT_TIMEOUT, GROUPS, Result, Run


def _names(case: Case) -> tuple[str, ...]:
    """A case's name also selects the complaint about its entry in `known_differences`."""
    return case.id, case.name.removeprefix("known_differences.")


def _matching(cases: Sequence[Case], pattern: str) -> list[Case]:
    if exact := [case for case in cases if pattern in _names(case)]:
        return exact
    wildcard = pattern.lower() if "*" in pattern else f"*{pattern.lower()}*"
    return [case for case in cases if fnmatch.fnmatchcase(case.id.lower(), wildcard)]


def select(
    backend: Backend, groups: Sequence[str], patterns: Sequence[str], quick: bool
) -> list[Case]:
    """A pattern is a case's whole name, else any part of one, or a name with `*` in it."""
    if unknown := set(groups) - set(GROUPS):
        raise ValueError(f"unknown groups {sorted(unknown)}: choose from {GROUPS}")
    cases = [c for g in GROUPS if g in groups for c in with_ineligible_entries(backend, g)]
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
        failed: Collection[str] | None = None,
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
        version = examine(plugin, locate(plugin, python)).version or ""
        if fallback := base.get("fallback"):
            version += f" with {fallback}"  # So that no table takes this for the backend's own.
        self.backend, self._base = plugin.backend, base
        self.new_pool = functools.partial(Pool, plugin.name, verify, timeout, base)
        self.cases = select(plugin.backend, groups, patterns, quick)
        every, removed = select(plugin.backend, groups, (), False), set[str]()
        all_groups = set(groups) == set(GROUPS)
        if failed is not None:
            # Both forms, or an entry of known_differences for the other would look stale.
            names = {name.removesuffix(":constant") for name in failed}
            self.cases = [case for case in self.cases if names & {case.name, *_names(case)}]
            removed = set(failed) - {case.id for case in every} if all_groups else removed
        self.blank = Run(
            backend=plugin.name,
            version=version,
            onnx=onnx.__version__,
            verify=verify,
            whole=all_groups and len(self.cases) == len(every),
            seconds=0,
            results=(),
            flags=shlex.join(flags(context or hal.Context(), plugin.name)),
            sizes={group: sum(case.group == group for case in every) for group in groups},
            removed=tuple(sorted(removed)),
        )
        """What `run` gives, without its results."""

    def run(
        self, jobs: int | None = None, progress: Progress = silent, dump: Path | None = None
    ) -> Run:
        start, name = time.monotonic(), self.backend.name
        results: list[Result] = []
        failed = 0
        with contextlib.closing(self.new_pool(jobs or cpu.plan(hal.Context()).threads)) as pool:
            for result in pool.run_all(self.cases):
                results.append(result)
                failed += result.failed
                progress(f"{name}: {result.group}, {failed} failed", len(results), len(self.cases))
            results = with_stale_entries_failed(self.backend, results)
            if dump:
                results = self._dumped(results, pool, dump.absolute() / name, progress)
        seconds = round(time.monotonic() - start, 1)
        return dataclasses.replace(self.blank, seconds=seconds, results=tuple(results))

    def _dumped(
        self, results: Sequence[Result], pool: Pool, root: Path, progress: Progress
    ) -> list[Result]:
        """Save each failure in a folder, and give it the command that shows it."""
        failures = {result.id: result for result in results if result.failed}
        places = [(c, root / re.sub(r"[^\w.-]", ".", c.id)) for c in self.cases if c.id in failures]
        for _, folder in places:
            folder.mkdir(parents=True, exist_ok=True)
            for name in recorder.FILES:
                (folder / name).unlink(missing_ok=True)
        commands = zip(places, pool.record_all(places), strict=True)
        for done, ((case, folder), command) in enumerate(commands, 1):
            progress(f"{self.backend.name}: saving the failures", done, len(places))
            (folder / recorder.STATE).unlink(missing_ok=True)
            command = command or self._rerun(case, folder)
            failure = failures[case.id] = dataclasses.replace(failures[case.id], command=command)
            comment = "".join(f"# {line}\n" for line in str(failure).splitlines())
            (folder / "reproduce.sh").write_text(f"{comment}{command}\n", encoding="utf-8")
        return [failures.get(result.id, result) for result in results]

    def _rerun(self, case: Case, folder: Path) -> str:
        """For a failure that no comparison of one request shows."""
        arguments = ["hal", "conformance", self.backend.name, "-k", case.name]
        if self._base:
            (folder / "context.json").write_text(json.dumps(self._base, default=str))
            arguments += ["--context", str(folder / "context.json")]
        return printable(shlex.join(arguments))
