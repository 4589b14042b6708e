"""`dump_dir`: each request's inputs and outputs, as files that `hal run` can replay."""

import itertools
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hal.errors import ContextError, RunError
from hal.runtime.base import Call
from hal.storage import files

_numbers = itertools.count(1)


def _harmless(text: str) -> str:
    return re.sub(r"[^\w-]", "_", text)[:24]


class Dumper:
    def __init__(self, folder: Path, name: str | None) -> None:
        self._folder = folder
        self._name = _harmless(name or "hal")
        try:
            files.make_private_folder(folder)
        except OSError as error:
            raise ContextError(f"dump_dir {folder} can't be made: {error.strerror}") from None
        if not os.access(folder, os.W_OK | os.X_OK):
            raise ContextError(f"dump_dir {folder} can't be written to")

    def save_inputs(self, feeds: Mapping[str, Any], call: Call | None) -> str:
        """Before the run, which may crash. Gives the prefix for the request's outputs."""
        # Containers that share a folder often share a process id too.
        unique = f"{time.strftime('%Y%m%dT%H%M%S')}-{next(_numbers):06}-{os.urandom(3).hex()}"
        prefix = "-".join(filter(None, [self._name, unique, _harmless((call and call.tag) or "")]))
        self._save(f"{prefix}.inputs.npz", feeds)
        return prefix

    def save_outputs(self, prefix: str, outputs: Mapping[str, Any]) -> None:
        self._save(f"{prefix}.outputs.npz", outputs)

    def _save(self, name: str, arrays: Mapping[str, Any]) -> None:
        from hal.storage import npz

        try:
            npz.write_arrays(self._folder / name, arrays)
        except OSError as error:
            raise RunError(f"can't write to dump_dir {self._folder}: {error.strerror}") from None
