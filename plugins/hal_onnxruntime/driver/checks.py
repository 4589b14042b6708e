"""Checks around a run: of weights that the runtime has mapped, and of the outputs' memory."""

import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

Compute = Callable[..., list[Any]]
"""From the feeds, and anything else that it is given, to the outputs."""


def unshared(compute: Compute) -> Compute:
    """Older versions give a view for an output that is an input, or that is another output."""

    def copying(feeds: dict[str, Any], *arguments: Any) -> list[Any]:
        results = list(compute(feeds, *arguments))
        seen = [value for value in feeds.values() if isinstance(value, np.ndarray)]
        for index, result in enumerate(results):
            if isinstance(result, np.ndarray):
                if any(np.may_share_memory(result, other) for other in seen):
                    results[index] = result.copy()
                seen.append(result)
        return results

    return copying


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
