"""The `hal compare` command line that repeats a comparison."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hal.config.context import Context
from hal.config.fields import SCHEDULING_FIELDS

NO_BEARING_ON_RESULTS = (
    *("verify", "strict", "verbose", "name", "dump_dir", "profiling", "cache", "cache_dir"),
    *("record_dir", *SCHEDULING_FIELDS),
)
# A plan's context has what tuning chose, and a derived model is in no tuned file.
TUNING = ("tuned_file", "tuning_mode", "tuning_level", "tuning_goal")
_TABLES = {"options": "--option", "run_options": "--run-option"}


def _spelt(value: Any) -> str:
    if isinstance(value, Mapping):
        return json.dumps(value, default=os.fspath)
    if isinstance(value, list | tuple):
        return ",".join(map(_spelt, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def flags(context: Context, *backends: str) -> Iterator[str]:
    """The arguments that set all that can change the results on these backends."""
    for name, value in context.without(*NO_BEARING_ON_RESULTS).given().items():
        spelling = name.replace("_", "-")
        if name in _TABLES:
            for backend, entries in value.items():
                for key, entry in entries.items():
                    if entry is not None and backend in (*backends, context.fallback):
                        yield from (_TABLES[name], f"{backend}.{key}={_spelt(entry)}")
        elif isinstance(value, bool):
            yield f"--{spelling}" if value else f"--no-{spelling}"
        elif value is not None:
            yield from (f"--{spelling}", _spelt(value))


def _quoted(argument: str) -> str:
    """Control codes and bytes that aren't text are escaped, or printing would change them."""
    if argument.isprintable():
        return shlex.quote(argument)
    plain = set(range(32, 127)) - set(b"'\\")
    return (
        "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(argument)) + "'"
    )


def command_line(*arguments: object) -> str:
    return " ".join(["hal", "compare", *(_quoted(str(argument)) for argument in arguments)])


def how_to_compare(
    model: Path | None, backend: str, context: Context, inputs: Path | None = None
) -> str:
    """The end of a MismatchError's message, whose last line is a command."""
    lacking = []
    if model is None:
        lacking.append("the model as MODEL.onnx")
    if inputs is None:
        lacking.append("the inputs as INPUTS.npz (dump_dir saves them for you)")
    command = command_line(
        *(model or "MODEL.onnx", inputs or "INPUTS.npz", "-b", backend),
        *flags(context.without(*TUNING), backend),
    )
    first = f"save {' and '.join(lacking)}, then " if lacking else ""
    return f"To find the node at fault, {first}run:\n  {command}"
