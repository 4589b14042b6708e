"""`hal conformance`. `hal --help` imports this, so the rest is imported when it is needed."""

import importlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

import hal
from hal.cli.flags import json_flag
from hal.cli.terminal import progress_bar, say, show_json, show_table
from hal.errors import printable
from hal_conformance.results import DEFAULT_TIMEOUT, GROUPS, OUTCOMES, Run, read_runs, runs_to_json

_FEW = 10
_IN = click.Path(exists=True, dir_okay=False, path_type=Path)
_OUT = click.Path(dir_okay=False, writable=True, path_type=Path)
_RENDERERS = {"junit": "junit", "html": "scoreboard", "markdown": "markdown"}


def _print_causes(run: Run) -> None:
    """One failure in full for each cause, and the names of those like it."""
    for first, *alike in run.causes.values():
        click.echo(str(first))
        if first.command:
            click.echo(printable(f"    To reproduce: {first.command}"))
        if alike:
            names = ", ".join(result.id for result in alike[:_FEW])
            rest = f" and {len(alike) - _FEW} others" if len(alike) > _FEW else ""
            click.secho(
                printable(f"    {len(alike)} more with this cause: {names}{rest}"), bold=True
            )


def _print_summary(run: Run) -> None:
    _print_causes(run)
    for result in run.results:
        if result.reason and not result.failed and len(run.results) <= _FEW:
            click.echo(str(result))
    verification = "off and on" if run.verify else "off"
    click.echo(printable(f"\n{run.backend} {run.version}, verification {verification}"))
    show_table(["", *OUTCOMES], [(label, *row.values()) for label, row in run.breakdown().items()])
    if run.has_node_cases:
        click.echo(f"Node cases that pass in at least one form: {run.pass_in_either_form}")
    if failures := run.failures:
        rerun = printable(f"hal conformance {run.backend} -k {failures[0].id}")
        click.secho(f"{run.verdict}. To rerun one: {rerun}", fg="red")
    else:
        click.secho(f"No failures, in {run.seconds:.0f} s.", fg="green")


def _as_json(runs: list[Run]) -> str:
    return json.dumps(runs_to_json(runs), indent=1) + "\n"


def _saved(paths: Sequence[Path]) -> list[Run]:
    runs = []
    for path in paths:
        try:
            runs += read_runs(path)
        except (ValueError, RecursionError):
            raise hal.Error(f"{path} doesn't hold results from --save or --json") from None
    return runs


def _merged(runs: Sequence[Run]) -> list[Run]:
    latest: dict[str, Run] = {}
    for run in runs:
        earlier = latest.get(run.backend)
        if earlier and earlier.setup != run.setup and not run.whole:
            raise hal.Error(f"can't merge a partial run of {run.setup} into one of {earlier.setup}")
        latest[run.backend] = earlier.updated(run) if earlier else run
    return list(latest.values())


def _failures(path: Path, names: Sequence[str]) -> dict[str, Run]:
    """The earlier run of each backend that is named, or of all."""
    earlier = {run.backend: run for run in _saved([path])}
    if missing := [name for name in names if name.lower() not in earlier]:
        raise click.UsageError(printable(f"{path} has no results of {missing[0]}"))
    return {name.lower(): earlier[name.lower()] for name in names} or earlier


def _run(
    names: Sequence[str],
    saved: Sequence[Run],
    failed: Path | None,
    dump: Path | None,
    jobs: int | None,
    context: Path | None,
    fallback: str | None,
    **choice: Any,
) -> list[Run]:
    from hal_conformance.suite import Suite

    base = hal.Context.from_file(context) if context else hal.Context()
    base = base.replace(fallback=fallback) if fallback else base
    earlier = _failures(failed, names) if failed else {}
    ids = {name: [result.id for result in run.failures] for name, run in earlier.items()}
    with progress_bar() as progress:
        progress("Finding the cases")
        # All of them first, so that a misspelt last name doesn't wait for the others to finish.
        suites = [
            Suite(name, context=base, failed=ids.get(name), **choice) for name in earlier or names
        ]
        for suite in suites:
            before = earlier.get(suite.blank.backend)
            if before and before.flags != suite.blank.flags:
                say(f"Warning: {failed} is of a run with other options: {before.flags or 'none'}")
        _merged([*saved, *(suite.blank for suite in suites)])  # To refuse before the work.
        if not (failed or any(suite.cases for suite in suites)):
            wanted = " or ".join(map(repr, choice["patterns"]))
            raise click.UsageError(f"no case matches {printable(wanted) or 'these options'}")
        return [suite.run(jobs, progress, dump) for suite in suites]


