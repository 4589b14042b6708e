"""Tuning kept in a model's own metadata."""

from pathlib import Path

from hal import files
from hal.errors import ContextError, ModelError, UnsupportedError
from hal.model import Model
from hal.tuning.entry import Entry, parse, serialise
from hal.tuning.tuned_file import read_entries


def embedded_entries(model: Model) -> list[Entry]:
    text = model.description.tuning
    try:
        entries = [] if text is None else parse(text.encode())
        if any(entry.derived for entry in entries):
            raise ValueError("an entry names a derived model")
    except ValueError as error:
        raise ModelError(
            f"the tuning in {model.name}, under the metadata key 'hal.tuning', is damaged "
            f"({error}): remove it with `hal embed --remove`"
        ) from None
    return entries


def _write(model: Model, target: Path, entries: list[Entry]) -> None:
    from hal.model.embedded import with_tuning, without_tuning

    if model.format != "onnx":
        raise ModelError(f"{model.name} isn't ONNX, so it can't hold tuning: use the tuned file")
    for location, path in model.external_files.items():
        if (target.parent / location).resolve() != path:
            raise ModelError(
                f"{target} would be parted from its external data {location!r}: "
                "write it to the model's own folder"
            )
    content = model.read()
    if files.digest_bytes(content) != model.digests[""]:
        raise ModelError(f"{model.name} changed while it was being read")
    content = (
        with_tuning(content, serialise(entries).decode()) if entries else without_tuning(content)
    )
    # Writing through a link would change a file that others share, as in a Hugging Face cache.
    with files.replacing(target, follow_link=False) as file:
        file.write(content)


def embed(model: Model, tuned_file: Path, target: Path) -> list[Entry]:
    """Add the file's entries for this model to those that it has, and give them all."""
    entries = [entry for entry in read_entries(tuned_file) if entry.model == model.identity]
    if not entries:
        raise ContextError(f"{tuned_file} has no entry for {model.name}: run `hal tune` on it")
    for entry in entries:
        if entry.derived:
            raise UnsupportedError(
                f"the entry {entry.candidate!r} runs a derived model, {entry.derived.file}, which "
                "can't go inside this one: ship the tuned file's folder, or tune with --embeddable"
            )
    keys = [entry.key for entry in entries]
    entries += [entry for entry in embedded_entries(model) if entry.key not in keys]
    _write(model, target, entries)
    return entries


def remove(model: Model, target: Path) -> None:
    _write(model, target, [])
