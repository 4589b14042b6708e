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


class Recording:
    """A session that collects times. Its file is unlinked at once where the system allows that."""

    def __init__(self, make: Callable[..., Any]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="hal-", ignore_cleanup_errors=True)
        with self._folder as folder:
            prefix = os.fsencode(os.path.join(folder, "times"))
            self.session = make(enable_profiling=True, profile_file_prefix=prefix)
            self._file = open(os.path.join(folder, os.listdir(folder)[0]), "rb")  # noqa: SIM115

    def last_run(self, names: Mapping[str, str]) -> list[dict[str, Any]]:
        """It ends the recording."""
        self.session.end_profiling()
        events = json.loads(self._file.read().decode(errors="replace"), strict=False)
        start = max((event["ts"] for event in events if event["name"] == "model_run"), default=0)
        return [
            {
                "name": model_name(own := event["name"].removesuffix(_KERNEL), names) or own,
                "op_type": event["args"]["op_name"],
                "start": (event["ts"] - start) / 1e6,
                "duration": event["dur"] / 1e6,
            }
            for event in events
            if event["name"].endswith(_KERNEL) and event["ts"] >= start
        ]

    def close(self) -> None:
        self.session.end_profiling()
        self._file.close()
        self._folder.cleanup()
