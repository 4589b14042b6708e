"""Storing weights once for all the cache entries that need them, as one model's shapes do.

Weights go into packs, each with an index. An entry that needs most of another entry's pack takes a
hard link to it, and so stays whole whichever others are evicted.
"""

import contextlib
import glob
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from hal.storage import files

_PACK = ".hal-weights"
_ALIGNMENT = 64
_Place = tuple[str, int]


def is_pack(name: str) -> bool:
    return name.endswith(_PACK)


def store_weights(folder: Path, contents: Sequence[bytes | memoryview]) -> list[_Place]:
    """Store these in `folder`, an entry that is being built. Gives each one's file and offset."""
    digests = list(map(files.digest_bytes, contents))
    missing = {digest: memoryview(item) for digest, item in zip(digests, contents, strict=True)}
    places: dict[str, _Place] = {}
    tried = set()
    # Not Path.glob, which raises if an entry is evicted meanwhile.
    for name in glob.glob("*.hal-entry/*.index", root_dir=folder.parent):
        index = folder.parent / name
        # It may be damaged or just evicted, and some disks have no hard links.
        with contextlib.suppress(OSError, ValueError, TypeError):
            if missing and (inode := index.stat().st_ino) not in tried:
                tried.add(inode)
                places |= _link_if_useful(index, folder, missing)
                missing = {digest: missing[digest] for digest in missing if digest not in places}
    if missing:
        places |= _write_pack(folder, missing)
    return [places[digest] for digest in digests]


def _link_if_useful(
    index: Path, folder: Path, wanted: Mapping[str, memoryview]
) -> dict[str, _Place]:
    pack = index.with_suffix(_PACK)
    if files.other_writers(pack.parent):
        return {}
    offsets = {digest: at for digest, at in json.loads(index.read_bytes()) if digest in wanted}
    useful = sum(wanted[digest].nbytes + _ALIGNMENT for digest in offsets)
    if 2 * useful <= pack.stat().st_size:
        return {}
    with pack.open("rb") as file:
        for digest, offset in offsets.items():
            file.seek(offset)
            if files.digest_bytes(file.read(wanted[digest].nbytes)) != digest:
                return {}
    for path in (index, pack):
        if not (folder / path.name).exists():
            os.link(path, folder / path.name)
    return {digest: (pack.name, offset) for digest, offset in offsets.items()}


def _write_pack(folder: Path, contents: Mapping[str, memoryview]) -> dict[str, _Place]:
    # Named by its content, as a split model's pieces name it and are cached under their own.
    pack, offsets = folder / f"{files.digest_json(list(contents))}{_PACK}", {}
    pack.unlink(missing_ok=True)  # Two pieces may have the same weights, and it may be a link.
    with pack.open("xb") as file:
        for digest, content in contents.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets[digest] = file.tell()
            file.write(content)
    if not (index := pack.with_suffix(".index")).exists():
        index.write_text(json.dumps(list(offsets.items())))
    return {digest: (pack.name, offset) for digest, offset in offsets.items()}
