"""`hal run`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import click
import numpy as np

import hal
from hal import npz
from hal.cli.flags import FILE, context_flags, json_flag, random_input_flags
from hal.cli.terminal import say, show_json, show_table
from hal.random_inputs import random_inputs
from hal.tensors import Array, TensorSpec

_PREVIEWED = 5


def inputs_for(
    specs: Sequence[TensorSpec], path: Path | None, seed: int, dimensions: Mapping[str, int]
) -> dict[str, Array]:
    if path and dimensions:
        raise click.UsageError("--dim is for random inputs: leave out it or the inputs file")
    if path:
        return npz.read_inputs(path, specs)
    arrays = random_inputs(specs, seed, dimensions)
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


@click.command()
@context_flags
@click.argument("model", type=FILE)
@click.argument("inputs", type=FILE, required=False)
@click.option("-b", "--backend", metavar="NAME", help="See `hal backends`.  [default: onnxruntime]")
@click.option("-o", "--output", type=FILE, help="The .npz file to write the outputs to.")
@random_input_flags
@json_flag
def run(
    model: Path,
    inputs: Path | None,
    backend: str | None,
    output: Path | None,
    seed: int,
    dimensions: dict[str, int],
    as_json: bool,
    context: hal.Context,
) -> None:
    """Run MODEL on INPUTS (.npz or .npy), or on seeded random ones."""
    if output:
        check_writable(output, model, inputs)
    with hal.load(model, backend, context) as session:
        results = session.run(inputs_for(session.inputs, inputs, seed, dimensions))
    if output:
        npz.write_arrays(output, results)
    arrays = dict(npz.flattened(results))
    if as_json:
        show_json(
            {
                "backend": session.backend,
                "file": output,
                "outputs": [
                    {"name": name, "dtype": array.dtype.name, "shape": array.shape}
                    for name, array in arrays.items()
                ],
                "report": {name: vars(outcome) for name, outcome in session.report.items()},
            }
        )
        return
    show_table(
        ("Option", "Value", "Status", "Set by", "Reason"),
        ((name, o.value, o.status, o.source, o.reason) for name, o in session.report.items()),
    )
    click.echo()
    show_table(
        ("Output", "Type", "Shape", "Values"),
        ((name, array.dtype, list(array.shape), _preview(array)) for name, array in arrays.items()),
    )
    if output:
        say(f"Wrote {output}")
