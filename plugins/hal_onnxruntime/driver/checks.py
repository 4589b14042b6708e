"""Noticing that weights which the runtime has mapped were written to."""

import os
import weakref
from collections.abc import Callable
from typing import Any

Compute = Callable[..., list[Any]]
"""From the feeds, and anything else that it is given, to the outputs."""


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
