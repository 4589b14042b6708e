"""`hal profile`."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

import hal
from hal.cli.command import ContextCommand
from hal.cli.flags import FILE, backend_flag, json_flag, random_input_flags
from hal.cli.run import check_writable, inputs_for
from hal.cli.terminal import progress_bar, say, show_json, show_table
from hal.session.profile import Profile, Total

Row = tuple[object, ...]
_LONGEST = 80
_FIGURES = ("Backend", "Device", "Calls", "ms", "Share")


def _time(seconds: float, profile: Profile) -> Row:
    return f"{seconds * 1000:.3f}", f"{seconds / profile.seconds:.1%}"


def _figures(total: Total, profile: Profile) -> Row:
    return total.backend, total.device, f"{total.calls:g}", *_time(total.seconds, profile)


def _name(total: Total) -> str:
    if total.kind == "piece":
        return f"({total.name}, as a whole)"
    # A converter joins the names of all the nodes that it fused, to hundreds of characters.
    return total.name if len(total.name) <= _LONGEST else f"{total.name[: _LONGEST - 3]}..."


def _operators(profile: Profile) -> Iterator[Row]:
    for total in profile.operators:
        yield _name(total), *_figures(total, profile)
    if any(total.kind == "operator" for total in profile.operators):
        yield (
            "(runtime and worker, outside nodes)",
            "",
            "",
            "",
            *_time(profile.outside_nodes, profile),
        )
    yield "(hal, outside the runtime)", "", "", "", *_time(profile.outside_pieces, profile)
    yield "(the whole run)", "", "", "", *_time(profile.seconds, profile)


def _nodes(profile: Profile, shown: Sequence[Total], rest: Sequence[Total]) -> Iterator[Row]:
    for total in shown:
        yield _name(total), total.op_type, *_figures(total, profile)
    if rest:
        seconds = sum(total.seconds for total in rest)
        yield f"({len(rest)} more)", "", "", "", "", *_time(seconds, profile)


def _show(profile: Profile, top: int) -> None:
    pieces, nodes = profile.pieces, profile.nodes
    if len(pieces) > 1:
        show_table(("Piece", *_FIGURES), ((p.name, *_figures(p, profile)) for p in pieces))
        click.echo()
    if any(total.kind == "node" for total in nodes):
        top = top or len(nodes)
        show_table(("Node", "Operator", *_FIGURES), _nodes(profile, nodes[:top], nodes[top:]))
        click.echo()
    show_table(("Operator", *_FIGURES), _operators(profile))


@click.command(cls=ContextCommand)
@click.argument("model", type=FILE)
@click.argument("inputs", type=FILE, required=False)
@backend_flag
@click.option(
    "--runs", type=click.IntRange(1), default=10, show_default=True, help="Runs to average."
)
@click.option(
    "--warm-up", type=click.IntRange(0), default=2, show_default=True, help="Runs to leave out."
)
@click.option(
    "--top", type=click.IntRange(0), default=20, show_default=True, help="Nodes to list. 0 is all."
)
@click.option("--trace", type=FILE, help="Also write a Chrome trace to this file.")
@click.option("--tag", help="What the trace calls each run.")
@random_input_flags
@json_flag
def profile(
    model: Path,
    inputs: Path | None,
    backend: str | None,
    runs: int,
    warm_up: int,
    top: int,
    trace: Path | None,
    tag: str | None,
    seed: int,
    dimensions: dict[str, int],
    as_json: bool,
    context: hal.Context,
) -> None:
    """Show the time that each node and operator type of MODEL takes."""
    if context.given().get("profiling") is False:
        raise click.UsageError("profiling is turned off, and this command needs it")
    if trace:
        check_writable(trace, model, inputs)
    options = hal.RunOptions(tag=tag) if tag else None
    with hal.load(model, backend, context.replace(profiling=True)) as session:
        feeds = inputs_for(session.description, inputs, seed, dimensions)
        with progress_bar() as progress:
            for number in range(warm_up + runs):
                progress("Running", number, warm_up + runs)
                if number == warm_up + runs - 1:
                    before_last = max((run.start for run in session.profile().runs), default=-1)
                session.run(feeds, options=options)
        recorded = session.profile()
    groups = sum(run.start > before_last for run in recorded.runs)
    runs = min(runs, len(recorded.runs) // groups)
    # Counted from the end, since a session forgets its oldest runs when it has many.
    measured = dataclasses.replace(recorded, runs=recorded.runs[-runs * groups :], groups=groups)
    how = session.report["profiling"].reason
    summed = f", each the sum of {groups} groups of rows" if groups > 1 else ""
    say(f"The mean of {runs} runs{summed}{f' ({how})' if how else ''}")
    if trace:
        measured.save_trace(trace)
        say(f"Wrote {trace}")
    if as_json:
        show_json(measured.to_json() | {"backend": session.backend, "trace": trace})
    else:
        _show(measured, top)
