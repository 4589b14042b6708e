"""The inputs to tune on: taken from wherever they are, checked, and kept on disk."""

import itertools
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hal.errors import InputError
from hal.session.inputs import InputChecker
from hal.session.verification import digest_inputs
from hal.storage import npz
from hal.tensors import Array, Feeds, TensorSpec


class Spool(Sequence[Feeds]):
    """Samples in files, so that memory doesn't grow with their number."""

    def __init__(self, paths: Sequence[str], specs: Sequence[TensorSpec]) -> None:
        self.paths = paths
        self._specs = specs
        self._check = InputChecker(specs).check

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Spool(self.paths[index], self._specs)
        arrays = npz.read_inputs(Path(self.paths[index]), self._specs)
        return self._check(arrays)


@dataclass(frozen=True)
class Samples:
    paths: list[str]
    """In a shuffled order."""
    positions: list[int]
    """Where each stood among the caller's samples."""
    one_shape: bool


def _stacked(
    arrays: Mapping[str, Array], specs: Sequence[TensorSpec]
) -> tuple[int, Callable[[int], Any]]:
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


def _indexed(source: Any, specs: Sequence[TensorSpec]) -> tuple[int, Callable[[int], Any]] | None:
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if not path.is_dir():
            return _stacked(npz.read_inputs(path, specs), specs)
        found = sorted(
            file
            for file in path.iterdir()
            if file.suffix.lower() in (".npz", ".npy") and not file.name.startswith(".")
        )
        return len(found), lambda index: npz.read_inputs(found[index], specs)
    if isinstance(source, np.ndarray) and len(specs) == 1:
        source = {specs[0].name: source}
    if isinstance(source, Mapping):
        return _stacked(dict(source), specs)
    return (len(source), source.__getitem__) if isinstance(source, Sequence) else None


def _drawn(source: Any, specs: Sequence[TensorSpec], most: int) -> Iterator[tuple[int, Any]]:
    """At random where that is possible, since data sets often come sorted by class."""
    if indexed := _indexed(source, specs):
        count, sample = indexed
        return ((index, sample(index)) for index in random.Random(0).sample(range(count), count))
    if not isinstance(source, Iterable):
        raise InputError(
            f"samples are a path or an iterable of inputs, not {type(source).__name__}"
        )
    return enumerate(itertools.islice(source, 10 * most))  # It may be endless, and all repeats.


def gather(source: Any, specs: Sequence[TensorSpec], most: int, folder: Path) -> Samples:
    """Up to `most` different samples. A repeat would be judged after calibration had seen it."""
    for spec in specs:
        if spec.kind != "tensor" or spec.optional:
            raise InputError(f"only tensors can be tuned on, and input {spec.name!r} is a {spec}")
    check = InputChecker(specs).check
    kept: dict[str, tuple[str, int]] = {}
    shapes = set()
    for position, inputs in _drawn(source, specs, most):
        try:
            feeds = check(inputs)
        except InputError as error:
            raise InputError(f"sample {position}: {error}") from None
        arrays = [feeds[spec.name] for spec in specs]
        if (digest := digest_inputs(arrays)) not in kept:
            path = folder / f"sample-{position}.npz"
            npz.write_arrays(path, feeds)
            kept[digest] = (str(path), position)
            shapes.add(tuple(array.shape for array in arrays))
        if len(kept) == most:
            break
    if not kept:
        raise InputError("there are no samples to tune on")
    order = random.Random(0).sample(list(kept.values()), len(kept))
    return Samples(
        [path for path, _ in order], [position for _, position in order], len(shapes) == 1
    )
