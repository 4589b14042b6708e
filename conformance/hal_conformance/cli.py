"""`hal conformance`. `hal --help` imports this, so the rest is imported when it is needed."""

import json
from typing import Any

import click

from hal.errors import Error, printable
from hal_conformance.results import GROUPS, runs_to_json


@click.command("conformance")
@click.argument("names", nargs=-1, metavar="NAME...", required=True)
@click.option("--group", "groups", type=click.Choice(GROUPS), multiple=True, default=GROUPS)
@click.option("-k", "patterns", multiple=True, metavar="PATTERN")
@click.option("--quick", is_flag=True)
@click.option("--verify/--no-verify", default=True)
@click.option("--jobs", type=click.IntRange(1, 1024))
@click.option("--timeout", type=click.FloatRange(1, 86400), default=60.0)
@click.option("--json", "as_json", is_flag=True)
def command(names: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Hold backends to the conformance suite."""
    from hal_conformance import suite, terminal

    try:
        with terminal.progress_bar() as progress:
            runs = [suite.run(name, progress=progress, **settings) for name in names]
    except Error as error:
        raise click.ClickException(printable(str(error))) from None
    if as_json:
        click.echo(json.dumps(runs_to_json(runs), indent=1))
    else:
        for run in runs:
            terminal.print_summary(run)
    raise SystemExit(int(any(run.failures for run in runs)))
