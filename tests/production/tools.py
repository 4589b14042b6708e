"""Programs that tests need and the machine may lack."""

import asyncio
import shutil

from filelock import FileLock

from hal.progress import silent
from hal_mindspore_lite import conda_forge


def from_conda_forge(lanes_folder, name, *packages):
    """The `bin` folder of a private environment, which is made on first use."""
    prefix = lanes_folder / name
    with FileLock(lanes_folder / f"{name}.lock"):
        if not (prefix / "ready").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            downloads = lanes_folder / f"{name}.downloads"
            asyncio.run(conda_forge.create(prefix, packages, downloads, silent))
            shutil.rmtree(downloads)
            (prefix / "ready").touch()
    return prefix / "bin"
