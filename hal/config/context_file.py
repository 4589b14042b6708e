"""Reading a Context's fields from TOML or JSON."""

import json
import os
import re
import tomllib
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hal.config import registry
from hal.config.fields import ContextFields
from hal.config.options import Options
from hal.errors import BackendUnavailableError, ContextError

MAX_BYTES = 1 << 20
MAX_KEY_PARTS = 32
# The parser's time and memory grow with the square of a key's parts.
_KEY_PART = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+(?:{_KEY_PART})[ \t]*+){{{MAX_KEY_PARTS}}}")

_Pairs = Iterable[tuple[str, Any]]


def _unique(pairs: _Pairs) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ContextError(f"{key!r} is given twice")
        fields[key] = value
    return fields


def _toml(text: str) -> Any:
    if _LONG_KEY.search(text):
        raise ContextError(f"a key may have {MAX_KEY_PARTS} parts at most")
    return tomllib.loads(text)


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": _toml,
    ".json": lambda text: json.loads(text, object_pairs_hook=_unique),
}


def _dotted(table: dict[str, Any], is_whole: Callable[[str], object], start: str = "") -> _Pairs:
    """TOML reads the native key `a.b` as a table `a`, unless it is quoted. This undoes that."""
    for part, value in table.items():
        if isinstance(value, dict) and value and not is_whole(start + part):
            yield from _dotted(value, is_whole, f"{start}{part}.")
        else:
            yield start + part, value


def _types(annotation: Any) -> Iterator[Any]:
    """Every type and choice that a field's declaration mentions."""
    yield typing.get_origin(annotation) or annotation
    for argument in typing.get_args(annotation):
        yield from _types(argument)


def _beside(folder: Path, value: Any) -> Any:
    if isinstance(value, list):
        return [_beside(folder, item) for item in value]
    relative = isinstance(value, str) and not value.startswith("~")
    return os.path.join(folder, value) if relative else value


def _value(name: str, annotation: Any, value: Any, folder: Path) -> Any:
    types = list(_types(annotation))
    # An interpreter's bare name is looked for on the PATH.
    if Path in types or (name == "python" and os.path.dirname(str(value))):
        return _beside(folder, value)
    if isinstance(value, str):
        choices = {choice.lower(): choice for choice in types if isinstance(choice, str)}
        return choices.get(value.strip().lower().replace("-", "_"), value)
    flat = types.count(Mapping) + types.count(dict) == 1 and Any not in types
    return _unique(_dotted(value, lambda key: False)) if flat and isinstance(value, dict) else value


def _fields(table: dict[str, Any], kind: type[Options], folder: Path) -> dict[str, Any]:
    """A declared key may be written as its flag is, with hyphens. Others stay as they are."""
    declared = kind.model_fields
    spellings = {key: name for name in declared for key in (name, kind.native_name(name))}

    def field(key: str) -> str | None:
        return spellings.get(key) or spellings.get(key.replace("-", "_"))

    has_dots = any("." in key for key in spellings)
    pairs = _dotted(table, field) if has_dots else table.items()
    fields = _unique((field(key) or key, value) for key, value in pairs)
    for name in fields.keys() & declared.keys():
        fields[name] = _value(name, declared[name].annotation, fields[name], folder)
    return fields


def _with_backends_read(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    """What is wrong with a table is left for the Context to explain."""
    for kind in ("options", "run_options"):
        tables = fields.get(kind)
        for name, table in tables.items() if isinstance(tables, dict) else ():
            try:
                declared = getattr(registry.plugin(name).backend, kind)
            except BackendUnavailableError:
                continue
            if isinstance(table, dict):
                fields[kind][name] = _fields(table, declared, folder)
    return fields


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ContextError(getattr(error, "strerror", error)) from None
    if len(content) > MAX_BYTES:
        raise ContextError("a context file may be 1 MiB at most")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ContextError("the file isn't UTF-8 text: save it as UTF-8") from None


def read_fields(path: Path) -> dict[str, Any]:
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise ContextError("a context file's name ends in .toml or .json")
    folder = path.absolute().parent
    try:
        table = parse(_text(path))
        if not isinstance(table, dict):
            raise ContextError("expected a table of options at the top level")
        return _with_backends_read(_fields(table, ContextFields, folder), folder)
    except RecursionError:
        raise ContextError(f"not valid {path.suffix[1:].upper()}: it nests too deeply") from None
    except ValueError as error:
        raise ContextError(f"not valid {path.suffix[1:].upper()}: {error}") from None
