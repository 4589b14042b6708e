"""Reading a Context's fields from TOML or JSON."""

import json
import os
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hal.errors import ContextError

MAX_BYTES = 1 << 20
_PATH_FIELDS = ("cache_dir", "tuned_file")


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ContextError(f"{key!r} is given twice")
        fields[key] = value
    return fields


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": tomllib.loads,
    ".json": lambda text: json.loads(text, object_pairs_hook=_unique),
}


def _respelt(table: Any) -> Any:
    """Keys may be written as flags are, with hyphens."""
    if not isinstance(table, dict):
        return table
    return _unique((key.replace("-", "_"), value) for key, value in table.items())


def read_fields(path: Path) -> dict[str, Any]:
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise ContextError("a context file's name ends in .toml or .json")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ContextError("a context file may be 1 MiB at most")
        fields = _respelt(parse(content.decode("utf-8-sig")))
    except OSError as error:
        raise ContextError(error.strerror) from None
    except UnicodeDecodeError:
        raise ContextError("the file isn't UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ContextError(f"not valid {path.suffix[1:].upper()}: {error}") from None
    if not isinstance(fields, dict):
        raise ContextError("expected a table of options at the top level")
    if isinstance(fields.get("options"), dict):
        fields["options"] = {name: _respelt(table) for name, table in fields["options"].items()}
    for name in _PATH_FIELDS:
        if isinstance(fields.get(name), str):
            fields[name] = path.parent / os.path.expanduser(fields[name])
    return fields
