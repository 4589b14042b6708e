"""`hal tune`."""

import os
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

import hal
from hal.cli.command import ContextCommand
from hal.cli.flags import FILE, json_flag
from hal.cli.terminal import progress_bar, show_json, show_table
from hal.errors import printable
from hal.tuning.arena import Attempt
from hal.tuning.budget import Budget, Metric
from hal.tuning.tournament import OUT_OF_TIME

_FOLDED = {
    "Unsupported here (--json says why)": ("unsupported", "unavailable"),
    "Not reached, as the time ran out": (OUT_OF_TIME,),
}


def _limit(name: str) -> click.Option:
    return click.Option([f"--{name.replace('_', '-')}"], type=float, help=Budget.help_for(name))


def _import_metric(_: object, __: object, name: str | None) -> Metric | None:
    if name is None:
        return None
    sys.path.append(os.getcwd())
    try:
        function = pkgutil.resolve_name(name)
    except Exception as error:  # Importing runs the user's own code.
        raise click.BadParameter(f"can't import {name}: {error}") from None
    if not callable(function):
        raise click.BadParameter(f"{name} isn't a function: expected MODULE:FUNCTION")

    def metric(position: int, outputs: Any) -> float:
        try:
            return float(function(position, outputs))
        except Exception as error:
            raise click.ClickException(printable(f"the metric {name} raised {error!r}")) from None

    return metric


def _gain(result: hal.Tuning | hal.Error) -> str:
    if isinstance(result, hal.Error):
        return f"not tuned: {' '.join(str(result).split())}"
    entry = result.entry
    incomplete = "" if entry.complete else " [incomplete search]"
    if entry.speedup == 1:
        return f"1.00x, as nothing beat the defaults of {entry.backend}{incomplete}"
    return f"{entry.speedup:.2f}x with {entry.candidate}; {entry.accuracy}{incomplete}"


def _row(attempt: Attempt) -> tuple[object, ...]:
    speed = attempt.speedup and f"{attempt.speedup:.2f}x"
    accuracy = attempt.accuracy.replace(" unseen by calibration", "").replace(" of the budget", "")
    return attempt.candidate, speed, attempt.verdict, accuracy


def _show_search(name: str, tuning: hal.Tuning) -> None:
    click.echo(printable(f"{name}: {_gain(tuning)}"))
    for note in tuning.notes:
        click.echo(printable(f"Note: {note}"))
    click.echo()
    folded = {
        label: [a for a in tuning.attempts if a.verdict.startswith(starts)]
        for label, starts in _FOLDED.items()
    }
    rows = [a for a in tuning.attempts if not any(a in group for group in folded.values())]
    show_table(
        ("Candidate", "Speed", "Verdict", "Accuracy"),
        map(_row, rows),
    )
    for label, group in folded.items():
        if group:
            click.echo(printable(f"{label}: {'; '.join(a.candidate for a in group)}"))
    click.echo()


def _as_json(result: hal.Tuning | hal.Error) -> dict[str, Any]:
    if isinstance(result, hal.Error):
        return {"error": str(result)}
    attempts = [vars(attempt) for attempt in result.attempts]
    return vars(result) | {"entry": result.entry.model_dump(), "attempts": attempts}


def _show_recording(results: Mapping[str, hal.Tuning | hal.Error]) -> None:
    tuned = {name: each for name, each in results.items() if isinstance(each, hal.Tuning)}
    for name, tuning in tuned.items():
        _show_search(name, tuning)
    for file in {tuning.file for tuning in tuned.values()}:
        click.echo(printable(f"Wrote {file}:"))
    for name, result in results.items():
        click.echo(printable(f"{name}: {_gain(result)}"))


@click.command(cls=ContextCommand, params=list(map(_limit, Budget.model_fields)))
@click.argument("model", type=FILE, metavar="MODEL|RECORDING")
@click.option(
    "--metric",
    metavar="MODULE:FUNCTION",
    callback=_import_metric,
    help="Your own score for --max-drop, from a sample's position and its outputs.",
)
@click.option(
    "--outputs", multiple=True, metavar="NAME", help="Judge this output only. It can be repeated."
)
@click.option(
    "--samples",
    type=FILE,
    help="For a MODEL: an .npz whose first axis counts samples, or a folder of .npz files.",
)
@click.option("-o", "--output", type=FILE, help="The tuned file to write or add to.")
@click.option("-b", "--backend", metavar="NAME", help="Search this backend only.")
@click.option(
    "--time-limit", type=float, help="Seconds in all.  [default: the level's, for each model]"
)
@click.option(
    "--embeddable", is_flag=True, help="Try no derived model, so `hal embed` can take it."
)
@json_flag
def tune(model: Path, samples: Path | None, as_json: bool, **settings: Any) -> None:
    """Find the quickest way to run a model on this machine, within an accuracy budget.

    It takes a MODEL with --samples, or a RECORDING from --record-dir, whose models are all tuned.
    With no budget, only results equal to fp32 within rounding qualify. With --devices gpu, the
    search runs there.
    """
    with progress_bar() as progress:
        result: Any = hal.tune(model, samples, progress=progress, **settings)
    if isinstance(result, hal.Tuning):
        if as_json:
            show_json(_as_json(result))
        else:
            _show_search(model.name, result)
            click.echo(printable(f"Wrote {result.file}: {_gain(result)}"))
        return
    if as_json:
        show_json({name: _as_json(each) for name, each in result.items()})
    else:
        _show_recording(result)
    # A model that never ran, or has inputs that can't be tuned on, is no failure beside others.
    errors = [each for each in result.values() if isinstance(each, hal.Error)]
    if len(errors) == len(result) or not all(isinstance(e, hal.InputError) for e in errors):
        sys.exit(1)
