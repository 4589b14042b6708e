"""The summary, for people."""

import click

from hal.cli.terminal import show_table
from hal.errors import printable
from hal_conformance.results import OUTCOMES, Run

_FEW = 10


def print_summary(run: Run) -> None:
    for result in run.results:
        if result.failed or (result.reason and len(run.results) <= _FEW):
            click.echo(str(result))
    verification = "off and on" if run.verify else "off"
    click.echo(printable(f"\n{run.backend} {run.version}, verification {verification}"))
    show_table(["", *OUTCOMES], [(label, *row.values()) for label, row in run.breakdown().items()])
    if any(result.form for result in run.results):
        click.echo(f"Node cases that pass in at least one form: {run.pass_in_either_form}")
    if failures := run.failures:
        rerun = printable(f"hal conformance {run.backend} -k {failures[0].id}")
        click.secho(f"{len(failures)} failed. To rerun one: {rerun}", fg="red")
    else:
        click.secho(f"No failures, in {run.seconds:.0f} s.", fg="green")
