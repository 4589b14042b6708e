"""Making an environment from conda-forge, or from this machine's mirror of it, with no conda."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import rattler
import yaml

from hal.plugin import Progress

_NAME = "conda-forge"
# In conda's own order, in which later files win.
_CONFIGURATION_FILES = (
    "/etc/conda/.condarc",
    "/etc/conda/condarc",
    "$CONDA_ROOT/.condarc",
    "$XDG_CONFIG_HOME/conda/.condarc",
    "~/.config/conda/.condarc",
    "~/.conda/.condarc",
    "~/.condarc",
    "~/.mambarc",
    "$CONDA_PREFIX/.condarc",
    "$CONDARC",
)


def _conda_settings() -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in _CONFIGURATION_FILES:
        path = os.path.expanduser(os.path.expandvars(name))
        if os.path.isfile(path) and os.access(path, os.R_OK):
            with open(path, "rb") as file:
                settings |= yaml.safe_load(file) or {}
    if alias := os.environ.get("CONDA_CHANNEL_ALIAS"):
        settings["channel_alias"] = alias
    return settings


def channel() -> str:
    """conda-forge's address as conda or mamba is configured here, or else its bare name."""
    settings = _conda_settings()
    bases = [(settings.get("custom_channels") or {}).get(_NAME), settings.get("channel_alias")]
    addresses = [
        *(settings.get("mirrored_channels") or {}).get(_NAME, ()),
        *(url for url in settings.get("channels") or () if url.rstrip("/").endswith(f"/{_NAME}")),
        *(f"{base.rstrip('/')}/{_NAME}" for base in bases if base),
    ]
    return os.path.expandvars(addresses[0]) if addresses else _NAME


class _Reporter:
    """Counts the packages that are in place, and lets rattler's other events pass."""

    def __init__(self, progress: Progress, total: int) -> None:
        self._progress = progress
        self._total = total
        self._done = 0

    def on_link_complete(self, index: int) -> None:
        self._done += 1
        self._progress("Installing Python", self._done, self._total)

    def __getattr__(self, event: str) -> Callable[..., Any]:
        return lambda *arguments: 0


async def create(prefix: Path, packages: Sequence[str], cache: Path, progress: Progress) -> None:
    progress("Reading conda-forge's index")
    client = rattler.Client.from_config(rattler.Config.load_from_default_locations("rattler"))
    records = await rattler.solve(
        [channel()],
        packages,
        gateway=rattler.Gateway(cache_dir=cache / "index", client=client),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    progress("Installing Python", 0, len(records))
    await rattler.install(
        records,
        prefix,
        cache_dir=cache / "packages",
        client=client,
        execute_link_scripts=False,
        show_progress=False,
        reporter=_Reporter(progress, len(records)),
    )
