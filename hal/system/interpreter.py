"""A Python that can run a worker."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self


@dataclass(frozen=True)
class Interpreter:
    """How to start the Python that has the runtime."""

    command: tuple[str, ...]
    """What stands before the script's path: `python`, perhaps behind a loader or an emulator."""

    environment: Mapping[str, str | None] = field(default_factory=dict, hash=False)
    """Variables to set, or with None to remove."""

    @classmethod
    def current(cls) -> Self:
        return cls((sys.executable,), {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))})

    def full_environment(self) -> dict[str, str]:
        """All the variables to start it with."""
        merged: dict[str, str | None] = {
            **os.environ,
            # This interpreter's packages would break one of another version.
            "PYTHONPATH": None,
            "PYTHONHOME": os.environ.get("PYTHONHOME") if self == self.current() else None,
            # A runtime may crash at import if its warnings are made errors.
            "PYTHONWARNINGS": None,
            "PYTHONUNBUFFERED": "1",
            # NumPy's own pool would only compete with the runtime's.
            "OPENBLAS_NUM_THREADS": "1",
            **self.environment,
        }
        return {name: value for name, value in merged.items() if value is not None}

    def __str__(self) -> str:
        return self.command[-1]
