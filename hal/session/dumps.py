"""What is kept of requests: all of each in `dump_dir`, and a sample of inputs in `record_dir`."""

import itertools
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hal.errors import ContextError, RunError
from hal.plugin.request import Request
from hal.runtime.base import Call
from hal.session.plan import Plan
from hal.session.scheduling.batching import Results
from hal.storage import files
from hal.system import forking
from hal.tensors import Feeds

_numbers = itertools.count(1)


def _harmless(text: str) -> str:
    return re.sub(r"[^\w-]", "_", text)[:24]


def _prepare(folder: Path) -> None:
    try:
        files.make_private_folder(folder)
    except OSError as error:
        raise ContextError(f"dump_dir {folder} can't be made: {error.strerror}") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise ContextError(f"dump_dir {folder} can't be written to")


def _save(path: Path, arrays: Mapping[str, Any]) -> None:
    with forking.postponed():
        from hal.storage import npz

    try:
        npz.write_arrays(path, arrays)
    except OSError as error:
        raise RunError(f"can't write to dump_dir {path.parent}: {error.strerror}") from None


class Dumper:
    request: Request
    """Whose report tells of a recording that fails. The session sets it."""

    def __init__(self, plan: Plan) -> None:
        self._folder = plan.context.dump_dir
        self._name = _harmless(plan.context.name or "hal")
        self._recorder = None
        if self._folder:
            _prepare(self._folder)
        if plan.context.record_dir:
            from hal.session.recording import Recorder

            self._recorder = Recorder(plan, plan.context.record_dir)

    def around(
        self, run: Callable[[], Results], requests: Sequence[Feeds], call: Call | None
    ) -> Results:
        """The inputs are saved before the run, which may crash."""
        prefixes = [self._save_inputs(feeds, call) for feeds in requests]
        results = run()
        for index, (prefix, feeds) in enumerate(zip(prefixes, requests, strict=True)):
            # Only a request that succeeded is recorded, since tuning runs every sample.
            if not isinstance(results[index], Exception):
                self._save_outputs(prefix, feeds, results[index])
        return results

    def _save_inputs(self, feeds: Feeds, call: Call | None) -> str:
        if not self._folder:
            return ""
        # Containers that share a folder often share a process id too.
        unique = f"{time.strftime('%Y%m%dT%H%M%S')}-{next(_numbers):06}-{os.urandom(3).hex()}"
        prefix = "-".join(filter(None, [self._name, unique, _harmless((call and call.tag) or "")]))
        _save(self._folder / f"{prefix}.inputs.npz", feeds)
        return prefix

    def _save_outputs(self, prefix: str, feeds: Feeds, outputs: Any) -> None:
        if self._folder:
            _save(self._folder / f"{prefix}.outputs.npz", outputs)
        if self._recorder and (failure := self._recorder.add(feeds)):
            self.request.unsupported("record_dir", failure)
            self.request.report.warn(failure)
