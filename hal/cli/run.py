"""`hal run`."""

from __future__ import annotations

import collections
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

import hal
from hal.cli.command import ContextCommand
from hal.cli.flags import FILE, backend_flag, json_flag, random_input_flags
from hal.cli.terminal import progress_bar, say, show_json, show_table
from hal.model import Description
from hal.session.inputs import select_inputs
from hal.storage import npz
from hal.tensors import Array, Feeds
from hal.tools.folders.executor import Setup
from hal.tools.random_inputs import random_inputs

if TYPE_CHECKING:
    from hal.tools.folders.tally import Failure, FolderRun

_PREVIEWED = 5
_REASONS_SHOWN = 3
_SECONDS_BETWEEN_LOG_LINES = 10


def inputs_for(
    model: Description, path: Path | None, seed: int, dimensions: Mapping[str, int]
) -> Feeds:
    if path and dimensions:
        raise click.UsageError("--dim is for random inputs: leave out it or the inputs file")
    if path:
        stored = npz.read_inputs(path, model.inputs)
        feeds, note = select_inputs(stored, model.inputs, model.overridable)
        if note:
            say(note)
        return feeds
    arrays = random_inputs(model.inputs, seed, dimensions)
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
    say(f"No inputs were given, so these are random, with seed {seed}: {shapes}")
    return arrays


def check_writable(output: Path, *sources: Path | None) -> None:
    """Before the work, so that neither it nor a source is lost."""
    if output.is_dir():
        raise click.UsageError(f"{output} is a folder: name a file to write")
    if not output.absolute().parent.is_dir():
        raise click.UsageError(f"can't write {output}: there is no folder {output.parent}")
    for source in sources:
        if source and source.exists() and output.exists() and output.samefile(source):
            raise click.UsageError(f"writing {output} would overwrite {source}: name another file")


def _preview(array: Array) -> str:
    head = array.reshape(-1)[:_PREVIEWED]
    shown = (f"{value:.4g}" if isinstance(value, np.floating) else str(value) for value in head)
    return " ".join(shown) + (" ..." if array.size > head.size else "")


def _setup_as_json(setup: Setup) -> dict[str, Any]:
    placement = {"placement": list(map(vars, setup.placement))} if setup.placement else {}
    report = {name: vars(outcome) for name, outcome in setup.report.items()}
    return {"backend": setup.backend, "report": report, **placement}


def _reasons(nodes: Sequence[hal.Placement]) -> str:
    counts = collections.Counter((node.op_type, node.reason) for node in nodes if node.reason)
    shown = [f"{n} {op_type}: {why}" for (op_type, why), n in counts.most_common(_REASONS_SHOWN)]
    more = [f"and {len(counts) - len(shown)} more: see --json"] if len(counts) > len(shown) else []
    return "; ".join(shown + more)


def _show_setup(setup: Setup) -> None:
    show_table(
        ("Option", "Value", "Status", "Set by", "Reason"),
        ((name, o.value, o.status, o.source, o.reason) for name, o in setup.report.items()),
    )
    click.echo()
    places = collections.defaultdict(list)
    for node in setup.placement:
        places[node.backend, node.device].append(node)
    if places:
        show_table(
            ("Backend", "Device", "Nodes", "Why"),
            ((*place, len(nodes), _reasons(nodes)) for place, nodes in places.items()),
        )
        click.echo()


def _show_outputs(setup: Setup, results: Feeds, output: Path | None, as_json: bool) -> None:
    arrays = list(npz.flattened(results))
    if as_json:
        outputs = [{"name": name, "dtype": a.dtype.name, "shape": a.shape} for name, a in arrays]
        show_json({"file": output, "outputs": outputs, **_setup_as_json(setup)})
        return
    _show_setup(setup)
    show_table(
        ("Output", "Type", "Shape", "Values"),
        ((name, array.dtype, list(array.shape), _preview(array)) for name, array in arrays),
    )
    if output:
        say(f"Wrote {output}")


