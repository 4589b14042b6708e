"""Arm NN for arm64, with CpuAcc, under qemu."""

import filelock

from hal.progress import silent
from hal_armnn import emulator


def arm64_python(lanes_folder, name="python"):
    """The value for the `armnn` backend's `python` option. It is installed on first use."""
    with filelock.FileLock(lanes_folder / "arm64.lock"):
        return str(emulator.install(lanes_folder / "arm64", silent).with_name(name))
