"""`hal embed`."""

from pathlib import Path

import click

from hal.cli.flags import FILE, json_flag
from hal.cli.run import check_writable
from hal.cli.terminal import say, show_json, show_table
from hal.errors import ModelError
from hal.model import Model, read_model
from hal.storage.cache import Cache
from hal.tuning import embedding
from hal.tuning.tuned_file import update


def _show(model: Model, as_json: bool) -> None:
    entries, results = embedding.embedded_entries(model), embedding.native_results(model)
    if as_json:
        show_json({"entries": [entry.model_dump() for entry in entries], "metadata": results})
        return
    if entries:
        show_table(
            ("Candidate", "Runtime", "Goal", "Device", "Speed", "Applies", "Accuracy"),
            (
                (
                    entry.candidate,
                    entry.runtime_version,
                    entry.goal,
                    str(entry.hardware),
                    f"{entry.speedup:.2f}x",
                    "with embedded_tuning=all" if entry.lowers_precision else "on load",
                    entry.accuracy,
                )
                for entry in entries
            ),
        )
    for key, found in results.items():
        click.echo(f"Sets of a runtime's own results, under the metadata key {key!r}: {len(found)}")
    if not (entries or results):
        click.echo("The model has no embedded tuning.")


@click.command()
@click.argument("path", metavar="MODEL", type=FILE)
@click.argument("tuned_file", type=FILE, required=False)
@click.option("-o", "--output", type=FILE, help="Write the model here.  [default: in place]")
@click.option("--extract", type=FILE, help="Add the model's tuning to this tuned file.")
@click.option("--remove", is_flag=True, help="Take out the tuning that hal embedded.")
@json_flag
def embed(
    path: Path,
    tuned_file: Path | None,
    output: Path | None,
    extract: Path | None,
    remove: bool,
    as_json: bool,
) -> None:
    """Put the entries of TUNED_FILE into MODEL's metadata or, with no file, show what is there."""
    if tuned_file and (extract or remove):
        raise click.UsageError("a tuned file goes with neither --extract nor --remove")
    if output and not (tuned_file or remove):
        raise click.UsageError("-o needs a tuned file to embed, or --remove")
    model, target = read_model(path, Cache(None)), output or path
    check_writable(target, tuned_file, extract, *model.external_files.values())
    if extract:
        found = embedding.embedded_entries(model)
        if not found:
            raise ModelError(f"{path} has no embedded tuning to extract")
        update(extract, lambda entries: [*entries, *(e for e in found if e not in entries)])
        say(f"Wrote {extract}")
    if remove:
        embedding.remove(model, target)
        say(f"Wrote {target}")
    elif tuned_file:
        embedding.embed(model, tuned_file, target)
        _show(read_model(target, Cache(None)), as_json)
        say(f"Wrote {target}")
    else:
        _show(model, as_json)