def _show_folder(done: FolderRun, output: Path, as_json: bool, stopped: str | None) -> None:
    if as_json:
        setups = {place: _setup_as_json(setup) for place, setup in done.setups.items()}
        failures = list(map(vars, done.failures))
        details = {"failures": failures, "setups": setups, "folder": output, "stopped": stopped}
        show_json(vars(done) | details)
    elif not stopped:
        alike = collections.defaultdict(list)
        for place, setup in done.setups.items():
            alike[repr(setup)].append(place)
        for places in alike.values():
            if places != ["here"]:
                say(f"On {', '.join(places)}:")
            _show_setup(done.setups[places[0]])
        show_table(
            ("Inputs", "Written", "Kept", "Failed", "Other files"),
            [(done.inputs, done.written, done.kept, done.failed, done.ignored)],
        )
    if done.leftovers:
        say(f"Warning: {output} also holds {done.leftovers} of an earlier run's outputs")


def _run_folder(inputs: Path, output: Path, keep_going: bool, as_json: bool, **load: Any) -> None:
    from hal.tools.folders.job import Coordinator

    next_line = time.monotonic() + _SECONDS_BETWEEN_LOG_LINES

    def progress(step: str, done: float = 0, total: float | None = None) -> None:
        nonlocal next_line
        bar(step, done, total)
        if total and time.monotonic() > next_line and not sys.stderr.isatty():
            next_line = time.monotonic() + _SECONDS_BETWEEN_LOG_LINES
            say(f"{done:,} of {total:,} files")

    job = None
    try:
        with progress_bar() as bar:
            job = Coordinator(inputs, output, keep_going, progress, _tell_of)
            job.run(**load)
    except hal.Error as error:
        if job:
            _show_folder(job.result, output, as_json, str(error))
        raise
    except KeyboardInterrupt:
        say("Interrupted: the same command resumes the job")
        raise
    _show_folder(job.result, output, as_json, None)
    if job.result.failed:
        raise click.ClickException(f"{job.result.failed:,} of {job.result.inputs:,} inputs failed")


def _tell_of(failure: Failure) -> None:
    name = failure.input.replace("\n", "\\n")
    say(f"{name or '.'}: {failure.message}")


@click.command(cls=ContextCommand)
@click.argument("model", type=FILE)
@click.argument("inputs", type=FILE, required=False)
@backend_flag
@click.option(
    "-o", "--output", type=FILE, help="The .npz file to write or, for a folder, the folder."
)
@click.option("--tag", metavar="TEXT", help="What logs, dumps and traces call this run.")
@click.option("--scheduler", metavar="ADDRESS", help="Run the folder on this Dask cluster.")
@click.option(
    "--keep-going", is_flag=True, help="Try every file of the folder, even if all fail alike."
)
@random_input_flags
@json_flag
def run(
    model: Path,
    inputs: Path | None,
    backend: str | None,
    output: Path | None,
    tag: str | None,
    scheduler: str | None,
    keep_going: bool,
    seed: int,
    dimensions: dict[str, int],
    as_json: bool,
    context: hal.Context,
) -> None:
    """Run MODEL on INPUTS (.npz, .npy or a folder of them), or on seeded random ones.

    A folder's outputs that are still right are kept, so the same command resumes.
    """
    options = None if tag is None else hal.RunOptions(tag=tag)
    if inputs and not inputs.exists():
        raise hal.InputError(f"can't read {inputs}: No such file or directory")
    if inputs and seed:
        raise click.UsageError("--seed is for random inputs: leave out it or the inputs")
    if inputs and inputs.is_dir():
        if dimensions:
            raise click.UsageError("--dim is for random inputs: leave out it or the folder")
        if not output:
            raise click.UsageError(f"{inputs} is a folder: name one for the outputs with -o")
        load = {"model": model, "backend": backend, "context": context, "options": options}
        _run_folder(inputs, output, keep_going, as_json, scheduler=scheduler, **load)
        return
    if scheduler is not None or keep_going:
        raise click.UsageError("--scheduler and --keep-going are for a folder of inputs")
    if output:
        check_writable(output, model, inputs)
    with hal.load(model, backend, context) as session:
        results = session.run(
            inputs_for(session.description, inputs, seed, dimensions), options=options
        )
    if output:
        npz.write_arrays(output, results)
    _show_outputs(Setup.of(session), results, output, as_json)
