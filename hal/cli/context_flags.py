"""A flag for each field of the Context, and the Context that they describe."""

import re
import typing
from collections.abc import Iterable, Iterator
from typing import Any

import click

from hal.cli import aliases
from hal.cli.flags import FILE, SectionFlag
from hal.config import registry
from hal.config.context import Context
from hal.config.options import overlaid
from hal.errors import ContextError

_TABLES = {"options": "--option", "run_options": "--run-option"}


class _FieldFlag(SectionFlag):
    section = "Context options"

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        self.help = self.help or Context.help_for(str(self.name))
        return super().get_help_record(ctx)


def _flag(name: str) -> click.Option:
    spelling, annotation = name.replace("_", "-"), Context.model_fields[name].annotation
    if name in _TABLES:
        return _FieldFlag([_TABLES[name], name], multiple=True, metavar="BACKEND.KEY=VALUE")
    if bool in (annotation, *typing.get_args(annotation)):
        return _FieldFlag([f"--{spelling}/--no-{spelling}", name], default=None)
    if typing.get_origin(annotation) is typing.Literal:
        return _FieldFlag([f"--{spelling}", name], type=click.Choice(typing.get_args(annotation)))
    return _FieldFlag([f"--{spelling}", name], metavar="VALUE")


def add_to(command: click.Command) -> None:
    if not any(isinstance(param, _FieldFlag) for param in command.params):
        meaning = "A TOML or JSON file of the options below. Flags win over it."
        command.params.append(_FieldFlag(["--context", "context_file"], type=FILE, help=meaning))
        command.params.extend(map(_flag, Context.model_fields))


def _assigned(flag: str, assignments: tuple[str, ...]) -> Iterator[tuple[str, str, str]]:
    for assignment in assignments:
        match = re.fullmatch(r"([^.=]+)\.([^=]+)=(.*)", assignment, re.DOTALL)
        if not match:
            raise ContextError(f"{flag} takes BACKEND.KEY=VALUE, not {assignment!r}")
        yield registry.canonical(match[1]), match[2].replace("-", "_"), match[3]


def _with_entries(context: Context, table: str, entries: Iterable[tuple[str, str, Any]]) -> Context:
    given: Any = {}
    for backend, key, value in entries:
        given.setdefault(backend, {})[key] = value
    if not given:
        return context
    # Checked alone first, which turns native keys into the names that the context has them by.
    checked, merged = getattr(Context(**{table: given}), table), dict(getattr(context, table))
    for backend, options in checked.items():
        merged[backend] = overlaid(merged.get(backend, {}), options)
    return context.replace(**{table: merged})


def pop_context(values: dict[str, Any]) -> Context:
    """Take the values of these flags out of a command's, where it has them."""
    path = values.pop("context_file", None)
    entries = {name: list(_assigned(flag, values.pop(name, ()))) for name, flag in _TABLES.items()}
    fields = Context.model_fields
    changes = {name: value for name in fields if (value := values.pop(name, None)) is not None}
    for (backend, target), value in aliases.values_given(changes).items():
        if backend is None:
            changes[target] = value
        else:
            entries["options"].append((backend, target, value))
    context = (Context.from_file(path) if path else Context()).replace(**changes)
    for table in _TABLES:
        context = _with_entries(context, table, entries[table])
    return context