def _write(runs: list[Run], outputs: Mapping[str, Path]) -> None:
    from hal.storage import files

    for kind, path in outputs.items():
        render = _as_json
        if kind in _RENDERERS:
            render = importlib.import_module(f"hal_conformance.reports.{_RENDERERS[kind]}").render
        with files.replacing(path) as file:
            file.write(render(runs).encode())


@click.command("conformance")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option(
    "--group",
    "groups",
    type=click.Choice(GROUPS),
    multiple=True,
    default=GROUPS,
    help="Run only this group. May be repeated.",
)
@click.option(
    "-k",
    "patterns",
    multiple=True,
    metavar="PATTERN",
    help="Run the case of this name, else those whose names contain it. May be repeated.",
)
@click.option("--failed", type=_IN, help="Run only the cases that failed in these saved results.")
@click.option("--quick", is_flag=True, help="Run a small fixed subset.")
@click.option(
    "--verify/--no-verify",
    default=True,
    help="Every model is judged with verification off. By default, then again with it on.",
)
@click.option(
    "--jobs", type=click.IntRange(1, 256), help="Cases at once. By default, one for each core."
)
@click.option(
    "--timeout",
    type=click.IntRange(1, 86400),
    default=DEFAULT_TIMEOUT,
    show_default=True,
    help="Seconds after which a case has hung.",
)
@click.option("--context", type=_IN, help="A context file with the devices and options to test.")
@click.option(
    "--fallback",
    metavar="NAME",
    help="Split models with this backend. Each node case that either passes alone must then pass.",
)
@click.option(
    "--from",
    "saved",
    type=_IN,
    multiple=True,
    help="Report saved results, merged case by case with later ones. May be repeated.",
)
@click.option(
    "--dump",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    metavar="FOLDER",
    help="Save each failing case there, with the command that reproduces it.",
)
@json_flag
@click.option("--save", type=_OUT, help="Write that JSON to a file.")
@click.option("--junit", type=_OUT, help="Write JUnit XML.")
@click.option("--html", type=_OUT, help="Write the scoreboard.")
@click.option("--markdown", type=_OUT, help="Write the table of operator support.")
def command(names: Sequence[str], saved: Sequence[Path], as_json: bool, **options: Any) -> None:
    """Hold backends to the conformance suite.

    It fails if any case is wrong, crashes or hangs. A clean refusal is no failure and no pass.
    """
    runs_cases = bool(names or options["failed"])
    if not (runs_cases or saved):
        raise click.UsageError("name a backend, or give saved results with --from")
    if options["dump"] and not runs_cases:
        raise click.UsageError("--dump needs cases to run: name a backend, or give --failed")
    if options["dump"]:
        options["dump"].mkdir(parents=True, exist_ok=True)
    outputs = {kind: path for kind in ("save", *_RENDERERS) if (path := options.pop(kind))}
    for path in outputs.values():
        if not (path.parent.is_dir() and (path.exists() or os.access(path.parent, os.W_OK))):
            raise click.UsageError(printable(f"can't write {path}: make its folder first"))
    runs = _merged(_saved(saved))
    if runs_cases:
        runs = _merged([*runs, *_run(names, runs, **options)])
    _write(runs, outputs)
    if as_json:
        show_json(runs_to_json(runs))
    else:
        for run in runs:
            _print_summary(run)
    raise SystemExit(int(any(run.failures for run in runs)))
