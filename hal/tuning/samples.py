"""The inputs to tune on: taken from wherever they are, checked, and kept on disk."""

import dataclasses
import itertools
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hal.errors import InputError
from hal.model import Description
from hal.progress import Progress, silent
from hal.session.inputs import InputChecker, select_inputs
from hal.session.recording import MANIFEST
from hal.session.verification import digest_inputs
from hal.storage import npz
from hal.tensors import Array, Feeds, TensorSpec

_DUMPED_INPUTS, _DUMPED_OUTPUTS = ".inputs.npz", ".outputs.npz"
_Indexed = tuple[int, Callable[[int], Any]]
"""How many there are, and a function that gives each, or None for one to pass over."""


class Spool(Sequence[Feeds]):
    """Samples in files, so that memory doesn't grow with their number."""

    def __init__(self, paths: Sequence[str], model: Description) -> None:
        self.paths = paths
        self._model = model
        self._check = InputChecker.for_model(model).check

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Spool(self.paths[index], self._model)
        return self._check(npz.read_arrays(Path(self.paths[index])))


def batch_size(feeds: Feeds) -> int:
    """The first axis of the largest input. Only a run can show that its rows are independent."""
    largest = max(feeds.values(), key=np.size, default=np.empty(()))
    return max(1, len(largest)) if largest.ndim > 1 else 1


def take_rows(feeds: Feeds, rows: slice | list[int]) -> Feeds:
    size = (batch_size(feeds),)
    return {name: a[rows] if a.shape[:1] == size else a for name, a in feeds.items()}


@dataclass(frozen=True)
class Sample:
    """One request."""

    path: str
    position: int
    """Where it stood among the caller's samples."""
    shapes: tuple[tuple[int, ...], ...]
    size: int
    """In bytes."""
    row_digests: tuple[str, ...]
    rows: Sequence[int] | None = None
    """Those that count as samples of their own. With None, the request is one sample."""

    @classmethod
    def save(cls, feeds: Feeds, path: Path, position: int) -> "Sample":
        npz.write_arrays(path, feeds)
        arrays, count = list(feeds.values()), batch_size(feeds)
        rows = (take_rows(feeds, slice(row, row + 1)) for row in range(count))
        digests = tuple(digest_inputs(list(row.values())) for row in rows)
        shapes, size = tuple(a.shape for a in arrays), sum(a.nbytes for a in arrays)
        return cls(str(path), position, shapes, max(size, 1), digests)

    @property
    def count(self) -> int:
        return 1 if self.rows is None else len(self.rows)

    def read(self) -> Feeds:
        return npz.read_arrays(Path(self.path))


def by_row(samples: Iterable[Sample]) -> list[Sample]:
    """With each row as a sample, where it first occurs."""
    first: dict[str, tuple[str, int]] = {}
    counted = []
    for sample in samples:
        places = ((digest, (sample.path, row)) for row, digest in enumerate(sample.row_digests))
        rows = [place[1] for digest, place in places if first.setdefault(digest, place) == place]
        counted.append(dataclasses.replace(sample, rows=rows))
    return counted


def split_batches(samples: Iterable[Sample], parts: int) -> Iterator[Sample]:
    for sample in samples:
        feeds, size = sample.read(), len(sample.row_digests)
        for part, rows in enumerate(np.array_split(range(size), min(parts, size))):
            path = Path(sample.path).with_suffix(f".{part}.npz")
            yield Sample.save(take_rows(feeds, rows.tolist()), path, sample.position)


def _stacked(arrays: Mapping[str, Array], specs: Sequence[TensorSpec]) -> _Indexed:
    """Arrays whose first axis counts samples, with or without a batch axis after it."""
    counts = {name: len(array) if np.ndim(array) else 0 for name, array in arrays.items()}
    if len(set(counts.values())) != 1:
        raise InputError(f"the first axis must count the samples, alike for all inputs: {counts}")
    ranks = {spec.name: len(spec.shape) for spec in specs if spec.shape is not None}

    def sample(index: int) -> Feeds:
        return {
            name: array[index]
            if np.ndim(array) - 1 == ranks.get(name)
            else array[index : index + 1]
            for name, array in arrays.items()
        }

    return max(counts.values()), sample


