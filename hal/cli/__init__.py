"""The `hal` command. Each subcommand is imported only when it is used."""

import gc
import importlib
import io
import sys
import warnings
from typing import Any

import click

from hal.errors import ContextError, Error, printable

_COMMANDS = {
    "backends": "hal.cli.backends:backends",
    "bench": "hal.cli.bench:bench",
    "cache": "hal.cli.cache:cache",
    "compare": "hal.cli.compare:compare",
    "embed": "hal.cli.embed:embed",
    "exec": "hal.cli.exec:exec_",
    "install": "hal.cli.backends:install",
    "profile": "hal.cli.profile:profile",
    "run": "hal.cli.run:run",
    "tune": "hal.cli.tune:tune",
}
_ALLOCATIONS_PER_COLLECTION = 50_000  # Collecting during imports finds nothing, and slows a start.


def _more_commands() -> dict[str, Any]:
    from importlib import metadata

    return {item.name: item for item in metadata.entry_points(group="hal.commands")}


def _show_warning(message: Warning | str, *details: object) -> None:
    click.echo(f"Warning: {printable(str(message))}", err=True)


class _Commands(click.Group):
    def main(self, *arguments: Any, **keywords: Any) -> Any:
        thresholds = gc.get_threshold()
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        try:
            return super().main(*arguments, **keywords)
        finally:
            gc.set_threshold(*thresholds)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*_COMMANDS, *_more_commands()})

    def get_command(self, ctx: click.Context, cmd_name: str) -> Any:
        if cmd_name in _COMMANDS:
            module, _, name = _COMMANDS[cmd_name].partition(":")
            return getattr(importlib.import_module(module), name)
        entry_point = _more_commands().get(cmd_name)
        return entry_point and entry_point.load()

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise  # Click ends quietly for this.
            except (Error, OSError) as error:
                failure = click.ClickException(printable(str(error)))
                failure.exit_code = 2 if isinstance(error, ContextError) else 1  # type: ignore[misc, unused-ignore]
                raise failure from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="inference-hal")
def main() -> None:
    """Run neural networks on any inference runtime."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Its encoding may lack a name's letters.
