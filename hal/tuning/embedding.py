"""Tuning kept in a model's own metadata."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hal.config import registry
from hal.errors import BackendUnavailableError, ContextError, ModelError, UnsupportedError
from hal.model import Model
from hal.plugin.tuning import ResultsFormat
from hal.session.model_config import embedded_results
from hal.storage import files
from hal.tuning.entry import TunedEntry, parse, serialise
from hal.tuning.tuned_file import read_entries


def embedded_entries(model: Model) -> list[TunedEntry]:
    text = model.description.tuning
    try:
        entries = [] if text is None else parse(text.encode())
        for entry in entries:
            if entry.derived:
                raise ValueError(f"an entry names {entry.derived}")
            with contextlib.suppress(BackendUnavailableError):  # Then it is skipped anyway.
                checked_results(entry)
    except (ValueError, ContextError) as error:
        raise ModelError(
            f"the tuning in {model.name}, under the metadata key 'hal.tuning', is damaged "
            f"({error}): remove it with `hal embed --remove`"
        ) from None
    return entries


def checked_results(entry: TunedEntry) -> list[dict[str, Any]]:
    if not entry.tuning_results:
        return []
    form: ResultsFormat | None = registry.plugin(entry.backend).hook.hal_tuning_results_format()
    if form is None:
        raise ContextError(f"an entry has tuning results, and {entry.backend} keeps none")
    try:
        return form.check(entry.tuning_results)
    except ValueError as error:
        raise ContextError(f"an entry's tuning results are malformed: {error}") from None


def _formats() -> Iterator[tuple[str, ResultsFormat]]:
    for backend in registry.names():
        with contextlib.suppress(BackendUnavailableError):  # A broken plugin harms no other.
            if form := registry.plugin(backend).hook.hal_tuning_results_format():
                yield backend, form


def native_results(model: Model) -> dict[str, list[dict[str, Any]]]:
    """The tuning results that runtimes read from the model by themselves, by metadata key."""
    found = {form.key: embedded_results(model, form) for _, form in _formats()}
    return {key: results for key, results in found.items() if results}


def _results_of(entries: list[TunedEntry], backend: str) -> list[dict[str, Any]]:
    return [x for entry in entries if entry.backend == backend for x in checked_results(entry)]


def _native_changes(
    model: Model, old: list[TunedEntry], new: list[TunedEntry]
) -> dict[str, str | None]:
    """The results of the new entries take the place of the old ones'. Another tool's stay."""
    changes: dict[str, str | None] = {}
    for backend, form in _formats():
        outgoing, incoming = _results_of(old, backend), _results_of(new, backend)
        try:
            present = embedded_results(model, form)
        except ModelError:
            if new:
                raise
            changes[form.key] = None  # The runtime refuses the model for as long as they are there.
            continue
        results = [*incoming, *(x for x in present if x not in (*outgoing, *incoming))]
        if results != present:
            changes[form.key] = json.dumps(results) if results else None
    return changes


def _write(model: Model, target: Path, old: list[TunedEntry], new: list[TunedEntry]) -> None:
    from hal.model.embedded import KEY, with_metadata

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
    own = serialise(new).decode() if new else None
    content = with_metadata(content, {**_native_changes(model, old, new), KEY: own})
    # Writing through a link would change a file that others share, as in a Hugging Face cache.
    with files.replacing(target, follow_link=False) as file:
        file.write(content)


def embed(model: Model, tuned_file: Path, target: Path) -> list[TunedEntry]:
    """Add the file's entries for this model to those that it has, and give them all."""
    entries = [entry for entry in read_entries(tuned_file) if entry.model == model.identity]
    if not entries:
        raise ContextError(f"{tuned_file} has no entry for {model.name}: run `hal tune` on it")
    for entry in entries:
        if entry.derived:
            raise UnsupportedError(
                f"the entry {entry.candidate!r} needs {entry.derived}, which can't go inside this "
                "model: ship the tuned file's folder, or tune with --embeddable"
            )
        try:
            checked_results(entry)
        except ContextError as error:
            raise ContextError(f"{tuned_file} is damaged: {error}") from None
    keys, old = [entry.key for entry in entries], embedded_entries(model)
    entries += [entry for entry in old if entry.key not in keys]
    _write(model, target, old, entries)
    return entries


def remove(model: Model, target: Path) -> None:
    """Take out what `embed` put in, and any tuning that is damaged."""
    try:
        old = embedded_entries(model)
    except ModelError:
        old = []
    _write(model, target, old, [])
