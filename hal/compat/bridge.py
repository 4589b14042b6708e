"""The hal session behind an InferenceSession, and a plain one for what hal can't do."""

import contextlib
import functools
import os
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hal.compat import errors, options
from hal.compat.metadata import Signature
from hal.compat.native import import_runtime
from hal.compat.options import Translation
from hal.config import registry
from hal.config.backend import REFERENCE
from hal.config.context import Context
from hal.config.report import APPLICATION, Outcome, Status
from hal.errors import (
    BackendWarning,
    ContextError,
    Error,
    InputError,
    ModelError,
    UnsupportedError,
    printable,
    suggest,
)
from hal.loading import load_planned
from hal.model import ModelSource
from hal.session.session import Session
from hal.system import forking

ort = import_runtime()
_run_options = functools.lru_cache(256)(options.run_options)
_announced: set[str] = set()


@dataclass(frozen=True)
class Arguments:
    """Those of the constructor."""

    model: str | bytes
    options: Any
    providers: dict[str, dict[str, str]]
    keywords: Mapping[str, Any]
    backend: str | None
    context: Context
    quiet: bool


def _with_weights(model: str | bytes, translation: Translation) -> ModelSource:
    if not (translation.initializers or translation.weights_folder):
        return model
    import onnx

    try:
        path = None if isinstance(model, bytes) else model
        proto = onnx.load(path, "protobuf", False) if path else onnx.load_from_string(model)  # type: ignore[arg-type]
        for tensor in proto.graph.initializer:
            if (value := translation.initializers.get(tensor.name)) is not None:
                tensor.CopyFrom(onnx.numpy_helper.from_array(value.numpy(), tensor.name))
        if folder := translation.weights_folder or (path and str(Path(path).parent)):
            onnx.load_external_data_for_model(proto, folder)
    except Exception as error:
        raise ModelError(f"the SessionOptions' weights can't go into the model: {error}") from None
    return proto


def _read_by_the_runtime(model: str | bytes, libraries: Sequence[Any] = ()) -> Any:
    """Loaded, with its output shapes inferred, but not prepared for running."""
    settings = ort.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    for library in libraries:
        settings.register_custom_ops_library(os.fspath(library))
    loader = ort.capi.onnxruntime_pybind11_state.InferenceSession
    return loader(settings, model, isinstance(model, str), False)


def _as_the_runtime_reads(value: Any, dtype: np.dtype[Any] | None) -> Any:
    """It takes any objects for strings, and gives a list the input's own type."""
    if isinstance(value, ort.OrtValue):
        value = value.numpy()
    if dtype is None or not isinstance(value, list | np.ndarray):
        return value
    if not dtype.hasobject:
        arrays = isinstance(value, np.ndarray) or any(isinstance(x, np.ndarray) for x in value)
        return value if arrays else np.array(value, dtype)
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OSV":
        return value
    items = np.array(value, object)
    texts = [x.partition(b"\0")[0].decode() if type(x) is bytes else str(x) for x in items.flat]
    return np.array(texts, object).reshape(items.shape)


def on_host(value: Any) -> bool:
    """Whether hal can read this input, which it can't if it is sparse or on a device."""
    if isinstance(value, ort.OrtValue):
        return bool(value.is_tensor() and value.device_name() == "cpu")
    return not isinstance(value, ort.SparseTensor)


