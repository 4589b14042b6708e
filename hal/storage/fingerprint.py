"""Digests of the code that fills the cache, so that an upgrade never meets an old conversion."""

import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from hal.storage import files


def _sources(package: Path) -> Iterator[str]:
    """Every start pays for this, and pathlib would take three times as long."""
    for folder, subfolders, names in os.walk(package):
        subfolders[:] = set(subfolders) - {"__pycache__"}
        yield from (os.path.join(folder, name) for name in names if name.endswith(".py"))


def _read(source: str) -> bytes:
    with open(source, "rb", buffering=0) as file:
        return file.read()


@functools.cache
def code_beside(file: Path) -> str:
    """Of the outermost package that holds this file or, outside any, of the file alone."""
    packages = list(itertools.takewhile(lambda x: (x / "__init__.py").exists(), file.parents))
    sources = sorted(_sources(packages[-1])) if packages else [str(file)]
    return files.digest_bytes(b"\0".join(map(_read, sources)))


def own_code() -> str:
    return code_beside(Path(__file__))
