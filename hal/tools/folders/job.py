"""`hal.run_folder`: which files need running, and what to do with each outcome."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from hal import errors
from hal.config.context import Context, checked_context
from hal.config.run_options import RunOptions
from hal.errors import ContextError, Error, InputError, RunError
from hal.loading import load
from hal.model import ModelSource
from hal.progress import Progress, silent
from hal.storage import files
from hal.tools.folders.executor import Executor, SessionExecutor, Task
from hal.tools.folders.listing import InputFolder
from hal.tools.folders.outputs import OutputFolder, Write, name_digest
from hal.tools.folders.tally import PATIENCE, Failure, FolderRun, Tally

if TYPE_CHECKING:
    import distributed

_FATAL_ERRORS = (
    errors.BackendUnavailableError,
    errors.ContextError,
    errors.MismatchError,
    errors.ModelError,
)
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)


def run_folder(
    model: ModelSource,
    inputs: str | os.PathLike[str],
    outputs: str | os.PathLike[str],
    backend: str | None = None,
    context: Context | None = None,
    *,
    options: RunOptions | None = None,
    scheduler: str | distributed.Client | None = None,
    keep_going: bool = False,
    progress: Progress = silent,
    on_failure: Callable[[Failure], object] | None = None,
) -> FolderRun:
    """Run a model on each `.npz` and `.npy` file under `inputs`, and write an `.npz` for each.

    Outputs that are still right are kept, so calling it again resumes. A bad file is listed in the
    result and passed to `on_failure`. A fault that would fail every file raises, unless
    `keep_going` is set. With `scheduler`, an address or a client, it runs on that Dask cluster.
    """
    return Coordinator(Path(inputs), Path(outputs), keep_going, progress, on_failure).run(
        model, backend, checked_context(context), options, scheduler
    )


@contextlib.contextmanager
def _local_executor(
    model: ModelSource, backend: str | None, context: Context, options: RunOptions | None
) -> Iterator[Executor]:
    with load(model, backend, context) as session:
        yield SessionExecutor(session, options)


class Coordinator:
    def __init__(
        self,
        inputs: Path,
        outputs: Path,
        keep_going: bool,
        progress: Progress,
        on_failure: Callable[[Failure], object] | None,
    ) -> None:
        if outputs.exists() and not outputs.is_dir():
            raise ContextError(f"{outputs} is a file: a folder of inputs needs a folder of outputs")
        progress("Listing the inputs")
        self._inputs = InputFolder(inputs, outputs, PATIENCE)
        self._outputs = OutputFolder(outputs, self._inputs)
        self.result = FolderRun(inputs=self._inputs.count, ignored=self._inputs.ignored)
        self._tally = Tally(self.result, progress, on_failure)
        self._keep_going, self._progress = keep_going, progress
        self._last_success: str | None = None
        """An input that has worked."""
        self._untried = set(self._inputs.sample)
        self._outdated: list[str] = []

    def run(
        self,
        model: ModelSource,
        backend: str | None,
        context: Context,
        options: RunOptions | None,
        scheduler: str | distributed.Client | None,
    ) -> FolderRun:
        if context.dump_dir and self._inputs.holds(Path(os.path.realpath(context.dump_dir))):
            raise ContextError(
                "dump_dir is in the input folder, so the job would run its own dumps"
            )
        if scheduler is None:
            running = _local_executor(model, backend, context, options)
        else:
            from hal.tools.folders.cluster import cluster_executor

            running = cluster_executor(scheduler, model, backend, context, options, self._progress)
        self._progress("Loading the model")
        with running as self._executor, self._outputs.held():
            self._digests = self._executor.digests()
            try:
                self._executor.run(self._tasks(), self._deliver)
            finally:
                self.result.setups = self._executor.setups()
            ours = self.result.written + self.result.kept
            self.result.inputs = ours + self.result.failed  # Some may have come or gone meanwhile.
            self._tally.flush()
            if self._outputs.used_before:
                self.result.leftovers = self._outputs.count_beyond(ours)
        return self.result

    def _tasks(self) -> Iterator[Task]:
        # The sample is first, so that a job isn't given up for a single subfolder of bad files.
        sample = set(self._inputs.sample)
        rest = (name for name in self._inputs if name not in sample)
        for name in itertools.chain(self._inputs.sample, rest):
            try:
                task = self._task(name)
                with _output_errors():
                    self._outputs.prepare(task.output)
                    provenance = self._outputs.provenance(task.output)
            except InputError as error:
                self._fail(name, error)
                continue
            current = (
                provenance
                and provenance.input == task.input_digest
                and provenance.setup in self._digests
            )
            if current and self._outputs.is_whole(task.output):
                self._succeed(name, kept=True)
            else:
                yield task

    def _task(self, name: str) -> Task:
        # Read once, so that the digest is of the very bytes that are run.
        content, output = self._inputs.read(name), self._inputs.output_name(name)
        return Task(name, output, content, files.digest_bytes(content), name_digest(output))

    def _deliver(self, task: Task, outcome: Write | Error) -> None:
        if isinstance(outcome, _FATAL_ERRORS):
            raise type(outcome)(f"stopped at {task.name}: {outcome}") from None
        if isinstance(outcome, Error):
            self._fail(task.name, outcome)
            return
        try:
            with _output_errors():
                self._outputs.write(task.output, outcome)
        except InputError as error:
            self._fail(task.name, error)
        else:
            self._succeed(task.name, kept=False)

    def _succeed(self, name: str, kept: bool) -> None:
        self._last_success = name
        while self._outdated:
            self._outputs.remove(self._outdated.pop())
        self._tally.succeeded(kept)

    def _fail(self, name: str, error: Error) -> None:
        self._untried.discard(name)
        if os.path.basename(name):  # Otherwise it is a subfolder that can't be listed.
            self._drop_old_output(name)
        self._tally.failed(name, error)
        if not self._tally.is_systematic():
            return
        if not self._keep_going and not self._anything_works():
            raise type(error)(
                f"stopped, as {self._tally.streak} files in a row failed like {name}: {error}\n"
                "To try every file all the same, use --keep-going, or keep_going=True in Python."
            ) from None
        self._tally.streak = 0
        self._tally.flush()

    def _drop_old_output(self, name: str) -> None:
        """So that it isn't taken for this job's. A wrong model, where nothing works, drops none."""
        with contextlib.suppress(InputError, OSError):
            self._outputs.prepare(output := self._inputs.output_name(name))
            if provenance := self._outputs.provenance(output):
                if self._last_success or provenance.setup in self._digests:
                    self._outputs.remove(output)
                else:
                    self._outdated.append(output)

    def _anything_works(self) -> bool:
        """Tries an input that has worked or, before any has, those of the sample that are left."""
        outcomes: list[Write | Error] = []
        for name in [self._last_success] if self._last_success else self._untried:
            with contextlib.suppress(InputError):
                self._executor.run([self._task(name)], lambda _, made: outcomes.append(made))
                if not isinstance(outcomes[-1], Error):
                    return True
        return False


@contextlib.contextmanager
def _output_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _DISK_FAULTS:
            raise RunError(
                f"stopped, as the outputs can't be written: {error.strerror}. "
                "Once that is put right, the same job resumes"
            ) from None
        raise InputError(f"its output can't be written: {error.strerror}") from None
