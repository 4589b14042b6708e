"""Flags that commands share."""

from collections.abc import Callable
from pathlib import Path

import click

from hal.cli.terminal import reserve_stdout

Command = Callable[..., None]
FILE = click.Path(path_type=Path)

backend_flag = click.option(
    "-b",
    "--backend",
    metavar="NAME",
    help="See `hal backends`.  [default: onnxruntime, or litert for .tflite]",
)
json_flag = click.option(
    "--json", "as_json", is_flag=True, callback=reserve_stdout, help="Print JSON, for scripts."
)


BARE = "\0"
"""Stands for the value of a flag that was given none. No argument can hold it."""


class SectionFlag(click.Option):
    """A flag that `--help` lists under a heading of its own."""

    section: str
    may_be_bare = False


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
        help="The size of a dimension in random inputs, by name or as INPUT:AXIS.  [default: 1]",
    )
    return seed(dimension(command))
