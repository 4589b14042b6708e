"""`Context`: how to run a model. What concerns one backend is checked against its plugin."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationInfo, field_validator

from hal.config import registry
from hal.config.fields import ContextFields
from hal.config.options import FrozenDict
from hal.errors import BackendUnavailableError, ContextError


def checked_by_plugins(options: Mapping[str, Mapping[str, Any]], kind: str) -> FrozenDict:
    """`kind` is the attribute of each plugin's `Backend` that has the class to check against."""
    checked: dict[str, FrozenDict] = {}
    for name, fields in options.items():
        try:
            plugin = registry.plugin(name)
            parsed = getattr(plugin.backend, kind)(**fields)
        except (BackendUnavailableError, ContextError) as error:
            raise ContextError(f"in the {kind.replace('_', ' ')} for {name!r}: {error}") from None
        if plugin.name in checked:
            raise ContextError(f"the options name {plugin.name!r} twice")
        checked[plugin.name] = FrozenDict(parsed.given())
    return FrozenDict(checked)


class Context(ContextFields):
    """How to run a model. Immutable, and validated when built."""

    @field_validator("options", "run_options")
    @classmethod
    def _checked(cls, options: Mapping[str, Mapping[str, Any]], info: ValidationInfo) -> FrozenDict:
        return checked_by_plugins(options, str(info.field_name))

    @field_validator("fallback")
    @classmethod
    def _a_backend(cls, name: str | None) -> str | None:
        try:
            return None if name is None else registry.plugin(name).name
        except BackendUnavailableError as error:
            raise ValueError(str(error)) from None

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a `.toml` or `.json` file whose keys are the fields of this class."""
        from hal.config.context_file import read_fields

        try:
            return cls(**read_fields(Path(path)))
        except ContextError as error:
            raise ContextError(f"{os.fspath(path)}: {error}") from None


def checked_context(context: object) -> Context:
    if context is None:
        return Context()
    if not isinstance(context, Context):
        raise ContextError(f"context must be a hal.Context, not {type(context).__name__}")
    return context