def _fits(arrays: Mapping[str, Any], specs: Sequence[TensorSpec]) -> bool:
    """By name and rank only, since the sizes that a model declares for outputs can be stale."""
    ranks = {s.name: len(s.shape) for s in specs if s.kind == "tensor" and s.shape}
    return arrays.keys() <= {spec.name for spec in specs} and all(
        np.ndim(arrays[name]) == rank for name, rank in ranks.items() if name in arrays
    )


def _in_folder(folder: Path, model: Description, read: Callable[[Path], Feeds]) -> _Indexed:
    files = sorted(
        file
        for file in folder.iterdir()
        if file.suffix.lower() in (".npz", ".npy") and not file.name.startswith(".")
    )
    inputs = [file for file in files if not file.name.endswith(_DUMPED_OUTPUTS)]
    has_outputs, recorded = len(inputs) < len(files), (folder / MANIFEST).exists()
    check = InputChecker.for_model(model).check

    def sample(index: int) -> Feeds | None:
        file = inputs[index]
        dumped = has_outputs and file.name.endswith(_DUMPED_INPUTS)
        if not (dumped or recorded):
            return read(file)
        # A dump also has requests that failed, and other models'. A recording may be in use.
        try:
            if dumped:
                outputs = file.with_name(file.name.removesuffix(_DUMPED_INPUTS) + _DUMPED_OUTPUTS)
                if not _fits(npz.read_arrays(outputs), model.outputs):
                    return None
            return check(npz.read_inputs(file, model.inputs))
        except InputError:
            return None

    return len(inputs), sample


def _indexed(source: Any, model: Description, say: Progress) -> _Indexed | None:
    specs, said = model.inputs, {""}

    def read(path: Path) -> Feeds:
        arrays, note = select_inputs(npz.read_inputs(path, specs), specs, model.overridable)
        if note not in said:
            said.add(note)
            say(note)
        return arrays

    if isinstance(source, str | os.PathLike):
        path = Path(source)
        return _in_folder(path, model, read) if path.is_dir() else _stacked(read(path), specs)
    if isinstance(source, np.ndarray) and len(specs) == 1:
        source = {specs[0].name: source}
    if isinstance(source, Mapping):
        return _stacked(dict(source), specs)
    return (len(source), source.__getitem__) if isinstance(source, Sequence) else None


def _drawn(source: Any, model: Description, most: int, say: Progress) -> Iterator[tuple[int, Any]]:
    """At random where that is possible, since data sets often come sorted by class."""
    if indexed := _indexed(source, model, say):
        count, sample = indexed
        drawn = ((index, sample(index)) for index in random.Random(0).sample(range(count), count))
        from_files = isinstance(source, str | os.PathLike)
        return (each for each in drawn if each[1] is not None or not from_files)
    if not isinstance(source, Iterable):
        raise InputError(
            f"samples are a path or an iterable of inputs, not {type(source).__name__}"
        )
    return enumerate(itertools.islice(source, 10 * most))  # It may be endless, and all repeats.


def gather(
    source: Any, model: Description, most: int, folder: Path, say: Progress = silent
) -> list[Sample]:
    """Up to `most` different requests, shuffled. A repeat would be judged after calibration."""
    for spec in model.inputs:
        if spec.kind != "tensor" or spec.optional:
            raise InputError(f"only tensors can be tuned on, and input {spec.name!r} is a {spec}")
    check = InputChecker.for_model(model).check
    kept: dict[str, Sample] = {}
    for position, inputs in _drawn(source, model, most, say):
        try:
            feeds = dict(sorted(check(inputs).items()))
        except InputError as error:
            raise InputError(f"sample {position}: {error}") from None
        if (digest := digest_inputs(list(feeds.values()))) not in kept:
            kept[digest] = Sample.save(feeds, folder / f"sample-{position}.npz", position)
        if len(kept) == most:
            break
    if not kept:
        raise InputError("there are no samples to tune on that this model has run or can take")
    return random.Random(0).sample(list(kept.values()), len(kept))