class Bridge:
    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments
        model = arguments.model
        self.name = os.path.basename(model) if isinstance(model, str) else "a model in memory"
        self.session: Session | None = None
        self._plain: Any = None
        self._lock = forking.Lock()
        self.opened_ns = time.time_ns()
        translation = options.translate(
            arguments.options, arguments.providers, arguments.keywords, arguments.context
        )
        try:
            self.session = self._load(translation)
        except (ModelError, UnsupportedError) as error:
            self.signature = Signature.of_native(self._instead_of_hal(error)._sess)
        except Error as error:
            raise errors.also_native(error) from None
        else:
            self.signature = self._signature(self.session, translation)
            self._announce(_whereabouts(self.session))

    def _load(self, translation: Translation) -> Session:
        if translation.obstacle:
            raise UnsupportedError(translation.obstacle)
        model = _with_weights(self.arguments.model, translation)
        return load_planned(model, self.arguments.backend, translation.merged(), translation.plan)

    def _signature(self, session: Session, translation: Translation) -> Signature:
        libraries = session.context.options.get(REFERENCE, {}).get("custom_op_libraries", ())
        try:
            read = _read_by_the_runtime(self.arguments.model, libraries)
        except Exception:
            return Signature.of_session(session)
        if translation.needs_plain_load:
            del read
            read = self._open_plain()._sess
        return Signature.of_native(read)

    def _open_plain(self) -> Any:
        given = self.arguments
        available = ort.get_available_providers()  # It has warned of the others already.
        providers = [pair for pair in given.providers.items() if pair[0] in available]
        keywords = {**given.keywords, "plain": True}
        return ort.InferenceSession(given.model, given.options, providers or None, **keywords)

    def _instead_of_hal(self, error: Error) -> Any:
        """The plain session, unless the runtime refuses too or the user has asked for more."""
        try:
            if self.arguments.context.strict or not self._may_be_plain:
                _read_by_the_runtime(self.arguments.model)
            else:
                self.plain()
        except Exception as native:
            error.args = (f"{error}\nONNX Runtime itself says: {native}",)
            raise errors.also_native(error, type(native)) from None
        return self.plain_because(error)

    @property
    def _may_be_plain(self) -> bool:
        backend = self.arguments.backend
        return backend is None or registry.plugin(backend).name == REFERENCE

    def plain(self) -> Any:
        """The runtime's own session, opened on first use."""
        with self._lock:
            if self._plain is None:
                self._plain = self._open_plain()
            return self._plain

    def plain_because(self, cause: Error | str) -> Any:
        """The plain session, to run on. That is never silent, since no promise of hal's holds."""
        error = UnsupportedError(f"hal doesn't take {cause}") if isinstance(cause, str) else cause
        if self.session is None and self._plain is not None and isinstance(cause, str):
            return self._plain
        if self.arguments.context.strict or not self._may_be_plain:
            raise errors.also_native(error) from None
        self._note("plain_onnxruntime", True, str(error))
        message = f"{self.name} runs on plain ONNX Runtime, without hal's options and checks"
        warnings.warn(f"{message}: {error}", BackendWarning, stacklevel=2)
        return self.plain()

    def _note(self, name: str, value: Any, reason: str) -> None:
        if self.session:
            outcome = Outcome(value, Status.UNSUPPORTED, reason, APPLICATION)
            self.session._runner.request.outcomes[name] = outcome

    def _announce(self, whereabouts: str) -> None:
        line = printable(f"hal: {self.name} {whereabouts}").replace("\n", " ")
        model = self.arguments.model
        key = f"{model if isinstance(model, str) else hash(model)} {line}"
        if not self.arguments.quiet and key not in _announced and sys.stderr:
            _announced.add(key)
            with contextlib.suppress(OSError, ValueError):
                sys.stderr.write(f"{line}\n")

    def __reduce__(self) -> tuple[Any, ...]:
        """Like the runtime's own SessionOptions, one that was given any doesn't pickle."""
        return Bridge, (self.arguments,)

    def in_background(self, work: Callable[[], None]) -> None:
        _pool(os.getpid()).submit(work)

    def run(self, names: Sequence[str] | None, feeds: Any, native_options: Any) -> Any:
        if (session := self.session) is None:
            return self._plain.run(names, feeds, native_options)
        try:
            if native_options is None:
                results = session.run(feeds)
            elif (results := self._run_with(session, feeds, native_options)) is None:  # type: ignore[assignment]
                return self.plain_because("LoRA adapters").run(names, feeds, native_options)
        except InputError as error:
            return self._run_converted(session, names, feeds, native_options, error)
        except Error as error:
            raise errors.also_native(error) from None
        if not names:
            return [*results.values()]
        try:
            return [results[name] for name in names]
        except KeyError as error:
            name = error.args[0]
            problem = InputError(f"unknown output {name!r}: {suggest(str(name), results)}")
            raise errors.also_native(problem) from None

    def _run_with(self, session: Session, feeds: Any, native_options: Any) -> Any:
        """None if hal can't apply the options."""
        calls = tuple(options.run_calls(native_options))
        if any(call.method != "add_run_config_entry" for call in calls):
            return None
        if native_options.terminate:
            raise errors.terminated()
        try:
            results = session.run(feeds, options=_run_options(native_options.logid, calls))
        except ContextError as error:  # Raised before anything runs.
            if self.arguments.context.strict:
                raise
            self._note("RunOptions", dict(call.arguments for call in calls), str(error))
            results = session.run(feeds)
        if native_options.terminate:
            raise errors.terminated()
        return results

    def _run_converted(
        self, session: Session, names: Any, feeds: Any, native_options: Any, error: InputError
    ) -> Any:
        """hal has refused these inputs, but the runtime takes a few more forms."""
        inputs = self.signature.inputs
        if missing := [x.name for x in inputs if x.name not in feeds and "optional" not in x.type]:
            text = f"Required inputs ({missing}) are missing from input feed ({list(feeds)})."
            raise errors.also_native(InputError(text), ValueError) from None
        if not all(map(on_host, feeds.values())):
            plain = self.plain_because("inputs that are sparse or on a device")
            return plain.run(names, feeds, native_options)
        dtypes = {spec.name: spec.dtype for spec in session.inputs if spec.kind == "tensor"}
        try:
            converted = {k: _as_the_runtime_reads(v, dtypes.get(k)) for k, v in feeds.items()}
        except (ValueError, TypeError, OverflowError):
            converted = feeds
        if type(feeds) is _Converted or all(converted[name] is feeds[name] for name in feeds):
            raise errors.also_native(error) from None
        return self.run(names, _Converted(converted), native_options)


@functools.cache
def _pool(process: int) -> Any:
    """One for each process, since threads don't survive a fork."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(thread_name_prefix="hal-run-async")


class _Converted(dict[str, Any]):
    """Inputs that have had their second chance."""


def _whereabouts(session: Session) -> str:
    report = session.report
    where = f"runs on {session.backend} ({report['devices'].value[0]})"
    if session.context.fallback not in (None, session.backend):
        where += f" with {session.context.fallback} as its fallback"
    tunings = [report[name] for name in ("tuned_file", "embedded_tuning") if name in report]
    tunings.sort(key=lambda outcome: outcome.status is not Status.EMULATED)
    tuning = "not tuned"
    if tunings and tunings[0].status is not Status.APPLIED:
        took_effect = tunings[0].status is Status.EMULATED
        tuning = f"{'tuned' if took_effect else tuning}: {tunings[0].reason}"
    recording = ", recording its inputs" if "record_dir" in report else ""
    return f"{where}{recording}, {tuning}"
