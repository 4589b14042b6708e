"""What commands show: tables for people, JSON for scripts, and progress on long work."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click

from hal.errors import printable
from hal.progress import Progress

_JSON_STREAM = "hal.json_stream"


def say(message: str) -> None:
    """A remark beside the result, kept off standard output."""
    click.echo(printable(message), err=True)


def reserve_stdout(ctx: click.Context, _: object, as_json: bool) -> bool:
    """Keep standard output for `show_json`, and send all else that is printed to standard error.

    That lasts until the process ends, which is when C flushes a runtime's banner.
    """
    with contextlib.suppress(OSError):  # A stream may be closed.
        if as_json and sys.stdout and sys.stdout is sys.__stdout__ and not ctx.resilient_parsing:
            os.fstat(2)
            ctx.meta[_JSON_STREAM] = ctx.with_resource(os.fdopen(os.dup(1), "w"))
            os.dup2(2, 1)
    return as_json


def show_json(value: Any) -> None:
    stream = click.get_current_context().meta.get(_JSON_STREAM)
    click.echo(json.dumps(value, indent=2, default=str), stream)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(Text(printable(heading)), overflow="fold")
    for row in rows:
        # As Text, so that brackets in a tensor's name aren't read as markup.
        table.add_row(*(Text("" if cell is None else printable(str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 400)
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar on a terminal, and a line for each step in a log."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    bar = progress.Progress(*columns, console=console, transient=True, refresh_per_second=2)
    current = ""

    def update(step: str, done: float = 0, total: float | None = None) -> None:
        nonlocal current
        if step != current:
            current = step
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(printable(step), total=total)
            if not console.is_terminal:
                say(step)
        bar.update(bar.task_ids[0], completed=done, total=total)

    with bar if console.is_terminal else contextlib.nullcontext():
        yield update


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.1f} MB"
