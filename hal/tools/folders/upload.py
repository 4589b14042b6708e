"""The files that a worker needs to load a model, so that it needs no shared file system."""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import xxhash

from hal.config.context import Context
from hal.config.run_options import RunOptions
from hal.errors import ContextError, ModelError
from hal.model import Model, ModelSource
from hal.session.plan import cache_for, read_for
from hal.storage import files

PIECE_BYTES = 16 << 20
_TUNED_FILE = "tuning/tuned.json"


@dataclass(frozen=True)
class LoadSpec:
    """What to load, by paths from the folder that the files are put in."""

    model: str
    tuned_file: str | None
    backend: str | None
    context: str
    options: str | None


class Upload:
    def __init__(
        self, source: ModelSource, backend: str | None, context: Context, options: RunOptions | None
    ) -> None:
        if context.tuning_mode == "update":
            raise ContextError(
                "workers get a copy of the tuned file, so they can't update it: "
                "run `hal tune` on each kind of machine first, and use tuning_mode='use'"
            )
        model = read_for(source, context, backend)
        cache = cache_for(context, model)
        self._files: dict[str, tuple[Path | bytes, str]] = {}
        name = self._add(model, "model")
        if path := context.tuned_file:
            from hal.tuning.tuned_file import read_derived, read_entries

            for entry in read_entries(path):
                if entry.derived and entry.model == model.identity:
                    # If it is missing, that matters only to a worker that picks this entry.
                    with contextlib.suppress(ContextError):
                        self._add(read_derived(path, entry.derived, model, cache), "tuning")
            self._files[_TUNED_FILE] = (content := path.read_bytes(), files.digest_bytes(content))
        if context.cache and cache.folder is None:
            context = context.replace(cache=False)  # There it is a file, but it may be secret.
        self.spec = LoadSpec(
            model=name,
            tuned_file=_TUNED_FILE if path else None,
            backend=backend,
            context=context.without("tuned_file").to_json(),
            options=options.to_json() if options else None,
        )

    def _add(self, model: Model, folder: str) -> str:
        if side := model.side_file:
            self._files[name := f"{folder}/{side.path.name}"] = (side.path, side.digest)
            return name
        name = f"{folder}/{model.path.name if model.path else f'model.{model.format}'}"
        self._files[name] = (model.path or model.read(), model.digests[""])
        for location, path in model.external_files.items():
            self._files[f"{folder}/{location}"] = (path, model.digests[location])
        return name

    def pieces(self) -> Iterator[tuple[str, int, bytes]]:
        """Each with its file's name and its place there. A late worker must get the same model."""
        for name, (source, expected) in self._files.items():
            digest, offset = xxhash.xxh3_128(), 0
            with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
                while (piece := file.read(PIECE_BYTES)) or not offset:
                    digest.update(piece)
                    yield name, offset, piece
                    offset += PIECE_BYTES
            if digest.hexdigest() != expected:
                raise ModelError(f"{source!s:.999} has changed since the job began: start it again")
