"""Which of a session's runs are checked, and what came of that."""

import collections
import contextlib
import copy
import dataclasses
import sys
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from hal.config import registry
from hal.config.backend import REFERENCE, reference_backend
from hal.config.command_line import how_to_compare
from hal.config.fields import PRECISION_FIELDS
from hal.errors import Error, InputError, MismatchError, RunError
from hal.plugin.request import Request
from hal.runtime.base import StandIn, closed_error
from hal.runtime.local import LocalRuntime
from hal.session.engine import EngineFactory
from hal.session.plan import Cure, Plan
from hal.session.verification.checker import (
    Checker,
    NoReference,
    Open,
    Undecided,
    Verdict,
    why_no_reference,
)
from hal.session.verification.tolerance import lossy_options, lowers_precision, precision_of
from hal.storage import files
from hal.storage.cache import CacheEntry
from hal.system import forking, greenlets
from hal.tensors import Feeds

DISTINCT_INPUTS = 3
_FAILURES = 3
_REMEMBERED = 4096
_SMALL, _LARGEST_HELD_TWICE = 16 << 20, 1 << 30
# One prepared network can be opened in ways that compute differently.
_WAYS_TO_OPEN = {
    *PRECISION_FIELDS,
    "vendor",
    "fallback",
    "force_unsupported",
    "options",
    "run_options",
}


@dataclass
class _Progress:
    """As the cache keeps it."""

    distinct: list[str] = field(default_factory=list)
    constant: list[str] = field(default_factory=list)
    stand_ins: list[str] = field(default_factory=list)
    shapes: list[str] = field(default_factory=list)
    """The shapes that have been checked."""
    new_shapes: int = 0
    mismatch: str = ""
    cure: Sequence[str] | None = None
    no_reference: str = ""


def digest_inputs(value: Any) -> str:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{value.shape}{files.digest_bytes(value.reshape(-1).view(np.uint8).data)}"
    if isinstance(value, np.ndarray | list):
        return files.digest_json(list(map(digest_inputs, getattr(value, "flat", value))))
    return repr(value)


def is_constant(feeds: Feeds) -> bool:
    arrays = [value for value in feeds.values() if getattr(value, "size", 0) > 1]
    return bool(arrays) and all((array == array.flat[0]).all() for array in arrays)


def _proves_little(feeds: Feeds, results: Sequence[Any]) -> bool:
    """A constant input, or one that gave no number at all: only NaN, or empty tensors."""

    def is_blank(result: Any) -> bool:
        if not isinstance(result, np.ndarray):
            return False
        return not (np.isfinite(result).any() if result.dtype.kind == "f" else result.size)

    return is_constant(feeds) or all(map(is_blank, results))


def _runs_like_the_reference(factory: EngineFactory) -> bool:
    """But perhaps for its optimiser."""
    request, reference = factory.request, reference_backend(factory.model.format) or REFERENCE
    return (
        (request.backend, request.device) == (reference, "cpu")
        and not factory.settings.delegated
        and request.report.in_effect("fallback") in (None, reference)
        and all(device == "cpu" for device, _ in request.places.values())
        and not lowers_precision(request)
    )


def _is_unoptimised(request: Request) -> bool:
    optimizer = registry.plugin(request.backend).backend.optimizer
    return not optimizer or optimizer.off.items() <= dict(request.options).items()


def _switched_off(cures: Sequence[Cure]) -> str:
    return "".join(f"; {cure} is switched off, as it miscomputed this model" for cure in cures)


def start_verifying(
    plan: Plan, factory: EngineFactory, entry: CacheEntry | None, open_plan: Open
) -> "Verifier | None":
    """Report what will become of `verify`, and give a verifier if there is work for one."""
    request, model = factory.request, factory.model
    if not request.context.verify:
        request.applied("verify")
    elif plan.lossy:
        request.emulated("verify", "it was judged by its accuracy budget when it was tuned")
    elif _runs_like_the_reference(factory) and _is_unoptimised(request):
        request.applied("verify", f"this is the reference itself{_switched_off(plan.cures)}")
    elif reason := why_no_reference(model, request.context):
        request.unsupported("verify", reason, False)
    elif model.description.stateful:
        request.unsupported("verify", "the model keeps a state from one run to the next", False)
    elif model.description.random:
        request.unsupported("verify", "the model has random operators", False)
    else:
        return Verifier(plan, factory, entry, open_plan)
    return None


