"""Checks around a run, for what the runtime or a device would get wrong without a word."""

import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Compute = Callable[..., list[Any]]
"""From the feeds, and anything else that it is given, to the outputs."""
Watch = tuple[str, str]
"""The kind of trouble, and what to say of it."""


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


def _non_finite(array: Any) -> Any:
    is_float = isinstance(array, np.ndarray) and array.dtype.kind == "f"
    return ~np.isfinite(array) if is_float else np.False_


class Guards:
    """Carries out the checks that the host half planned for a model on a GPU or an NPU.

    With any `watches`, the network has one more output, which holds a number for each.
    `in_fp32` runs the same graph exactly, and is given if this one computes in fp16.
    """

    def __init__(
        self,
        ranges: Sequence[tuple[str, int, str]],
        numbers: Sequence[tuple[str, str]],
        watches: Sequence[Watch],
        in_fp32: Compute | None,
    ) -> None:
        self._ranges = ranges
        self._numbers = numbers
        self._watches = watches
        self._in_fp32 = in_fp32

    def before(self, feeds: dict[str, Any]) -> None:
        for name, size, problem in self._ranges:
            if feeds[name].size and not -size <= feeds[name].min() <= feeds[name].max() < size:
                raise ValueError(problem)
        for name, problem in self._numbers:
            if feeds[name].size and np.isnan(feeds[name].min()):
                raise ValueError(problem)

    def after(self, feeds: dict[str, Any], results: list[Any]) -> list[Any]:
        if self._in_fp32 and any(_non_finite(result).any() for result in results):
            self._rule_out_overflow(results, self._in_fp32(feeds))
        if self._watches:
            for (kind, problem), total in zip(self._watches, results.pop(), strict=True):
                if (kind == "index" and total != 0) or (kind == "nan" and np.isnan(total)):
                    raise ValueError(problem)
        return results

    def _rule_out_overflow(self, results: list[Any], exact: list[Any]) -> None:
        for result, wanted in zip(results, exact, strict=True):
            lost, due = _non_finite(result), _non_finite(wanted)
            if lost.shape != due.shape or (lost & ~due).any():
                raise OverflowError(
                    "a value overflowed fp16, whose largest is 65504, and wouldn't in fp32: run "
                    "this model without fp16"
                )
