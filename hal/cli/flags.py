"""Flags that commands share. Those for the Context come from its fields."""

import functools
import re
import typing
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import click
from pydantic.fields import FieldInfo

from hal.cli import aliases
from hal.config import registry
from hal.config.context import Context
from hal.config.options import overlaid
from hal.errors import ContextError

Command = Callable[..., None]
FILE = click.Path(path_type=Path)
_TABLES = {"options": "--option", "run_options": "--run-option"}

backend_flag = click.option(
    "-b", "--backend", metavar="NAME", help="See `hal backends`.  [default: onnxruntime]"
)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def _flag(name: str, field: FieldInfo) -> Callable[[Command], Command]:
    spelling = name.replace("_", "-")
    kinds = (field.annotation, *typing.get_args(field.annotation))
    if bool in kinds:
        switch = f"--{spelling}/--no-{spelling}"
        return click.option(switch, name, default=None, help=field.description)
    if typing.get_origin(field.annotation) is typing.Literal:
        choices = click.Choice(typing.get_args(field.annotation))
        return click.option(f"--{spelling}", name, type=choices, help=field.description)
    return click.option(f"--{spelling}", name, metavar="VALUE", help=field.description)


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


def context_flags(command: Command) -> Command:
    """Give a command a flag for each field of the Context, and pass it the resulting `context`."""
    fields = {name: field for name, field in Context.model_fields.items() if name not in _TABLES}

    @functools.wraps(command)
    def with_context(context_file: Path | None, **values: Any) -> None:
        context = Context.from_file(context_file) if context_file else Context()
        changes = {name: value for name in fields if (value := values.pop(name)) is not None}
        entries = {name: list(_assigned(flag, values.pop(name))) for name, flag in _TABLES.items()}
        for (backend, target), value in aliases.values_given(changes).items():
            if backend is None:
                changes[target] = value
            else:
                entries["options"].append((backend, target, value))
        context = context.replace(**changes)
        for table in _TABLES:
            context = _with_entries(context, table, entries[table])
        command(context=context, **values)

    # Click lists the flags added last first, so this puts the command's own before the Context's.
    own = with_context.__dict__.pop("__click_params__", [])
    flags = [
        click.option(
            "--context",
            "context_file",
            type=FILE,
            help="A TOML or JSON file of the options below. Flags win over it.",
        ),
        *(_flag(name, field) for name, field in fields.items()),
        *(
            click.option(
                flag,
                name,
                multiple=True,
                metavar="BACKEND.KEY=VALUE",
                help=Context.model_fields[name].description,
            )
            for name, flag in _TABLES.items()
        ),
    ]
    for flag in reversed(flags):
        flag(with_context)
    with_context.__dict__["__click_params__"] += own
    return with_context


def _dimensions(_: object, __: object, assignments: tuple[str, ...]) -> dict[str, int]:
    pairs = [assignment.rpartition("=")[::2] for assignment in assignments]
    if not all(name and size.isdecimal() for name, size in pairs):
        raise click.BadParameter("expected NAME=SIZE, such as batch=4")
    return {name: int(size) for name, size in pairs}


def random_input_flags(command: Command) -> Command:
    seed = click.option(
        "--seed", type=click.IntRange(min=0), default=0, help="For random inputs.  [default: 0]"
    )
    dimension = click.option(
        "--dim",
        "dimensions",
        multiple=True,
        metavar="NAME=SIZE",
        callback=_dimensions,
        help="The size of a named dimension in random inputs.  [default: 1]",
    )
    return seed(dimension(command))
