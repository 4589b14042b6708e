"""`hal tune`."""

from pathlib import Path

import click

import hal
from hal.cli.command import ContextCommand
from hal.cli.flags import FILE, json_flag
from hal.cli.terminal import progress_bar, show_json, show_table
from hal.tuning.budget import Budget


def _limit(name: str) -> click.Option:
    return click.Option([f"--{name.replace('_', '-')}"], type=float, help=Budget.help_for(name))


@click.command(
    cls=ContextCommand, params=list(map(_limit, ("min_agreement", "min_cosine", "max_error")))
)
@click.argument("model", type=FILE)
@click.option(
    "--samples",
    type=FILE,
    required=True,
    help="An .npz whose first axis counts samples, or a folder of .npz files.",
)
@click.option("-o", "--output", type=FILE, help="The tuned file to write or add to.")
@click.option("-b", "--backend", metavar="NAME", help="Search this backend only.")
@click.option("--time-limit", type=float, help="In seconds.  [default: as the level has it]")
@click.option(
    "--embeddable", is_flag=True, help="Try no derived model, so `hal embed` can take it."
)
@json_flag
def tune(
    model: Path,
    samples: Path,
    output: Path | None,
    backend: str | None,
    time_limit: float | None,
    min_agreement: float | None,
    min_cosine: float | None,
    max_error: float | None,
    embeddable: bool,
    as_json: bool,
    context: hal.Context,
) -> None:
    """Find the quickest way to run MODEL on this machine, within an accuracy budget.

    With no budget, only results equal to fp32 within rounding qualify. With --devices gpu, the
    search runs there.
    """
    with progress_bar() as progress:
        tuning = hal.tune(
            model,
            samples,
            output,
            backend=backend,
            context=context,
            min_agreement=min_agreement,
            min_cosine=min_cosine,
            max_error=max_error,
            time_limit=time_limit,
            embeddable=embeddable,
            progress=progress,
        )
    entry = tuning.entry
    if as_json:
        attempts = [vars(attempt) for attempt in tuning.attempts]
        show_json({"file": tuning.file, "entry": entry.model_dump(), "attempts": attempts})
        return
    show_table(
        ("Candidate", "Speed", "Accuracy", "Verdict"),
        (
            (a.candidate, a.speedup and f"{a.speedup:.2f}x", a.accuracy, a.verdict)
            for a in tuning.attempts
        ),
    )
    click.echo(f"\nWrote {tuning.file}: {entry.candidate}, {entry.speedup:.2f}x; {entry.accuracy}")
