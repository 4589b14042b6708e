"""`hal backends` and `hal install`."""

import click

import hal
from hal.cli.flags import json_flag
from hal.cli.terminal import progress_bar, show_json, show_table
from hal.runtime import catalogue


def _devices(info: catalogue.BackendInfo) -> str:
    return ", ".join([*info.devices, *(f"{name} (emulated)" for name in info.emulated_devices)])


@click.command()
@json_flag
def backends(as_json: bool) -> None:
    """List the backends, and say how to get the missing ones."""
    found = hal.backends()
    if as_json:
        show_json([vars(info) for info in found])
        return
    rows = (
        (
            b.name,
            "yes" if b.available else "no",
            b.version,
            _devices(b),
            " ".join(b.formats),
            b.reason,
        )
        for b in found
    )
    show_table(("Backend", "Available", "Version", "Devices", "Formats", "Reason"), rows)


@click.command()
@click.argument("name")
@click.option("--force", is_flag=True, help="Install anew, even if a working copy is there.")
@json_flag
def install(name: str, force: bool, as_json: bool) -> None:
    """Download a private copy of a backend's runtime.

    It needs no root, and writes only under your data folder, or HAL_HOME if that is set.
    """
    with progress_bar() as progress:
        info = catalogue.install(name, force=force, progress=progress)
    if as_json:
        show_json(vars(info))
    else:
        click.echo(f"{info.name} {info.version} is ready.")
