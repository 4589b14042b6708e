"""Digests of the code that fills the cache, so that an upgrade never meets an old conversion."""

import functools
import itertools
from pathlib import Path

from hal.storage import files


@functools.cache
def code_beside(file: Path) -> str:
    """Of the outermost package that holds this file or, outside any, of the file alone."""
    packages = list(itertools.takewhile(lambda x: (x / "__init__.py").exists(), file.parents))
    sources = sorted(packages[-1].rglob("*.py")) if packages else [file]
    return files.digest_bytes(b"\0".join(source.read_bytes() for source in sources))


def own_code() -> str:
    return code_beside(Path(__file__))
