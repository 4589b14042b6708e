"""`hal compare`."""

from __future__ import annotations

import decimal
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

import hal
from hal.cli.command import ContextCommand
from hal.cli.flags import FILE, json_flag, random_input_flags
from hal.cli.run import inputs_for
from hal.cli.terminal import progress_bar, show_json, show_table
from hal.model import Description
from hal.storage import npz

_Side = tuple[str | None, hal.Context]
_HEADINGS = ("Output", "Result", "Absolute", "Relative", "Cosine", "NaNs", "Infs", "Passes at")


def _sides(backends: Sequence[str], context: hal.Context, versus: Sequence[Path]) -> list[_Side]:
    if len(backends) > 2 or len(versus) > 1:
        raise click.UsageError("there are two sides: give -b at most twice, and --versus once")
    names: Sequence[str | None] = backends or [None]
    if versus:
        return [(names[0], context), (names[-1], hal.Context.from_file(versus[0]))]
    return [(name, context) for name in names]


def _description(model: Path, side: _Side) -> Description:
    from hal.session.plan import read_for

    description = read_for(model, side[1], side[0]).description
    if description.outputs:
        return description
    with hal.load(model, *side) as session:  # Only its runtime can read a runtime's own format.
        return session.description


def _passes_at(needs: float) -> str:
    """Rounded up, so that the number shown does pass."""
    upward = decimal.Context(prec=2, rounding=decimal.ROUND_CEILING)
    return f"{float(upward.create_decimal(repr(needs))):g}" if math.isfinite(needs) else "none"


def _rows(comparison: hal.Comparison) -> Iterator[tuple[object, ...]]:
    for name, found in comparison.outputs.items():
        result = "mismatch" if name in comparison.mismatched else "match"
        yield (
            name,
            f"{result}: {found.flaw}" if found.flaw else result,
            *(
                "" if error is None else f"{error:.2g}"
                for error in (found.absolute, found.relative)
            ),
            "" if found.cosine is None else f"{found.cosine:.6f}",
            *(f"{a}, against {e}" if a or e else 0 for e, a in (found.nans, found.infinities)),
            _passes_at(found.needs),
        )


@click.command(cls=ContextCommand)
@click.argument("model", type=FILE)
@click.argument("inputs", type=FILE, required=False)
@click.option(
    "-b",
    "--backend",
    "backends",
    multiple=True,
    metavar="NAME",
    help="Give it twice for two backends. One alone is compared with the reference.",
)
@click.option(
    "--versus",
    multiple=True,
    type=FILE,
    help="A context file for the second side. The other options are then the first side's.",
)
@click.option(
    "--expected", type=FILE, help="An .npz of the right outputs, in place of a second side."
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="As a share of each output's scale.  [default: what verification allows]",
)
@click.option(
    "--search/--no-search",
    default=None,
    help="Look for a node that diverges.  [default: if the outputs differ]",
)
@click.option(
    "--save",
    type=FILE,
    metavar="FOLDER",
    help="Write the smallest failing model and its inputs to this new or empty folder.",
)
@random_input_flags
@json_flag
def compare(
    model: Path,
    inputs: Path | None,
    backends: tuple[str, ...],
    versus: tuple[Path, ...],
    expected: Path | None,
    tolerance: float | None,
    search: bool | None,
    save: Path | None,
    seed: int,
    dimensions: dict[str, int],
    as_json: bool,
    context: hal.Context,
) -> None:
    """Run MODEL on two backends or contexts, and name the first node that diverges.

    The exit code is 1 on a mismatch.
    """
    sides = _sides(backends, context, versus)
    feeds = inputs_for(_description(model, sides[0]), inputs, seed, dimensions)
    with progress_bar() as progress:
        comparison = hal.compare(
            model,
            feeds,
            *sides,
            tolerance=tolerance,
            search=search,
            save=save,
            outputs=npz.read_arrays(expected) if expected else None,
            progress=progress,
        )
    if as_json:
        show_json(comparison.to_json())
    else:
        if comparison.outputs:
            show_table(_HEADINGS, _rows(comparison))
            click.echo()
        click.echo(str(comparison))
    if not comparison.matches:
        raise click.exceptions.Exit(1)
