"""From a model to open networks: one for all shapes or, where that can't be had, one for each."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from hal import cpu, files, forking
from hal.boundary import Boundary
from hal.cache import Build, Cache, Entry
from hal.errors import InputError, ModelError, UnsupportedError
from hal.fingerprint import code_beside, own_code
from hal.preparation import Preparation
from hal.registry import Plugin
from hal.request import Request, Settings
from hal.runtime.base import Runtime, closed_error
from hal.tensors import Feeds, Shapes

OPEN_NETWORKS_PER_SESSION = 8


class Engine(Protocol):
    entry: Entry | None
    """Where notes about this model on this backend are kept."""

    run: Callable[[Feeds], Sequence[Any]]
    """From checked inputs to the model's outputs, in order."""

    def close(self) -> None: ...


class Factory:
    """Prepares one model for one backend, through the cache."""

    def __init__(
        self, plugin: Plugin, runtime: Runtime, request: Request, settings: Settings, cache: Cache
    ) -> None:
        self.plugin = plugin
        self.runtime = runtime
        self.model = request.model
        self.settings = settings
        self._cache = cache
        self._version = request.runtime["version"]
        self.loaded = False
        """Set when `load` ends, after which the model's files may have changed."""

    def _fetch(self, what: object, build: Build) -> Entry:
        identity = [self.model.digest, self.plugin.name, self._version, self.settings.prepare]
        if self._cache.folder:
            identity += [
                own_code(),
                code_beside(self.plugin.backend.driver),
                sorted(cpu.features()),
            ]
        key = files.digest_json([what, *identity])
        return self._cache.fetch(key, build, model=self.model.name, backend=self.plugin.name)

    def _prepare(self, shapes: Shapes | None, folder: Path) -> dict[str, Any]:
        kept = folder.parent == self._cache.folder
        job = Preparation(
            self.plugin, self.runtime, self.model, self.settings.prepare, shapes, folder, kept
        )
        record = job.run()
        self.model.check_unchanged()  # Or another model would be stored under this one's key.
        return record

    def engine(self) -> Engine:
        if not self.plugin.implements("hal_prepare"):
            return Single(self, None)
        specs = self.model.description.inputs
        tensors = all(spec.kind == "tensor" and not spec.optional for spec in specs)
        dynamic = tensors and any(spec.static_shape is None for spec in specs)
        lowers = self.model.format == "onnx" and self.plugin.implements("hal_check_node")
        if not (dynamic and lowers):
            return self.single(None)
        entry = self._fetch(None, self._prepare_dynamic)
        return PerShape(self, entry) if entry.record.get("per_shape") else Single(self, entry)

    def _prepare_dynamic(self, folder: Path) -> dict[str, Any]:
        from hal.graph import check_ahead

        if not self.plugin.backend.static_shapes:
            try:
                return self._prepare(None, folder)
            except UnsupportedError:
                pass  # What it refuses may fold away, or become possible, once shapes are fixed.
        check_ahead(self.model, self.plugin)
        return {"per_shape": True}

    def single(self, shapes: Shapes | None) -> "Single":
        return Single(self, self._fetch(shapes, lambda folder: self._prepare(shapes, folder)))


class Single:
    """One open network."""

    def __init__(self, factory: Factory, entry: Entry | None) -> None:
        self.entry = entry
        record, folder = (entry.record, entry.folder) if entry else ({}, None)
        converted = "boundary" in record

        def arguments() -> dict[str, Any]:
            if factory.loaded and not converted:
                factory.model.check_unchanged()
            return factory.plugin.hook.hal_open(  # type: ignore[no-any-return]
                model=factory.model,
                folder=folder,
                prepared=record.get("prepared", {}),
                settings=factory.settings.open,
            )

        try:
            self.network = network = factory.runtime.open(arguments)
        except BaseException:
            if entry:
                entry.release()
            raise
        self.run: Callable[[Feeds], Sequence[Any]] = network.run
        if converted and folder:
            boundary = Boundary(record["boundary"], folder, factory.plugin.name)
            self.run = lambda feeds: boundary.outward(network.run(boundary.inward(feeds)))

    def close(self) -> None:
        self.network.close()
        if self.entry:
            self.entry.release()


class PerShape:
    """A network for each set of input shapes, of which the most recently used stay open."""

    def __init__(self, factory: Factory, entry: Entry) -> None:
        self.entry: Entry | None = entry
        self.run: Callable[[Feeds], Sequence[Any]] = self._run
        self._factory = factory
        self._open: dict[tuple[tuple[int, ...], ...], Single] = {}
        self._lock = forking.Lock()

    def _run(self, feeds: Feeds) -> Sequence[Any]:
        specs = self._factory.model.description.inputs
        shapes = {spec.name: feeds[spec.name].shape for spec in specs}
        key = tuple(shapes.values())
        with self._lock:
            if self.entry is None:
                raise closed_error()
            single = self._open.pop(key) if key in self._open else self._prepare(shapes)
            self._open[key] = single
            if len(self._open) > OPEN_NETWORKS_PER_SESSION:
                self._open.pop(next(iter(self._open))).close()
            return single.run(feeds)

    def _prepare(self, shapes: Shapes) -> Single:
        try:
            return self._factory.single(shapes)
        except ModelError as error:
            self._factory.model.check_unchanged()
            sizes = ", ".join(f"{name!r} {list(shape)}" for name, shape in shapes.items())
            raise InputError(f"the model can't take the shapes {sizes}: {error}") from error

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._open.popitem()[1].close()
            if self.entry:
                self.entry.release()
            self.entry = None
