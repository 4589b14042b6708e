"""Where hal keeps things, and writing and hashing files safely."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import platformdirs
import xxhash

_APPLICATION = "inference-hal"


def data_folder() -> Path:
    if home := os.environ.get("HAL_HOME"):
        return Path(home).expanduser().absolute()
    return platformdirs.user_data_path(_APPLICATION)


def cache_folder() -> Path:
    if os.environ.get("HAL_HOME"):
        return data_folder() / "cache"
    return platformdirs.user_cache_path(_APPLICATION)


def make_private_folder(folder: Path) -> None:
    """Like `mkdir -p`, but other users get no access to what it makes, whatever the umask."""
    if not folder.is_dir():
        make_private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


@contextlib.contextmanager
def replacing(path: Path, follow_link: bool = True) -> Iterator[BinaryIO]:
    """Write a file so that, whatever happens, readers find the old one or the new one, whole."""
    target = Path(os.path.realpath(path)) if follow_link else path
    if target.exists() and not target.is_file():
        with target.open("wb") as device:
            yield device
        return
    partial = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                partial.chmod(target.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def digest_bytes(content: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def digest_json(value: object) -> str:
    return digest_bytes(json.dumps(value, sort_keys=True, default=str).encode())


def digest_file(path: Path) -> str:
    digest, chunk = xxhash.xxh3_128(), bytearray(1 << 18)
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(chunk):
            digest.update(memoryview(chunk)[:size])
    return digest.hexdigest()
