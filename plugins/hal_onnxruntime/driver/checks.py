"""Checks around a run, for what the runtime or a device would get wrong without a word."""

import math
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Compute = Callable[..., list[Any]]
"""From the feeds, and anything else that it is given, to the outputs."""

_ORDINARY_SQUARES, _LARGEST_HALF = 1e30, 65504
# When a watched total is a fault of the input's. An overflow is for the CPU to judge.
_FAULTS: dict[str, Callable[[float], bool]] = {
    "any": bool,
    "zero": lambda total: total == 0,
    "nan": math.isnan,
    "overflow": lambda total: False,
}


def watching_files(compute: Compute, paths: list[str]) -> Compute:
    """Writing to a mapped file changes the weights. Replacing or deleting it does no harm."""
    descriptors = {path: os.open(path, os.O_RDONLY) for path in paths}
    loaded = {path: os.fstat(descriptor).st_mtime_ns for path, descriptor in descriptors.items()}

    def check() -> None:
        for path, descriptor in descriptors.items():
            if os.fstat(descriptor).st_mtime_ns != loaded[path]:
                raise RuntimeError(f"{path} was written to while in use: load the model again")

    for descriptor in descriptors.values():
        weakref.finalize(check, os.close, descriptor)

    def watched(*arguments: Any) -> list[Any]:
        check()
        results = compute(*arguments)
        check()
        return results

    return watched


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _non_finite(value: Any) -> Any:
    return ~np.isfinite(value) if _is_float(value) else np.False_


def _overflows_more(results: list[Any], others: list[Any]) -> bool:
    pairs = zip(map(_non_finite, results), map(_non_finite, others), strict=True)
    return any(a.shape != b.shape or (a & ~b).any() for a, b in pairs)


@dataclass(frozen=True)
class Guards:
    """Carries out the checks that the host half planned for a model on a GPU or an NPU."""

    ranges: Sequence[tuple[str, int, str]]
    """Inputs that are indices, each with the size of its axis and what to say."""
    numbers: Sequence[tuple[str, bool, str]]
    """Inputs that may hold no NaN, whether a huge number there can lead to one, and what to say."""
    watches: Sequence[tuple[str, str]]
    """The kind of trouble and what to say, for each number in the network's last output."""
    fp16: bool
    saturates: bool
    """Its fp16 has no infinity, and gives a number beyond the range instead."""
    on_cpu: Compute
    """The same graph in fp32. It judges doubtful runs, and its results are never handed out."""

    def run(self, compute: Compute, feeds: dict[str, Any]) -> list[Any]:
        doubtful = self._check_inputs(feeds)
        results = compute(feeds)
        if doubtful and _overflows_more(self.on_cpu(feeds), results):
            raise ValueError("the inputs overflow fp32, which this device would hide")
        if self.fp16 and self._overflowed(feeds, results):
            raise OverflowError(
                "a value overflowed fp16, whose largest is 65504, and wouldn't in fp32: run this "
                "model without fp16"
            )
        totals = results.pop() if self.watches else ()
        for (kind, problem), total in zip(self.watches, totals, strict=True):
            if _FAULTS[kind](total):
                raise ValueError(problem)
        return results

    def _overflowed(self, feeds: dict[str, Any], results: list[Any]) -> bool:
        if self.saturates:
            floats = filter(_is_float, results)
            return any(abs(array).max(initial=0) > _LARGEST_HALF for array in floats)
        suspect = any(_non_finite(result).any() for result in results)
        return suspect and _overflows_more(results, self.on_cpu(feeds))

    def _check_inputs(self, feeds: dict[str, Any]) -> bool:
        """Says whether they are large enough to overflow fp32."""
        for name, size, problem in self.ranges:
            if feeds[name].size and not -size <= feeds[name].min() <= feeds[name].max() < size:
                raise ValueError(problem)
        doubtful = False
        for name, magnified, problem in self.numbers:
            array = feeds[name].astype(np.float32, copy=False)
            if math.isnan(squares := float(np.vdot(array, array))):
                raise ValueError(problem)
            doubtful |= magnified and squares > _ORDINARY_SQUARES
        return doubtful
