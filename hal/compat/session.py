"""`hal.InferenceSession`: the interface of ONNX Runtime's class, with a hal session behind it."""

import copyreg
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from hal.compat import defaults
from hal.compat.binding import IOBinding, fits_ortvalues, owning_ortvalue, view_of
from hal.compat.bridge import Arguments, Bridge
from hal.compat.metadata import ModelMetadata
from hal.compat.native import import_runtime
from hal.compat.options import CPU, HOST_PROVIDERS
from hal.config.context import Context, checked_context
from hal.session.session import Session

ort = import_runtime()

# Private attributes of the runtime's class. Its inherited methods and some libraries read them.
_ATTRIBUTES: dict[str, Callable[[Any], Any]] = {
    "session": lambda self: self._hal.session,
    "_model_path": lambda self: x if isinstance(x := self._hal.arguments.model, str) else None,
    "_model_bytes": lambda self: x if isinstance(x := self._hal.arguments.model, bytes) else None,
    "_sess_options": lambda self: self._hal.arguments.options or ort.SessionOptions(),
    "_inputs_meta": lambda self: self._hal.inputs,
    "_outputs_meta": lambda self: self._hal.outputs,
    "_overridable_initializers": lambda self: self._hal.overridable,
    "_model_meta": lambda self: InferenceSession.get_modelmeta(self),
    "_providers": lambda self: list(InferenceSession.get_provider_options(self)),
    "_provider_options": lambda self: InferenceSession.get_provider_options(self),
    "_enable_fallback": lambda self: False,
    "_from_model_package": lambda self: False,
}
_OF_THE_PLAIN_SESSION = (
    *("_sess", "_input_meminfos", "_output_meminfos", "_input_epdevices"),
    "_captured_graph_bindings",
)


def _absolute(path: str | os.PathLike[str]) -> str:
    return str(Path(os.fsdecode(path)).absolute())


