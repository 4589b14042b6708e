"""Reading and updating a tuned file and the derived models and side files beside it."""

import contextlib
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from hal.errors import ContextError, ModelError
from hal.model import Model, read_model
from hal.storage import files
from hal.storage.cache import Cache
from hal.tuning.entry import MAX_BYTES, Derived, TunedEntry, parse, serialise


def read_entries(path: Path, missing_ok: bool = False) -> list[TunedEntry]:
    try:
        with path.open("rb") as file:
            return parse(file.read(MAX_BYTES + 1))
    except OSError as error:
        if missing_ok and isinstance(error, FileNotFoundError):
            return []
        raise ContextError(f"can't read the tuned file {path}: {error.strerror}") from None
    except ValueError as error:
        raise ContextError(
            f"{path} is damaged or isn't a tuned file ({error}): restore it, or name another"
        ) from None


def model_to_run(model: Model, derived: Path, cache: Cache) -> Model:
    """What a recipe wrote, or else the caller's model with that as its side file."""
    if derived.suffix == ".onnx":
        return read_model(derived, cache)
    return model.with_side_file(derived)


def read_derived(path: Path, derived: Derived, model: Model, cache: Cache) -> Model:
    folder = path.resolve().parent
    file = path.with_name(derived.file)
    if not file.exists():
        file = folder / derived.file  # The tuned file is a link, and its models are by its target.
    problem = f"{path} needs {derived} beside it"
    if file.resolve().parent not in (folder, path.parent.resolve()):
        raise ContextError(f"{problem}, and that is a link to somewhere else")
    try:
        runs = model_to_run(model, file, cache)
    except ModelError as error:
        raise ContextError(f"{problem}: {error}") from None
    if ({"": runs.side_file.digest} if runs.side_file else runs.digests) != {"": derived.checksum}:
        raise ContextError(f"{problem}, and that file has changed: restore it, or tune again")
    return runs


def name_derived(path: Path, model_file: Path) -> Derived:
    checksum = files.digest_file(model_file)
    stem = re.sub(r"\W+", "-", path.name, flags=re.ASCII).strip("-")[:100] or "tuned"
    return Derived(file=f"{stem}.{checksum[:16]}{model_file.suffix}", checksum=checksum)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    import filelock

    try:
        with filelock.FileLock(path.with_name(f".{path.name}.lock")):
            yield
    except OSError as error:
        raise ContextError(f"can't write the tuned file {path}: {error.strerror}") from None


def update(
    path: Path,
    change: Callable[[list[TunedEntry]], list[TunedEntry]],
    model_file: Path | None = None,
    mode: int = 0o600,
) -> None:
    """Change the entries as they are now, so that what another process has added is kept.

    `model_file` is copied in under the name that `name_derived` gives, with this `mode`.
    """
    path = path.resolve()
    with _locked(path):
        before = read_entries(path, missing_ok=True)
        after = change(before)
        content = serialise(after)
        if model_file:
            target = path.with_name(name_derived(path, model_file).file)
            with model_file.open("rb") as source, files.replacing(target, mode=mode) as copy:
                shutil.copyfileobj(source, copy)
        with files.replacing(path) as file:
            file.write(content)
        for derived in {e.derived for e in before} - {e.derived for e in after}:
            old = path.with_name(derived.file) if derived else None
            ours = old and old.is_file() and name_derived(path, old) == derived
            if old and ours and not _used_by_neighbour(path, old.name):
                old.unlink()


def _used_by_neighbour(path: Path, name: str) -> bool:
    """A backup of the tuned file, made in the same folder, shares its derived models."""
    for other in path.parent.iterdir():
        with contextlib.suppress(OSError):
            small = other.is_file() and other.stat().st_size <= MAX_BYTES
            # Without its zero bytes, ASCII text reads the same in UTF-16.
            if small and name.encode() in other.read_bytes().replace(b"\0", b""):
                return True
    return False
