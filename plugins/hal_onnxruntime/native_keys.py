"""Options under the runtime's own keys: typed where hal knows the key, and else passed through."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, Field, TypeAdapter

from hal.plugin import ContextError, Options

LONGEST_KEY, LONGEST_VALUE = 1024, 8192
"""The runtime's own limits, in bytes."""
_DEEPEST = 16
_NEAR = 0.9


def _leaves(table: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads a dotted key as tables within tables."""
    for key, value in table.items():
        if isinstance(value, Mapping) and value and prefix.count(".") < _DEEPEST:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def as_text(key: str, value: object) -> str:
    """TensorRT alone takes a switch as a word."""
    return str(int(value) if isinstance(value, bool) and not key.startswith("trt_") else value)


def _checked(table: dict[str, Any]) -> dict[str, str]:
    texts = {}
    for key, value in table.items():
        if not isinstance(value, str | int | float):
            raise ValueError(f"{key!r:.80} needs text, a number or a switch")
        texts[key] = text = as_text(key, value)
        if not 0 < len(key.encode()) <= LONGEST_KEY:
            raise ValueError(f"a key has 1 to {LONGEST_KEY} bytes")
        if len(text.encode()) > LONGEST_VALUE:
            raise ValueError(f"the value of {key!r:.80} is over {LONGEST_VALUE} bytes")
        if "\0" in key + text:
            raise ValueError(f"{key!r:.80} holds a null character")
    return texts


Table = Annotated[dict[str, Any], AfterValidator(_checked), Field(default_factory=dict)]


class WithNativeKeys(Options):
    """Sorts what it is given into fields and tables. `raw` gets the dotted keys that are left."""

    tables: ClassVar[tuple[str, ...]] = ("raw",)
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
            if table and name in cls.set_by_hal:
                raise ContextError(f"{name!r} is hal's to set: use {cls.set_by_hal[name]}")
            place = fields.setdefault(table, {}) if table else fields
            if name in place:
                raise ContextError(f"{name!r} is given twice")
            place[name] = value
        return fields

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
        if not rest or head in typed:
            return "", key
        if near := difflib.get_close_matches(key.lower(), typed, 1, _NEAR):
            raise ContextError(
                f"unknown option {key!r:.80}: did you mean {near[0]!r}? If not, put it under raw"
            )
        return "raw", key
