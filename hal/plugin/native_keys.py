"""Options under the runtime's own keys: typed where hal knows the key, and else passed through."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from pydantic import TypeAdapter

from hal.config.options import Options
from hal.errors import ContextError

_DEEPEST = 16
_NEAR = 0.9


def _leaves(table: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads a dotted key as tables within tables."""
    for key, value in table.items():
        if isinstance(value, Mapping) and value and prefix.count(".") < _DEEPEST:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


class WithNativeKeys(Options):
    """A further base for options that pass tables of the runtime's own keys through.

    A table may be given as a mapping, as JSON, or key by key as `TABLE.KEY`. Its values are text,
    numbers or booleans. A table named `raw` also gets the dotted keys that are no field's alias.
    """

    tables: ClassVar[tuple[str, ...]] = ("raw",)
    """The fields that are such tables."""
    set_by_hal: ClassVar[Mapping[str, str]] = {}
    """Native keys that would make the report untrue, each with the option to use instead."""

    def __init__(self, /, **fields: Any) -> None:
        super().__init__(**self._sorted(fields))

    @classmethod
    def _sorted(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in _leaves({key: cls._parsed(key, value) for key, value in given.items()}):
            if key in cls.tables:  # It is empty.
                continue
            table, name = cls._place_of(key)
            if table:
                cls._check_entry(name, value)
            place = fields.setdefault(table, {}) if table else fields
            if name in place:
                raise ContextError(f"{name!r} is given twice")
            place[name] = value
        return fields

    @classmethod
    def _check_entry(cls, key: str, value: object) -> None:
        if key in cls.set_by_hal:
            raise ContextError(f"{key!r} is hal's to set: use {cls.set_by_hal[key]}")
        if not isinstance(value, str | int | float):
            raise ContextError(f"{key!r:.80} needs text, a number or a switch")
        if "\0" in f"{key}{value}":
            raise ContextError(f"{key!r:.80} holds a null character")

    @classmethod
    def _parsed(cls, key: str, value: Any) -> Any:
        if key not in cls.tables or isinstance(value, Mapping):
            return value
        try:
            return TypeAdapter(dict[str, Any]).validate_json(value)  # From a command line.
        except ValueError:
            raise ContextError(f"bad value {value!r:.80} for {key}: expected a table") from None

    @classmethod
    def _place_of(cls, key: str) -> tuple[str, str]:
        """The table that a key goes into, if any, and its name there."""
        typed = {cls.native_name(name): name for name in cls.model_fields if name not in cls.tables}
        head, _, rest = key.partition(".")
        if name := typed.get(rest if head == "raw" else key):
            return "", name
        if head in cls.tables:
            return head, rest
        if not rest or head in typed or "raw" not in cls.tables:
            return "", key
        if near := difflib.get_close_matches(key.lower(), typed, 1, _NEAR):
            raise ContextError(
                f"unknown option {key!r:.80}: did you mean {near[0]!r}? If not, put it under raw"
            )
        return "raw", key
