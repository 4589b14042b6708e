"""The base of every set of options: immutable, validated when built, plain about mistakes."""

import json
import os
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from hal.errors import ContextError, suggest


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Integer = Annotated[int, BeforeValidator(_refuse_bool)]
Number = Annotated[float, BeforeValidator(_refuse_bool), Field(allow_inf_nan=False)]


class Options(BaseModel):
    """A field's docstring is its help on the command line and its line in the docs."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True
    )

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise ContextError("; ".join(map(self._explain, error.errors()))) from None

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        name = str(problem["loc"][0]) if problem["loc"] else "options"
        if problem["type"] == "extra_forbidden":
            return f"unknown option {name!r}: {suggest(name, cls.model_fields)}"
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        return f"bad value {problem['input']!r:.80} for {name}: {reason}"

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


class BackendOptions(Options):
    """What `Context(options={name: {...}})` takes for a backend. Plugins add their own fields."""

    python: str | None = None
    """The interpreter that has the runtime. Naming one runs the model in a worker."""