class Verifier:
    """The first inputs are checked before they are answered, and later ones in the background."""

    def __init__(
        self, plan: Plan, factory: EngineFactory, entry: CacheEntry | None, open_plan: Open
    ) -> None:
        # A model that tuning derived was held to the original then. Here the backend is judged.
        self._plan = plan = plan.replace(model=plan.runs)
        request, runtime = factory.request, factory.runtime
        self._factory, self._request, self._entry = factory, request, entry
        self._runtime, self._open_plan = runtime, open_plan
        # A large model's network and its reference take turns in memory, so no check comes later.
        large = plan.model.size > _LARGEST_HELD_TWICE and request.device == "cpu"
        self._make_room = runtime.unload if large and isinstance(runtime, LocalRuntime) else None
        self._precision = precision_of(request)
        specs = plan.model.description.inputs
        self._names = [spec.name for spec in specs]
        self._numeric = all(
            spec.kind == "tensor" and not spec.optional and spec.dtype and spec.dtype.kind in "biuf"
            for spec in specs
        )
        ways = {name: value for name, value in request.context if name in _WAYS_TO_OPEN}
        how = [request.device, self._precision, ways, request.tuning_results]
        self._note = f"verified-{files.digest_json(how)}"
        self._progress = _Progress(**(entry and entry.read_note(self._note)) or {})
        self._saved_inputs: Path | None = None
        self._failures: list[str] = []
        # These pass without the lock. Both are emptied by a mismatch.
        self._known_shapes: set[Hashable] = set()
        self._known_inputs: set[Hashable] = set()
        self._lock = forking.Lock()
        self._checker: Checker | None = None
        self._waiting: collections.deque[tuple[Feeds, Sequence[Any], str]] = collections.deque()
        self._thread: threading.Thread | None = None
        self._untold = False
        """A later check has found a mismatch, and the caller doesn't know yet."""
        self._closed = False
        self._report()

    @property
    def cure(self) -> Cure | None:
        """What the network has to be opened without, to be right."""
        return Cure(*self._progress.cure) if self._progress.cure else None

    def passes(self, feeds: Feeds, results: Sequence[Any]) -> bool:
        """False if the results have to be computed again, with the `cure`."""
        # Nearly every call ends at one of the two look-ups, which must cost under a microsecond.
        shapes: tuple[Any, ...] = ()
        for name in self._names:
            shapes += (getattr(feeds[name], "shape", None),)
        if shapes in self._known_shapes:
            return True
        inputs = shapes
        for name in self._names:
            inputs += ((xxh3_64_intdigest if self._numeric else digest_inputs)(feeds[name]),)
        if inputs in self._known_inputs:
            return True
        # Held during an early check, so that no other thread hands out a result before the verdict.
        with self._lock:
            progress = self._progress
            if not progress.mismatch:
                if self._has_ended:
                    _remember(self._known_shapes, shapes)
                elif len(progress.distinct) < DISTINCT_INPUTS:
                    self._check_now(feeds, results, str(shapes))
                elif self._check_later(feeds, results, str(shapes)):
                    _remember(self._known_shapes, shapes)
            if not progress.mismatch:
                if not isinstance(results, StandIn):
                    _remember(self._known_inputs, inputs)
                return True
            if not progress.cure:
                self._untold = False
                raise self._mismatch_error(feeds, results)
            self._warn_if_untold()
            return False

    @property
    def _has_ended(self) -> bool:
        return bool(self._progress.no_reference) or len(self._failures) >= _FAILURES

    def _new_checker(self, threads: int) -> Checker:
        like = self._request.context.replace(threads=threads, cores=self._request.cores)
        return Checker(self._plan, self._precision, self._open_plan, like)

    def _check_now(self, feeds: Feeds, results: Sequence[Any], shapes: str) -> None:
        progress, digest = self._progress, digest_inputs([feeds[name] for name in self._names])
        # A few of these two kinds are checked too, but passing them proves too little to count.
        tally = progress.constant if _proves_little(feeds, results) else progress.distinct
        tally = progress.stand_ins if isinstance(results, StandIn) else tally
        if digest in tally or len(tally) >= DISTINCT_INPUTS:
            return
        # A small model's reference starts no second pool of threads.
        threads = self._request.threads if self._plan.model.size > _SMALL else 1
        checker = self._checker = self._checker or self._new_checker(threads)
        try:
            with self._runtime.lent():
                verdict = None if self._closed else self._verdict(checker, feeds, results)
        except InputError as error:
            raise InputError(
                f"{self._request.backend} answered for inputs that the reference rejects: {error}"
            ) from error
        except Undecided as error:
            doubt = "a result differs from the reference's, and couldn't be judged"
            raise closed_error() if self._closed else RunError(f"{doubt}: {error}") from error
        if self._closed and not verdict:
            raise closed_error()
        if verdict and not verdict.mismatch:
            tally.append(digest)
            if tally is progress.distinct:
                progress.shapes.append(shapes)
        self._store(self._record(verdict, feeds))
        full = tally is not progress.constant and len(tally) == DISTINCT_INPUTS
        if full or progress.mismatch or self._has_ended or self._make_room:
            self._checker = None
            checker.close()
        if self._has_ended:
            self._request.report.warn_or_raise_unsupported("verify")

    def _check_later(self, feeds: Feeds, results: Sequence[Any], shapes: str) -> bool:
        """The 1st, 2nd, 4th, 8th... new shapes are checked. Says whether these are dealt with."""
        progress = self._progress
        if shapes in progress.shapes or self._make_room:
            return True
        if isinstance(results, StandIn):
            return False
        due = (progress.new_shapes + 1).bit_count() == 1
        if due and _proves_little(feeds, results):
            return False
        progress.new_shapes += 1
        if due:
            self._waiting.append(copy.deepcopy((feeds, results, shapes)))
            if self._thread and self._thread.is_alive():
                return True
            if greenlets.in_thread_pool():
                self._work()
            else:
                # No daemon: Python would abort the process if it ended inside the runtime.
                thread = threading.Thread(target=self._work, name="hal-verify", daemon=False)
                with contextlib.suppress(RuntimeError):  # None can start once Python is exiting.
                    thread.start()
                    self._thread = thread
        return True

    def _work(self) -> None:
        """On one thread of compute, and with a reference that goes when no check is waiting."""
        with contextlib.closing(self._new_checker(threads=1)) as checker:
            while True:
                with self._lock:
                    over = self._closed or self._has_ended or self._progress.mismatch
                    if over or not self._waiting:
                        self._waiting.clear()
                        self._checker = self._thread = None
                        return
                    self._checker = checker
                    feeds, results, shapes = self._waiting.popleft()
                verdict = None
                with contextlib.suppress(InputError, Undecided):  # Too late to tell that request.
                    verdict = self._verdict(checker, feeds, results)
                with self._lock:
                    if verdict:
                        self._progress.shapes.append(shapes)
                        self._untold = bool(verdict.mismatch)
                    note = self._record(verdict, feeds)
                self._store(note)  # Without the lock, or a request would wait for the disk.

    def _verdict(self, checker: Checker, feeds: Feeds, results: Sequence[Any]) -> Verdict | None:
        """None if the reference gave no answer, which is nothing to fail a request for."""
        try:
            if self._make_room:
                self._plan.model.check_unchanged()  # Or the network couldn't be opened again.
                self._make_room()
            return checker.check(feeds, results)
        except NoReference as refusal:
            self._progress.no_reference = f"the reference refuses this model: {refusal}"
        except (Error, MemoryError, OSError) as error:
            # Whatever the plain runtime answers is answered, even if only its optimiser can.
            # And the reference for .tflite has guards that another backend may not need.
            binding = isinstance(error, InputError) and self._plan.model.format == "onnx"
            if binding and not _runs_like_the_reference(self._factory):
                raise
            if not self._closed:
                self._failures.append(str(error) or type(error).__name__)
        return None

    def _record(self, verdict: Verdict | None, feeds: Feeds) -> object:
        """Gives the note to store, if there is news."""
        progress = self._progress
        if verdict:
            self._failures.clear()
            progress.mismatch, progress.cure = verdict
        if progress.mismatch:
            self._known_shapes.clear()
            self._known_inputs.clear()
            self._save(feeds)
        self._report()
        return dataclasses.asdict(progress) if verdict or progress.no_reference else None

    def _store(self, note: object) -> None:
        if note and self._entry:
            self._entry.write_note(self._note, note)

    def _report(self) -> None:
        progress, failures = self._progress, self._failures
        cures = _switched_off([*self._plan.cures, *filter(None, [self.cure])])
        if reason := progress.no_reference or (
            failures and f"the reference failed: {failures[-1]}"
        ):
            self._request.unsupported("verify", reason + cures, False)
            return
        later = len(progress.shapes) - len(progress.distinct)
        lossy = "".join(f"; {name} lowers precision" for name in lossy_options(self._request))
        self._request.emulated(
            "verify",
            f"{len(progress.distinct)} of the first {DISTINCT_INPUTS} distinct inputs"
            f"{f', and {later} of later shapes,' if later else ''} checked against the reference, "
            f"within {self._precision.tolerance:g} of each output's scale{lossy}{cures}",
        )

    def _mismatch_error(self, feeds: Feeds, results: Sequence[Any]) -> MismatchError:
        request = self._request
        if request.context.dump_dir and not self._saved_inputs:
            # An earlier session found it, and saved nothing. These inputs may show it too.
            checker = self._new_checker(request.threads)
            with contextlib.closing(checker), contextlib.suppress(Error, NoReference, Undecided):
                if checker.check(feeds, results).mismatch:
                    self._save(feeds)
        fallback = request.report.in_effect("fallback")
        return MismatchError(
            f"{request.backend}{f', with {fallback},' if fallback else ''} miscomputes "
            f"{request.model.name}: against the reference, {self._progress.mismatch}. Use another "
            "backend, or verify=False if this difference is acceptable. "
            + how_to_compare(
                request.model.origin, request.backend, request.context, self._saved_inputs
            )
        )

    def _save(self, feeds: Feeds) -> None:
        """Apart from each request's own dump, since these may be a batch of several requests."""
        if folder := self._request.context.dump_dir:
            from hal.storage import npz

            path = folder / f"mismatch-{digest_inputs(list(feeds.values()))[:12]}.npz"
            with contextlib.suppress(OSError):  # The mismatch matters more.
                npz.write_arrays(path, feeds)
                self._saved_inputs = path

    def _warn_if_untold(self) -> None:
        if self._untold:
            self._untold = False
            name, cures = self._plan.model.name, _switched_off([self.cure] if self.cure else [])
            self._request.warn(
                f"an earlier result of {name} was wrong: {self._progress.mismatch}{cures}"
            )

    def wait(self) -> None:
        """For the later checks that are under way."""
        thread = self._thread
        if thread and thread is not threading.current_thread():
            thread.join()

    def close(self) -> None:
        """Later checks are finished, or a short-lived process would never make one.

        But not while an exception is being handled, as after Ctrl-C. A later session makes them.
        """
        self._closed = self._thread is None
        self._runtime.close()  # An early check may be hung in the session's own worker.
        try:
            if sys.exception() is None:
                self.wait()
        finally:
            self._closed = True
            if checker := self._checker:
                checker.close()
        self.wait()
        self._warn_if_untold()


def _remember(known: set[Hashable], key: Hashable) -> None:
    if len(known) >= _REMEMBERED:
        known.clear()
    known.add(key)