@functools.cache
def _pool(process: int) -> Any:
    """One for each process, since threads don't survive a fork."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(thread_name_prefix="hal-run-async")


def _providers(providers: Any, provider_options: Any) -> dict[str, dict[str, str]]:
    """Checked by the runtime itself, with its own errors and warnings."""
    check = ort.capi.onnxruntime_inference_collection.check_and_normalize_provider_args
    names, options = check(providers, provider_options, ort.get_available_providers())
    return dict(zip(names, options, strict=True))


class InferenceSession(ort.InferenceSession):  # type: ignore[misc, name-defined]
    """Takes the place of `onnxruntime.InferenceSession`.

    `context` wins over `sess_options` and `providers`. It and `backend` default to those of the
    `hal.patch` or `hal exec` in force.
    """

    session: Session | None
    """None if the model has had to run on plain ONNX Runtime."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        backend: str | None = None,
        context: Context | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"Unable to load from type '{type(path_or_bytes)}'")
        if not isinstance(sess_options or ort.SessionOptions(), ort.SessionOptions):
            raise TypeError(f"sess_options must be SessionOptions, not {type(sess_options)}")
        chosen = defaults.current()
        given = chosen.context if context is None else context
        if context is None and isinstance(given, str):
            given = Context.from_json(given)
        arguments = Arguments(
            model=path_or_bytes if isinstance(path_or_bytes, bytes) else _absolute(path_or_bytes),
            options=sess_options,
            providers=_providers(providers, provider_options),
            keywords=kwargs,
            backend=chosen.backend if backend is None else backend,
            context=checked_context(given),
            quiet=chosen.quiet,
        )
        self._hal = Bridge(arguments)

    def __getattr__(self, name: str) -> Any:
        """Not properties, so that a subclass may use these names for its own ends."""
        if name in _ATTRIBUTES:
            return _ATTRIBUTES[name](self)
        if name in _OF_THE_PLAIN_SESSION:
            return getattr(self._hal.plain(), name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def get_modelmeta(self) -> Any:
        if (session := self._hal.session) is None:
            return self._hal.plain().get_modelmeta()
        properties = session.description.properties
        return ModelMetadata(**properties, custom_metadata_map=dict(session.metadata))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Of the application's providers, those that stand for where the model runs."""
        if (session := self._hal.session) is None:
            return dict(self._hal.plain().get_provider_options())
        available, device = ort.get_available_providers(), session.report["devices"].value[0]
        found = {
            name: options if name in HOST_PROVIDERS else {"device_id": "0", **options}
            for name, options in self._hal.arguments.providers.items()
            if name in available and (name in HOST_PROVIDERS or device != "cpu")
        }
        return found | {CPU: found.get(CPU, {})}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        chosen = _providers(providers, provider_options)
        for name in chosen.keys() - {*ort.get_all_providers(), *ort.get_available_providers()}:
            raise RuntimeError(f"Unknown Provider Type: {name}")
        self._hal = Bridge(dataclasses.replace(self._hal.arguments, providers=chosen))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> Any:
        return self._hal.run(output_names, input_feed, run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[Any, Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Another thread calls `callback` with the results, `user_data` and any error's text."""
        bridge, feeds = self._hal, dict(input_feed)
        self._validate_input(list(feeds))

        def run_and_call_back() -> None:
            try:
                results, problem = bridge.run(output_names, feeds, run_options), ""
            except Exception as error:
                results, problem = [], str(error)
            callback(results, user_data, problem)

        # Asking for the result logs what the callback raises, which would otherwise be lost.
        _pool(os.getpid()).submit(run_and_call_back).add_done_callback(lambda done: done.result())

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> Any:
        bridge = self._hal
        feeds = {name: view_of(value) for name, value in input_dict_ort_values.items()}
        if fits_ortvalues(bridge, output_names) and all(x is not None for x in feeds.values()):
            return list(map(owning_ortvalue, bridge.run(output_names, feeds, run_options)))
        plain = bridge.plain_for("OrtValues on a device, or of types that NumPy lacks")
        return plain.run_with_ort_values(output_names, input_dict_ort_values, run_options)

    def run_with_ortvaluevector(self, *arguments: Any, **keywords: Any) -> None:
        self._hal.plain_for("OrtValueVectors").run_with_ortvaluevector(*arguments, **keywords)

    def io_binding(self) -> Any:
        return IOBinding(self._hal) if self._hal.session else self._hal.plain().io_binding()

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if not isinstance(iobinding, IOBinding):
            plain = self._hal.plain_for("a binding that io_binding() didn't make")
            plain.run_with_iobinding(iobinding, run_options)
        elif iobinding.bridge is self._hal:
            iobinding.run(run_options)
        else:
            raise ValueError("IOBinding must be used with the session that created it.")

    def end_profiling(self) -> str:
        """Write hal's trace as the runtime lays out its own, an event to a line."""
        options, session = self._sess_options, self._hal.session
        if session is None:
            return str(self._hal.plain().end_profiling())
        if not session.context.profiling:
            return ""
        events = [event for event in session.profile().trace()["traceEvents"] if "dur" in event]
        stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f")
        path = f"{options.profile_file_prefix}_{stamp}.json"
        Path(path).write_text("[\n" + ",\n".join(map(json.dumps, events)) + "\n]\n")
        return path

    def get_profiling_start_time_ns(self) -> int:
        if (session := self._hal.session) is None:
            return int(self._hal.plain().get_profiling_start_time_ns())
        return self._hal.opened_ns if session.context.profiling else 0

    def get_tuning_results(self) -> Any:
        return (self._hal.session or self._hal.plain()).get_tuning_results()

    def set_tuning_results(self, results: Any, *, error_on_invalid: bool = False) -> None:
        if (session := self._hal.session) is None or error_on_invalid:
            self._hal.plain().set_tuning_results(results, error_on_invalid=error_on_invalid)
        if session:
            session.set_tuning_results(results)


def _blank(kind: type) -> Any:
    return object.__new__(on_hal(kind))


@functools.cache
def on_hal(kind: type) -> type:
    """An application's subclass of the runtime's class, with hal's class between the two."""
    if issubclass(kind, InferenceSession):
        return kind
    if kind is InferenceSession.__base__:
        return InferenceSession

    def reduce(self: Any, protocol: int) -> Any:
        """Pickle looks classes up by name, and this one's name is the original's."""
        make, arguments, *rest = super(joined, self).__reduce_ex__(max(protocol, 2))  # type: ignore[arg-type]
        if make is copyreg.__newobj__:  # type: ignore[attr-defined]
            return _blank, (kind,), *rest
        return kind if make is joined else make, arguments, *rest

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    joined: type = type(kind.__name__, (kind, InferenceSession), names | {"__reduce_ex__": reduce})
    return joined
