"""Progress and the summary, for people."""

import contextlib
from collections.abc import Iterator

import rich.progress
from rich.console import Console
from rich.table import Table

from hal.errors import printable
from hal.progress import Progress
from hal_conformance.results import OUTCOMES, Run

_LINES_IN_A_LOG = 10
_FEW = 10


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar on a terminal, and a few plain lines anywhere else."""
    console = Console(stderr=True, markup=False, highlight=False)
    columns = (*rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn())
    with rich.progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)

        def report(step: str, done: float = 0, total: float | None = None) -> None:
            bar.update(task, description=step, completed=done, total=total)
            every = max(100, (total or 0) // _LINES_IN_A_LOG)
            if total and not console.is_terminal and done % every == 0:
                console.print(f"{step} ({done:g} of {total:g})")

        yield report


def print_summary(run: Run) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for result in run.results:
        if result.failed or (result.reason and len(run.results) <= _FEW):
            console.print(str(result), soft_wrap=True)
    verification = "off and on" if run.verify else "off"
    console.print(printable(f"\n{run.backend} {run.version}, verification {verification}"))
    table = Table("", box=None)
    for outcome in OUTCOMES:
        table.add_column(outcome, justify="right")
    for label, counts in run.breakdown().items():
        table.add_row(label, *map(str, counts.values()))
    console.print(table)
    if any(result.form for result in run.results):
        console.print(f"Node cases that pass in at least one form: {run.pass_in_either_form}")
    if failures := run.failures:
        rerun = printable(f"hal conformance {run.backend} -k {failures[0].id}")
        console.print(f"{len(failures)} failed. To rerun one: {rerun}", style="red", soft_wrap=True)
    else:
        console.print(f"No failures, in {run.seconds:.0f} s.", style="green")
