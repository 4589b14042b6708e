"""One check of a result against the reference, and the search for the optimiser pass at fault."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from hal.config import registry
from hal.config.backend import REFERENCE, reference_backend
from hal.config.context import Context
from hal.errors import (
    BackendUnavailableError,
    Error,
    InputError,
    MismatchError,
    ModelError,
    UnsupportedError,
)
from hal.model import Model, read_model
from hal.runtime.base import Call, Compute, StandIn, closed_error
from hal.runtime.connect import locate
from hal.session.difference import disagreement
from hal.session.plan import Cure, Plan
from hal.session.verification.tolerance import Precision, Tensors, excess, tensors_of
from hal.storage.cache import Cache
from hal.system import forking
from hal.tensors import Feeds

if TYPE_CHECKING:
    import onnx

    from hal.session.verification.probes import Decision, Probes


class Opened(Protocol):
    @property
    def compute(self) -> Compute: ...

    @property
    def close(self) -> Callable[[], None]: ...


Open = Callable[[Plan], Opened]
"""`open_runner`, which is handed in because it starts verification in its turn."""

_LONGEST_SEARCH = 20
_SHARED = ("threads", "cores", "cache", "cache_dir", "verbose")
_SHARED_OPTIONS = ("python", "custom_op_libraries")


class NoReference(Exception):
    """The reference can never run this model."""


class Undecided(Exception):
    """A result is beyond the tolerance, and the machine failed before it could be judged."""


class Verdict(NamedTuple):
    mismatch: str = ""
    cure: Cure | None = None


def why_no_reference(model: Model, like: Context) -> str:
    if not (backend := reference_backend(model.format)):
        return f"the reference can't run .{model.format} models"
    try:
        if backend != REFERENCE:  # That one comes with hal.
            locate(registry.plugin(backend), like.options.get(backend, {}).get("python"))
    except BackendUnavailableError as error:
        return f"the reference for .{model.format} models is missing, as {error}"
    return ""


def reference_context(like: Context, backend: str = REFERENCE) -> Context:
    """For the model as written: no optimiser, and true fp32 on the CPU.

    Of the other context it keeps what can't change results.
    """
    optimizer = registry.plugin(backend).backend.optimizer
    options = dict(optimizer.off if optimizer else {})
    own = like.options.get(backend, {})
    options |= {name: own[name] for name in _SHARED_OPTIONS if own.get(name)}
    shared = {name: value for name, value in like.given().items() if name in _SHARED}
    return Context(**shared, verify=False, options={backend: options})


def reference_plan(model: Model, like: Context) -> Plan:
    backend = reference_backend(model.format) or REFERENCE
    context = reference_context(like, backend).replace(allocator="system")
    if like.isolate or like.timeout:  # The caller doesn't trust the model with its process.
        limit = max(like.load_timeout, like.timeout or 0)
        context = context.replace(isolate=like.isolate, timeout=limit, load_timeout=limit)
    return Plan.untuned(model, backend, context).for_copy()


class Checker:
    """It opens each network on first use, and keeps it for the next check until it is closed."""

    def __init__(self, plan: Plan, precision: Precision, open_plan: Open, like: Context) -> None:
        """`like` has the threads and cores to use."""
        self._model = plan.model
        self._precision = precision
        self._open_plan = open_plan
        self._plan = plan.for_copy(
            verify=False, cache=False, profiling=False, threads=like.threads, cores=like.cores
        )
        self._reference = reference_plan(plan.model, like)
        self._networks: dict[Hashable, Callable[[Feeds], dict[str, Any]]] = {}
        self._resources = contextlib.ExitStack()
        self._lock = forking.Lock()
        self._closed = False

    @forking.postponed()
    def check(self, feeds: Feeds, results: Sequence[Any]) -> Verdict:
        """Raises InputError if the reference rejects the inputs, and any other if it fails."""
        if "reference" not in self._networks:
            try:
                self._networks["reference"] = self._open(self._reference)
            except UnsupportedError as error:
                raise NoReference(str(error).partition("\nTo run")[0]) from None
        expected = self._networks["reference"](feeds)
        names = (spec.name for spec in self._model.description.outputs)  # One may be there twice.
        actual = dict(zip(names, results, strict=True))
        try:
            self._require_repeatable(feeds, actual, expected)
            if not (mismatch := self._mismatch(self._plan, feeds, actual, expected)):
                return Verdict()
            return Verdict(mismatch, self._cure(feeds, expected, isinstance(results, StandIn)))
        except (Error, MemoryError, OSError) as error:
            raise Undecided(str(error) or type(error).__name__) from error

    def _require_repeatable(
        self, feeds: Feeds, actual: dict[str, Any], expected: dict[str, Any]
    ) -> None:
        """A custom operator may be random, or keep a state."""
        own = self._reference.context.options[self._reference.backend]
        if own.get("custom_op_libraries") and self._beyond(
            tensors_of(actual), tensors_of(expected)
        ):
            again = self._networks["reference"](feeds)
            if self._beyond(tensors_of(again), tensors_of(expected)):
                raise NoReference("its custom operators give other results on each run")

    def _open(self, plan: Plan) -> Callable[[Feeds], dict[str, Any]]:
        runner = self._open_plan(plan)
        self._keep(runner.close)
        names = [spec.name for spec in plan.model.description.outputs]
        call = Call(plan.context.timeout) if plan.context.timeout else None
        return lambda feeds: dict(zip(names, runner.compute(feeds, call), strict=True))

    def _keep(self, close: Callable[[], None]) -> None:
        with self._lock:
            self._resources.callback(close)
            if self._closed:
                self._resources.close()
                raise closed_error()

    def _run_edited(
        self, key: Hashable, plan: Plan, edit: Callable[[], onnx.ModelProto], feeds: Feeds
    ) -> Tensors:
        if key not in self._networks:
            files = contextlib.ExitStack()
            from hal.model.editing import as_model

            model = files.enter_context(as_model(edit(), self._model))
            self._keep(files.close)
            context = plan.context.replace(cache=False)
            edited = plan.replace(model=model, runs=model, context=context)
            self._networks[key] = self._open(edited)
        return tensors_of(self._networks[key](feeds))

    @functools.cached_property
    def _probes(self) -> Probes:
        from hal.session.verification.probes import Probes

        try:
            return Probes(self._model)
        except Exception as error:  # onnx has no one type of error for a graph that it can't read.
            raise UnsupportedError(f"it can't be probed: {error}") from error

    def _beyond(self, actual: Tensors, expected: Tensors) -> str:
        return excess(actual, expected, self._precision)

    def _mismatch(
        self, plan: Plan, feeds: Feeds, actual: dict[str, Any], expected: dict[str, Any]
    ) -> str:
        outputs = tensors_of(actual)
        if not (how := self._beyond(outputs, tensors_of(expected))):
            return ""
        try:
            if self._model.format == "tflite":
                explained = self._tflite_rounding_explains(feeds, outputs, expected)
            else:
                explained = self._onnx_rounding_explains(plan, feeds, outputs)
        except (InputError, ModelError, UnsupportedError):
            # Without a probe, only the scale of each whole output can be held against a backend.
            explained = not disagreement(actual, expected, self._precision.tolerance)
        return "" if explained else how

    def _onnx_rounding_explains(self, plan: Plan, feeds: Feeds, outputs: Tensors) -> bool:
        from hal.session.verification.rounding import rounding_explains

        decisions, decided = self._decisions(plan, feeds, outputs)

        def probe(given: Feeds, noise: float) -> Tensors:
            edit = functools.partial(self._probes.forcing, decisions, noise)
            return self._run_edited((len(decisions), noise), self._reference, edit, given)

        return rounding_explains(probe, feeds, outputs, decisions, decided, self._precision)

    def _tflite_rounding_explains(self, feeds: Feeds, outputs: Tensors, expected: Tensors) -> bool:
        from hal.session.verification import tflite_probe
        from hal.session.verification.rounding import rounding_explains

        def run(edit: Callable[..., bytes], *arguments: float) -> Tensors:
            if edit not in self._networks:
                model = read_model(edit(self._model, *arguments), Cache(None))
                self._networks[edit] = self._open(self._reference.replace(model=model, runs=model))
            return self._networks[edit](feeds)

        def probe(_: Feeds, noise: float) -> Tensors:
            results = run(tflite_probe.with_noise, noise) if noise else expected
            return tflite_probe.as_numbers(results)

        met = {**feeds, **run(tflite_probe.exposing_floats)}
        if tflite_probe.overflow_explains(met, outputs):
            return True
        actual = tflite_probe.as_numbers(outputs)
        return rounding_explains(probe, feeds, actual, [], {}, self._precision)

    def _decisions(
        self, plan: Plan, feeds: Feeds, outputs: Tensors
    ) -> tuple[list[Decision], Tensors]:
        """The discontinuous nodes whose results on the backend can be had, and those results."""
        decisions, known = self._probes.decisions, outputs
        names = [name for decision in decisions for name in decision.outputs]
        if hidden := [name for name in names if name not in outputs]:
            edit = functools.partial(self._probes.exposing, hidden)
            with contextlib.suppress(InputError, MismatchError, ModelError, UnsupportedError):
                again = self._run_edited(plan.cures, plan, edit, feeds)
                # With further outputs a runtime may fuse otherwise, and so decide otherwise.
                if not self._beyond({n: x for n, x in again.items() if n not in hidden}, outputs):
                    known = {**again, **outputs}
        decisions = [item for item in decisions if known.keys() >= set(item.outputs)]
        return decisions, {name: known[name] for item in decisions for name in item.outputs}

    def _with(self, cure: Cure, feeds: Feeds) -> dict[str, Any] | None:
        """The results with that much of the optimiser switched off, if there are any."""
        try:
            runner = self._open_plan(self._plan.cured(cure))
        except (ModelError, UnsupportedError):
            return None
        try:
            names = [spec.name for spec in self._model.description.outputs]
            return dict(zip(names, runner.compute(feeds, None), strict=True))
        except (InputError, UnsupportedError):
            return None
        finally:
            runner.close()

    def _cure(self, feeds: Feeds, expected: dict[str, Any], stand_in: bool) -> Cure | None:
        """The least that, switched off, makes the result right."""
        if stand_in:  # A new session wouldn't hand these inputs to the fallback, to try it on.
            off = Cure(str(self._plan.context.fallback), "")
            can = registry.plugin(off.backend).backend.optimizer and off not in self._plan.cures
            return off if can else None
        for backend in filter(None, (self._plan.backend, self._plan.context.fallback)):
            optimizer, off = registry.plugin(backend).backend.optimizer, Cure(backend, "")
            if not optimizer or off in self._plan.cures or not (actual := self._with(off, feeds)):
                continue
            if not self._mismatch(self._plan.cured(off), feeds, actual, expected):
                return self._blamed(backend, optimizer.passes, feeds, tensors_of(expected)) or off
        return None

    def _blamed(
        self, backend: str, passes: Sequence[str], feeds: Feeds, expected: Tensors
    ) -> Cure | None:
        """By delta debugging, since a second pass may stand in for one that is switched off."""
        deadline = time.monotonic() + _LONGEST_SEARCH

        def helps(*some: str) -> bool:
            if self._closed or time.monotonic() > deadline:
                raise TimeoutError
            actual = self._with(Cure(backend, ";".join(some)), feeds)
            return actual is not None and not self._beyond(tensors_of(actual), expected)

        def fewest(among: Sequence[str], *also: str) -> list[str]:
            if len(among) == 1:
                return list(among)
            first, second = among[: len(among) // 2], among[len(among) // 2 :]
            for half in (first, second):
                if helps(*also, *half):
                    return fewest(half, *also)
            found = fewest(first, *also, *second)
            return found + fewest(second, *also, *found)

        with contextlib.suppress(Error, MemoryError, OSError):  # The whole optimiser then goes.
            if passes and helps(*passes):
                return Cure(backend, ";".join(fewest(passes)))
        return None

    def close(self) -> None:
        """Another thread may call this, which ends a check under way."""
        with self._lock:
            self._closed = True
            self._resources.close()
