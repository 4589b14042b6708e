"""A command that takes a Context, by flags that are made only when they are needed."""

import itertools
from collections.abc import Iterator
from typing import Any

import click

from hal.cli.flags import BARE, SectionFlag


class ContextCommand(click.Command):
    """Passes its function a `context`, from a flag for each field and from the plugins' flags.

    Those flags import pydantic and every plugin, which takes longer than a small model's first
    result. So they are added when the command line has a flag that the command doesn't know.
    """

    passes_none = False
    """Pass None for a Context that no flag has set, and so never import pydantic."""

    def _positions(self, args: list[str]) -> Iterator[tuple[int, click.Option | None]]:
        """Each flag's place among the arguments, and its option if it is known."""
        options = (param for param in self.params if isinstance(param, click.Option))
        known = {name: x for x in options for name in (*x.opts, *x.secondary_opts)}
        interspersed = self.context_settings.get("allow_interspersed_args", True)
        remaining = enumerate(itertools.takewhile("--".__ne__, args))
        for index, argument in remaining:
            if argument.startswith("-"):
                yield index, (option := known.get(argument.partition("=")[0]))
                if argument in known and not ((option and option.is_flag) or _may_be_bare(option)):
                    next(remaining, None)
            elif not interspersed:
                return

    def _add_flags(self, args: list[str]) -> None:
        if not all(option for _, option in self._positions(args)):
            from hal.cli import context_flags

            context_flags.add_to(self)
        if not all(option for _, option in self._positions(args)):
            from hal.cli import aliases

            aliases.add_to(self)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        self._add_flags(["--help"] if ctx.resilient_parsing else args)  # That is shell completion.
        for index, option in list(self._positions(args)):
            if _may_be_bare(option) and "=" not in args[index]:
                args[index] += f"={BARE}"  # Or click would take the next argument for its value.
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        ctx.params["context"] = None
        if "context_file" in ctx.params or not self.passes_none:
            from hal.cli.context_flags import pop_context

            ctx.params["context"] = pop_context(ctx.params)
        return super().invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self._add_flags(["--help"])
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                sections.setdefault(getattr(param, "section", "Options"), []).append(record)
        headings = list(sections)
        for heading in headings[:2] + sorted(headings[2:]):  # The backends' come last.
            with formatter.section(heading):
                formatter.write_dl(sections[heading])


def _may_be_bare(option: click.Option | None) -> bool:
    return isinstance(option, SectionFlag) and option.may_be_bare
