"""What became of a job's files, and when failures have gone on for long enough to stop."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from hal.errors import Error
from hal.progress import Progress
from hal.tools.folders.executor import Setup

PATIENCE = 32
"""This many files in a row that fail alike suggest a fault that isn't their own."""
MAX_LISTED = 10_000
_FEWEST_TO_SUM_UP = 8
_LONGEST_MESSAGE = 2000
_SECONDS_BETWEEN_UPDATES = 0.1


@dataclass(frozen=True)
class Failure:
    input: str
    """The file's path from the input folder."""
    error: str
    """The name of a `hal.Error`."""
    message: str


@dataclass
class FolderRun:
    """What `hal.run_folder` did."""

    inputs: int = 0
    written: int = 0
    kept: int = 0
    """Outputs of an earlier run that were still right."""
    failed: int = 0
    ignored: int = 0
    """Files in the input folder that aren't inputs, hidden ones apart."""
    leftovers: int = 0
    """Outputs of earlier runs that this one neither kept nor replaced."""
    failures: list[Failure] = field(default_factory=list)
    """The first 10,000."""
    setups: dict[str, Setup] = field(default_factory=dict)
    """The backend, report and placement, under "here" or under each Dask worker's address."""


class Tally:
    def __init__(
        self, result: FolderRun, progress: Progress, on_failure: Callable[[Failure], object] | None
    ) -> None:
        self.result = result
        self.streak = 0
        self._cause: object = None
        self._progress, self._on_failure = progress, on_failure
        self._unreported: list[Failure] = []
        self._next_update = 0.0

    def succeeded(self, kept: bool) -> None:
        self.result.kept += kept
        self.result.written += not kept
        self.streak = 0
        self.flush()

    def failed(self, name: str, error: Error) -> None:
        failure = Failure(name, type(error).__name__, str(error)[:_LONGEST_MESSAGE])
        self.result.failed += 1
        if len(self.result.failures) < MAX_LISTED:
            self.result.failures.append(failure)
        cause = (failure.error, re.sub(r"[0-9]+", "", failure.message))
        self.streak, self._cause = self.streak + 1 if cause == self._cause else 1, cause
        self._unreported.append(failure)
        # While every file has failed alike, one message may yet stand for them all.
        if self.result.written or self.result.kept or self.streak != self.result.failed:
            self.flush()

    def is_systematic(self) -> bool:
        return self.streak >= min(PATIENCE, max(self.result.inputs, _FEWEST_TO_SUM_UP))

    def flush(self) -> None:
        while self._unreported:
            failure = self._unreported.pop(0)
            if self._on_failure:
                self._on_failure(failure)
        result = self.result
        done = result.written + result.kept + result.failed
        if (now := time.monotonic()) >= self._next_update or done == result.inputs:
            self._next_update = now + _SECONDS_BETWEEN_UPDATES
            self._progress("Running", done, result.inputs)
