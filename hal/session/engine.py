"""From a model to open networks: one for all shapes or, where that can't be had, one for each."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from hal.config.backend import DEFAULT_BACKEND
from hal.config.command_line import how_to_compare
from hal.config.registry import Plugin
from hal.config.report import Placement
from hal.errors import (
    BackendUnavailableError,
    InputError,
    MismatchError,
    ModelError,
    RunError,
    UnsupportedError,
)
from hal.model import Description, Model
from hal.model.boundary import Boundary
from hal.model.guards import Guard
from hal.plugin.preparation import Preparation, read_origins
from hal.plugin.request import Request, Settings
from hal.runtime.base import Call, Compute, Network, Runtime, closed_error
from hal.storage import files
from hal.storage.cache import Build, Cache, CacheEntry
from hal.storage.fingerprint import code_beside, own_code
from hal.storage.runtime_cache import RuntimeCache
from hal.system import cpu, forking
from hal.tensors import Feeds, Shapes

if TYPE_CHECKING:
    from collections.abc import Callable

    from hal.session.profiler import Profiler, TimedNetwork

OPEN_NETWORKS_PER_SESSION = 8


class Engine(Protocol):
    entry: CacheEntry | None
    """Where notes about this model on this backend are kept."""

    @property
    def run(self) -> Compute: ...

    def ask(self, method: str) -> list[Any]:
        """Join the lists that this method of each open network gives."""

    def placement(self) -> Sequence[Placement]: ...

    def close(self) -> None: ...


@dataclass
class EngineFactory:
    """Prepares one model for one backend, through the cache."""

    plugin: Plugin
    runtime: Runtime
    request: Request
    settings: Settings
    cache: Cache
    profiler: Profiler | None
    model: Model
    """The request's, or a piece of it."""
    label: str = "model"

    @forking.postponed()
    def fetch(self, what: object, build: Build) -> CacheEntry:
        version = self.request.runtime["version"]
        identity = [self.model.digest, self.plugin.name, version, self.settings.prepare]
        identity.append(self.settings.static_shapes)
        if self.cache.folder:
            identity += [
                own_code(),
                code_beside(self.plugin.backend.driver),
                sorted(cpu.features()),
            ]
        key, build = files.digest_json([what, *identity]), self.model.snapshot.guarded(build)
        try:
            return self.cache.fetch(key, build, model=self.model.name, backend=self.plugin.name)
        except UnsupportedError as error:
            raise self.add_fallback_hint(error) from error.__cause__

    def add_fallback_hint(self, error: UnsupportedError) -> UnsupportedError:
        if self.request.context.fallback or self.model.format != "onnx":
            return error
        other = "a backend that can" if self.plugin.name == DEFAULT_BACKEND else DEFAULT_BACKEND
        hint = (
            f"To run what {self.plugin.name} can't elsewhere, set fallback (--fallback) to {other}"
        )
        return UnsupportedError(f"{error}\n{hint}", error.refusals)

    def _prepare(self, shapes: Shapes | None, folder: Path) -> dict[str, Any]:
        kept = folder.parent == self.cache.folder
        job = Preparation(
            self.plugin, self.runtime.call, self.model, self.settings.prepare, shapes, folder, kept
        )
        try:
            record = job.run()
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            if self.model.format == "onnx":
                raise
            # Only ONNX's nodes are checked against a schema, so plugins meet what is missing.
            raise ModelError(f"{self.model.name} has a malformed node ({error!r})") from None
        except MemoryError:
            raise BackendUnavailableError(
                f"{self.model.name} needs more memory to prepare than this process can have"
            ) from None
        return record

    def engine(self) -> Engine:
        if not self.plugin.implements("hal_prepare"):
            return SingleNetwork(self, None)
        lowers = self.model.format == "onnx" and self.plugin.implements("hal_check_node")
        if not (lowers and self.model.description.has_free_shapes):
            return self.single(None)
        entry = self.fetch(None, self._prepare_dynamic)
        if entry.record.get("per_shape"):
            return PerShape(self.model, entry, self.single, self.placement)
        return SingleNetwork(self, entry)

    def _prepare_dynamic(self, folder: Path) -> dict[str, Any]:
        from hal.graph import check_ahead

        if not (self.plugin.backend.static_shapes or self.settings.static_shapes):
            try:
                return self._prepare(None, folder)
            except UnsupportedError:
                pass  # What it refuses may fold away, or become possible, once shapes are fixed.
        check_ahead(self.model, self.plugin)
        return {"per_shape": True}

    def single(self, shapes: Shapes | None) -> SingleNetwork:
        return SingleNetwork(self, self.fetch(shapes, lambda folder: self._prepare(shapes, folder)))

    def placement(self) -> list[Placement]:
        request = self.request
        usual = (request.device, "")
        return [
            Placement(name, op_type, request.backend, *request.places.get(name, usual))
            for name, op_type in self.model.description.nodes
        ]


