"""The times of a run's nodes. The runtime gives them once for a session, and only in a file."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

_KERNEL = "_kernel_time"
_LAST_PART = re.compile(r"(/[^/]*|_token_\d+|_(bn_|mul_)?nchwc|_quant)$")


def model_name(name: str, known: Mapping[str, str]) -> str | None:
    """An optimiser names what it makes after a node or a value, with parts added at the end."""
    name = name if name in known else name.removeprefix("fused ")
    while name not in known:
        name, shortened = _LAST_PART.subn("", name, 1)
        if not shortened:
            return None
    return known[name]


def _timed(event: Mapping[str, Any], start: int, names: Mapping[str, str]) -> dict[str, Any]:
    own = event["name"].removesuffix(_KERNEL)
    return {
        "name": model_name(own, names) or own,
        "op_type": event["args"]["op_name"],
        "start": (event["ts"] - start) / 1e6,
        "duration": event["dur"] / 1e6,
    }


class Recording:
    """A session that collects times. Its file is unlinked at once where the system allows that."""

    def __init__(self, make: Callable[..., Any]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="hal-", ignore_cleanup_errors=True)
        with self._folder as folder:
            prefix = os.fsencode(os.path.join(folder, "times"))
            self.session = make(enable_profiling=True, profile_file_prefix=prefix)
            self._file = open(os.path.join(folder, os.listdir(folder)[0]), "rb")  # noqa: SIM115

    def runs(self, names: Mapping[str, str]) -> list[dict[str, Any]]:
        """It ends the recording. An event's `run` counts back from the last."""
        self.session.end_profiling()
        runs: list[list[dict[str, Any]]] = []
        kernels: list[Any] = []
        # A run's own event follows those of its nodes.
        for event in json.loads(self._file.read().decode(errors="replace"), strict=False):
            if event["name"].endswith(_KERNEL):
                kernels.append(event)
            elif event["name"] == "model_run" and kernels:
                runs.append(
                    [_timed(k, event["ts"], names) for k in kernels if k["ts"] >= event["ts"]]
                )
                kernels = []
        return [{**node, "run": age} for age, run in enumerate(reversed(runs)) for node in run]

    def close(self) -> None:
        self.session.end_profiling()
        self._file.close()
        self._folder.cleanup()
