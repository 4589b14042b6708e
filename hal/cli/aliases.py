"""The flags that plugins declare, as other spellings of options."""

import contextlib
from collections.abc import Mapping
from typing import Any

import click

from hal.cli.flags import BARE, SectionFlag
from hal.config import registry
from hal.config.backend import Backend, Flag
from hal.config.context import Context
from hal.errors import Error

_GIVEN = "hal.aliases"
Target = tuple[str | None, str]
"""A backend and one of its own options, or None and a field of the Context."""


class _Alias(SectionFlag):
    def __init__(self, backend: Backend, flag: Flag, number: int) -> None:
        self.flag = flag
        self.section, self.may_be_bare = f"Options of {backend.name}", flag.bare is not None
        shared = flag.target in Context.model_fields
        self.target: Target = (None if shared else backend.name, flag.target)
        if shared:
            meaning = f"Sets --{flag.target.replace('_', '-')}."
        else:
            meaning = backend.options.help_for(flag.target)
        super().__init__(
            [flag.spelling, f"alias_{number}"],
            metavar="VALUE" if flag.bare is None else "[=VALUE]",
            help=meaning,
            expose_value=False,
            callback=self._note,
        )

    def _note(self, ctx: click.Context, _: click.Parameter, text: str | None) -> None:
        if text is None:
            return
        spelt = self.flag.bare or "" if text == BARE else text
        try:
            value = self.flag.convert(spelt) if self.flag.convert else spelt
        except ValueError as error:
            raise click.BadParameter(str(error)) from None
        ctx.meta.setdefault(_GIVEN, []).append((self, value, text == BARE))


def add_to(command: click.Command) -> None:
    """The command's own flags come first, then plugins in order. A broken plugin has none."""
    taken = {name for param in command.params for name in (*param.opts, *param.secondary_opts)}
    for name in registry.names():
        with contextlib.suppress(Error):
            backend = registry.plugin(name).backend
            for flag in backend.flags:
                if flag.spelling not in taken:
                    taken.add(flag.spelling)
                    command.params.append(_Alias(backend, flag, len(taken)))


def values_given(fields: Mapping[str, Any]) -> dict[Target, Any]:
    """What aliases on this command line set, beside the `fields` that were set by name."""
    set_by: dict[Target, str] = {(None, name): f"--{name.replace('_', '-')}" for name in fields}
    values: dict[Target, Any] = {(None, name): value for name, value in fields.items()}
    given = click.get_current_context().meta.get(_GIVEN, [])
    for alias, value, bare in sorted(given, key=lambda item: item[2]):
        other = set_by.setdefault(alias.target, alias.flag.spelling)
        kept = values.setdefault(alias.target, value)
        if not bare and str(kept).lower() != str(value).lower():
            raise click.UsageError(f"{alias.flag.spelling} and {other} disagree: give only one")
    return values
