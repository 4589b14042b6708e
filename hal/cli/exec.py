"""`hal exec`: run a program with its ONNX Runtime sessions on hal."""

from __future__ import annotations

import json
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from hal import compat
from hal.cli.command import ContextCommand
from hal.cli.flags import backend_flag
from hal.errors import ContextError, printable

if TYPE_CHECKING:
    from hal.config.context import Context

_STARTUP = str(Path(compat.__file__).with_name("startup"))


class _Exec(ContextCommand):
    passes_none = True


def _environment(backend: str | None, context: Context | None, quiet: bool) -> dict[str, str]:
    if backend is not None:
        from hal.config import registry

        backend = registry.plugin(backend).name
    chosen = {
        "backend": backend,
        "context": context and context.to_json(),
        "quiet": quiet,
        # For a program in another environment. The first folder is only that of this script.
        "python": sys.executable,
        "abi": sys.implementation.cache_tag,
        "path": sys.path[0 if sys.flags.safe_path else 1 :],
    }
    return {
        **os.environ,
        "HAL_EXEC": json.dumps(chosen),
        "ORT_DISABLE_TELEMETRY": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")])),
    }


def _become(command: tuple[str, ...], environment: dict[str, str]) -> None:
    if sys.platform == "win32":
        import subprocess

        signal.signal(signal.SIGINT, lambda *_: None)  # The console sends it to the program too.
        sys.exit(subprocess.call(command, env=environment))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvpe(command[0], command, environment)


@click.command("exec", cls=_Exec, context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@backend_flag
@click.option("-q", "--quiet", is_flag=True, help="Don't say where each model runs.")
def exec_(
    command: tuple[str, ...], backend: str | None, context: Context | None, quiet: bool
) -> None:
    """Run a Python program, and its children, with their ONNX Runtime sessions on hal.

    As in `hal exec -b openvino -- python app.py`. Flags win over the program's own SessionOptions
    and providers. Its output and exit status are its own.
    """
    if (
        context
        and context.tuned_file
        and context.tuning_mode == "use"
        and not context.tuned_file.exists()
    ):
        raise ContextError(f"there is no tuned file {context.tuned_file}")
    environment = _environment(backend, context, quiet)
    try:
        _become(command, environment)
    except OSError as error:
        problem = f"can't run {command[0]}: {error.strerror}"
        if command[0].endswith(".py") and os.path.isfile(command[0]):
            problem += f". Name its interpreter: hal exec -- python {command[0]}"
        click.echo(printable(f"Error: {problem}"), err=True)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)  # As a shell does.