class _NoNetwork:
    """For a model whose outputs are all constant."""

    def __init__(self) -> None:
        self.info: Mapping[str, Any] = {}

    def run(self, feeds: Feeds, call: Call | None = None) -> Sequence[Any]:
        return []

    def ask(self, method: str) -> None:
        pass

    def close(self) -> None:
        pass


class SingleNetwork:
    """One open network."""

    def __init__(self, factory: EngineFactory, entry: CacheEntry | None) -> None:
        self.entry = entry
        self._factory = factory
        self._timed: TimedNetwork | None = None
        self.network: Network = _NoNetwork()
        record = entry.record if entry else {"prepared": {}}
        try:
            if "prepared" in record:
                self._open(record["prepared"])
        except BaseException as error:
            self.close()
            if isinstance(error, UnsupportedError):
                raise factory.add_fallback_hint(error) from error.__cause__
            raise
        run: Compute = self.network.run
        if factory.profiler:
            nodes = len(factory.model.description.nodes)
            origins = read_origins(entry.folder) if entry and "boundary" in record else {}
            self._timed = factory.profiler.timed(
                self.network, factory.label, factory.request, nodes, origins
            )
            run = self._timed.run
        self.run = self._guarded(run, record)

    def _open(self, prepared: dict[str, Any]) -> None:
        factory, entry, openings = self._factory, self.entry, itertools.count()
        runtime_cache, told = RuntimeCache(entry) if entry else None, False

        def arguments() -> dict[str, Any]:  # The network keeps this, so it mustn't hold `self`.
            nonlocal told
            reopening = next(openings)
            if reopening and entry:
                entry.check_unchanged()
            if reopening and factory.model.description.stateful and not told:
                told = True  # If a filter makes the warning raise, the retry goes on.
                factory.request.warn(  # Python shows each text once, hence the count.
                    "the model's state starts afresh, as its worker ended or this process is a "
                    f"fork (restart {reopening})"
                )
            told = False
            return factory.plugin.hook.hal_open(  # type: ignore[no-any-return]
                model=factory.model,
                folder=entry.folder if entry else None,
                prepared=prepared,
                settings=factory.settings.open,
                runtime_cache=runtime_cache.checked_folder() if runtime_cache else None,
            )

        self.network = factory.runtime.open(arguments)
        if runtime_cache:
            runtime_cache.record_new_files()
        factory.plugin.hook.hal_opened(
            request=factory.request, prepared=prepared, info=self.network.info
        )

    def _guarded(self, run: Compute, record: Mapping[str, Any]) -> Compute:
        """From the model's inputs to its outputs, with the guards enforced."""
        factory, converted = self._factory, "boundary" in record
        outputs = factory.model.description.outputs
        # In a runtime's own format, only the open network knows the outputs' names.
        own = [] if outputs else [output["name"] for output in self.network.info.get("outputs", ())]
        guards = [
            Guard(own.index(tensor) if tensor in own else tensor, *rest)
            for tensor, *rest in record.get("guards", ())
        ]
        count = len(record["boundary"]["network_outputs"] if converted else outputs or own)
        positions = [guard.tensor for guard in guards if isinstance(guard.tensor, int)]
        if converted or positions or factory.request.isolated:
            run = _with_results_checked(run, factory, max([count - 1, *positions]) + 1)
        if not (converted and self.entry):
            return enforce(guards, run, count)
        # Inputs are checked as the caller gave them, and results as the network gives them.
        run = enforce([guard for guard in guards if guard.tensor in positions], run, count)
        boundary = Boundary(record["boundary"], self.entry.folder, factory.plugin.name)
        early = [guard for guard in guards if guard.tensor not in positions]
        return enforce(early, _across(boundary, run, factory.request), len(outputs))

    def describe(self) -> Description:
        return Description.from_json(self.network.info)

    def ask(self, method: str) -> list[Any]:
        return list(self.network.ask(method) or ())

    def placement(self) -> Sequence[Placement]:
        model, request = self._factory.model, self._factory.request
        if model.description.outputs:
            return self._factory.placement()
        return [Placement("network", model.format, request.backend, request.device)]

    def close(self) -> None:
        if self._timed:
            self._timed.fetch(wait=False)
        self.network.close()
        if self.entry:
            self.entry.release()


