"""`hal cache`."""

import time
from pathlib import Path

import click

from hal.cli.flags import FILE, json_flag
from hal.cli.terminal import megabytes, show_json, show_table
from hal.storage import files
from hal.storage.cache import Cache


@click.command()
@click.argument("action", type=click.Choice(["list", "size", "clear"]), default="list")
@click.option("--cache-dir", type=FILE, help="A cache other than the default one.")
@json_flag
def cache(action: str, cache_dir: Path | None, as_json: bool) -> None:
    """List, measure or clear the cache of converted networks."""
    store = Cache(cache_dir or files.cache_folder())
    if action == "clear":
        store.clear()
    entries = list(store.listings())
    size = sum(entry.bytes for entry in entries)
    if as_json and action == "list":
        show_json([vars(entry) for entry in entries])
    elif as_json:
        show_json({"folder": store.folder, "entries": len(entries), "bytes": size})
    elif action == "clear" and not entries:
        click.echo(f"Cleared {store.folder}")
    elif action == "clear":
        click.echo(f"Cleared {store.folder}, but for {megabytes(size)} in use or read-only")
    else:
        if action == "list" and entries:
            show_table(
                ("Model", "Backend", "Size", "Last used"),
                (
                    (
                        entry.model,
                        entry.backend or "(any)",
                        megabytes(entry.bytes),
                        time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used)),
                    )
                    for entry in entries
                ),
            )
        click.echo(f"{megabytes(size)} in {len(entries)} entries, in {store.folder}")
