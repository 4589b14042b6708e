"""Digests of the code that fills the cache, so that an upgrade never meets an old conversion."""

import functools
from pathlib import Path

from hal import files


@functools.cache
def code_beside(file: Path) -> str:
    """Of the package that holds this file or, outside a package, of the file alone."""
    in_package = file.with_name("__init__.py").exists()
    sources = sorted(file.parent.rglob("*.py")) if in_package else [file]
    return files.digest_bytes(b"\0".join(source.read_bytes() for source in sources))


def own_code() -> str:
    return code_beside(Path(__file__))