def _across(boundary: Boundary, run: Compute, request: Request) -> Compute:
    def converted(feeds: Feeds, call: Call | None = None) -> Sequence[Any]:
        try:
            return boundary.outward(run(boundary.inward(feeds), call))
        except MismatchError as error:
            advice = how_to_compare(request.model.origin, request.backend, request.context)
            raise MismatchError(f"{error}. {advice}") from None

    return converted


def _with_results_checked(run: Compute, factory: EngineFactory, count: int) -> Compute:
    name, specs = factory.plugin.name, factory.model.description.outputs
    plain = all(spec.kind == "tensor" and not spec.optional for spec in specs)
    kinds = (np.ndarray, np.generic) if plain else object

    def checked(feeds: Feeds, call: Call | None = None) -> Sequence[Any]:
        results = run(feeds, call)
        if not isinstance(results, (list, tuple)):
            came = f"a {type(results).__name__}"
            raise RunError(f"{name} gave {came}, not a list of {count} outputs")
        if len(results) != count:
            raise RunError(f"{name} gave {len(results)} outputs, not {count}")
        for result in results:
            if not isinstance(result, kinds):
                arrays = sum(isinstance(each, kinds) for each in results)
                other = f"a {type(result).__name__} in place of another"
                raise RunError(f"{name} gave {arrays} arrays for {count} outputs, and {other}")
        return results

    return checked


class PerShape:
    """An engine for each set of input shapes, of which the most recently used stay open."""

    def __init__(
        self,
        model: Model,
        entry: CacheEntry,
        open_for: Callable[[Shapes], Engine],
        expected: Callable[[], Sequence[Placement]],
    ) -> None:
        """`expected` gives the placement until the first run."""
        self.entry: CacheEntry | None = entry
        self._model = model
        self._open_for = open_for
        self._placement = expected
        self._open: dict[tuple[tuple[int, ...], ...], Engine] = {}
        self._lock = forking.Lock()

    def run(self, feeds: Feeds, call: Call | None = None) -> Sequence[Any]:
        shapes = {spec.name: feeds[spec.name].shape for spec in self._model.description.inputs}
        key = tuple(shapes.values())
        with self._lock:
            if self.entry is None:
                raise closed_error()
            engine = self._open.pop(key) if key in self._open else self._prepare(shapes)
            self._open[key], self._placement = engine, engine.placement
            if len(self._open) > OPEN_NETWORKS_PER_SESSION:
                self._open.pop(next(iter(self._open))).close()
            return engine.run(feeds, call)

    def _prepare(self, shapes: Shapes) -> Engine:
        try:
            return self._open_for(shapes)
        except ModelError as error:
            self._model.check_unchanged()
            sizes = ", ".join(f"{name!r} {list(shape)}" for name, shape in shapes.items())
            raise InputError(f"the model can't take the shapes {sizes}: {error}") from error
        except BackendUnavailableError as error:  # In a run, the machine's fault has another class.
            raise RunError(str(error)) from error

    def ask(self, method: str) -> list[Any]:
        with self._lock:
            return [item for engine in self._open.values() for item in engine.ask(method)]

    def placement(self) -> Sequence[Placement]:
        return self._placement()

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._open.popitem()[1].close()
            if self.entry:
                self.entry.release()
            self.entry = None


def enforce(guards: Sequence[Guard], run: Compute, outputs: int) -> Compute:
    """Check inputs before the run and results after it. Only the first `outputs` are handed on."""
    before = [(guard.tensor, guard.check) for guard in guards if isinstance(guard.tensor, str)]
    after = [(guard.tensor, guard.check) for guard in guards if isinstance(guard.tensor, int)]

    def guarded(feeds: Feeds, call: Call | None = None) -> Sequence[Any]:
        for name, check in before:
            check(feeds[name])
        results = run(feeds, call)
        for position, check in after:
            check(results[position])
        return results[:outputs]

    return guarded if guards else run
