"""The base of every set of options: immutable, validated when built, plain about mistakes."""

import ast
import contextlib
import functools
import inspect
import itertools
import json
import os
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NoReturn, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from hal.errors import ContextError, suggest
from hal.system import forking

MAX_SECONDS = 2_000_000  # Just under what poll() can wait for.


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _listed(value: object) -> object:
    """Let one item, or several joined by commas, stand for a list."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return [value] if isinstance(value, int) else value


def _anchored(path: Path) -> Path:
    if b"\0" in os.fsencode(path):
        raise ValueError("a path can't hold a null character")
    return Path(os.path.abspath(os.path.expanduser(path)))


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("expected printable text")
    return text


Integer = Annotated[int, BeforeValidator(_refuse_bool)]
"""An int field that refuses a bool."""
Number = Annotated[float, BeforeValidator(_refuse_bool), Field(allow_inf_nan=False)]
Seconds = Annotated[Number, Field(gt=0, le=MAX_SECONDS)]
Label = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_printable)]
Location = Annotated[Path, AfterValidator(_anchored)]
"""A path, made absolute at once, so that a later change of folder doesn't move it."""
Listed = BeforeValidator(_listed)
"""Lets a tuple field be written with commas, as in `Annotated[tuple[str, ...], Listed]`."""


class FrozenDict(dict[str, Any]):
    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise ContextError("options are immutable: use replace(options=...) for a changed copy")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


@functools.cache
def _docstrings(kind: type) -> dict[str, str]:
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    except (OSError, TypeError, SyntaxError):  # It has no source to be had.
        return {}
    texts = {}
    for pair in itertools.pairwise(getattr(definition, "body", ())):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                texts[name] = inspect.cleandoc(text)
    return texts


class Options(BaseModel):
    """A field's docstring is its help on the command line and its line in the docs."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        defer_build=True,
        populate_by_name=True,
    )

    def __init__(self, /, **fields: Any) -> None:
        if not (fields or self.__pydantic_complete__) and self._has_plain_defaults():
            self.__setstate__(self.model_construct().__getstate__())  # Spares building the schema.
            return
        try:
            # The first instance builds the schema, under a lock that a forked child would inherit.
            with contextlib.nullcontext() if self.__pydantic_complete__ else forking.postponed():
                super().__init__(**fields)
        except ValidationError as error:
            raise ContextError("; ".join(map(self._explain, error.errors()))) from None

    @classmethod
    def _has_plain_defaults(cls) -> bool:
        checked = any(x.is_required() or x.validate_default for x in cls.model_fields.values())
        checks_all = cls.model_config.get("validate_default")
        return not (checked or checks_all or cls.__pydantic_decorators__.model_validators)

    @classmethod
    def help_for(cls, name: str) -> str:
        """A field's docstring. Pydantic could collect them, but would parse sources at import."""
        found = (_docstrings(base).get(name) for base in cls.__mro__ if issubclass(base, Options))
        return cls.model_fields[name].description or next(filter(None, found), "")

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        name = str(problem["loc"][0]) if problem["loc"] else "options"
        if problem["type"] == "extra_forbidden":
            known = {*cls.model_fields, *map(cls.native_name, cls.model_fields)}
            return f"unknown option {name!r}: {suggest(name, known)}"
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        return f"bad value {problem['input']!r:.80} for {name}: {reason}"

    @classmethod
    def native_name(cls, name: str) -> str:
        """The runtime's own key for a field, which is its alias, or else the name as it is."""
        field = cls.model_fields.get(name)
        return (field and field.alias) or name

    def __setattr__(self, name: str, value: object) -> None:
        raise ContextError(f"options are immutable: use replace({name}=...) for a changed copy")

    def to_json(self) -> str:
        """The fields that were set, for `from_json`."""
        return json.dumps(self.given(), default=os.fspath)

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def given(self) -> dict[str, Any]:
        """The fields that were set, as opposed to left at their defaults."""
        return {name: value for name, value in self if name in self.model_fields_set}

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return type(self)(**self.given() | changes)

    def without(self, *names: str) -> Self:
        """A copy with some fields back at their defaults."""
        known = type(self).model_fields
        for name in names:
            if name not in known:
                raise ContextError(f"unknown option {name!r}: {suggest(name, known)}")
        return type(self)(**{k: v for k, v in self.given().items() if k not in names})

    def __repr_args__(self) -> list[tuple[str, Any]]:
        return list(self.given().items())

    def __str__(self) -> str:
        return repr(self)


@dataclass(frozen=True)
class Lossy:
    """Marks a backend option that lowers precision, as in `Annotated[bool, Lossy()] = False`.

    Every value but the default counts as lossy, except False where the default is None.
    """

    tolerance: float = 0.1
    """What verification then allows, as a share of an output's scale. The default suits int8."""

    def __post_init__(self) -> None:
        if not 0 < self.tolerance < 1:
            raise ValueError(f"a Lossy tolerance is between 0 and 1, not {self.tolerance}")


class BackendOptions(Options):
    """What `Context(options={name: {...}})` takes for a backend. Plugins add their own fields."""

    python: str | None = None
    """The interpreter that has the runtime. Naming one runs the model in a worker."""

    @classmethod
    def lossy_fields(cls) -> dict[str, Lossy]:
        """The options that are marked `Lossy`."""
        fields = cls.model_fields.items()
        return {name: x for name, field in fields for x in field.metadata if isinstance(x, Lossy)}

    @classmethod
    def lossy_among(cls, values: Mapping[str, Any]) -> list[str]:
        """The names of those of these settings that lower precision."""
        marked = {name: values[name] for name in cls.lossy_fields() if name in values}
        return list(cls(**marked).lossy()) if marked else []

    def lossy(self) -> dict[str, Lossy]:
        """The options that are marked `Lossy` and aren't at their defaults."""
        found = {}
        for name, mark in self.lossy_fields().items():
            value = getattr(self, name)
            default = type(self).model_fields[name].get_default(call_default_factory=True)
            if value != default and not (default is None and value is False):
                found[name] = mark
        return found


def overlaid(defaults: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """One backend's options over its defaults. A table among them is overlaid too."""
    tables = {
        name: {**defaults[name], **value}
        for name, value in own.items()
        if isinstance(value, Mapping) and isinstance(defaults.get(name), Mapping)
    }
    return {**defaults, **own, **tables}
