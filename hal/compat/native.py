"""The `onnxruntime` package, and what an application tells its options objects.

`SessionOptions` and `RunOptions` can't list their entries, libraries or initializers, so the
methods that add them are wrapped to keep a log.
"""

import functools
import importlib
import os
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from hal.system import forking


class MethodCall(NamedTuple):
    method: str
    arguments: tuple[Any, ...]


_logs: weakref.WeakKeyDictionary[Any, list[MethodCall]] = weakref.WeakKeyDictionary()
_wrapped: set[type] = set()
_lock = forking.Lock()


def calls_to(options: Any) -> list[MethodCall] | None:
    """None if the options were made before the log began."""
    return _logs.get(options)


def _logging(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def logged(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = method(self, *arguments, **keywords)
        if name == "__init__":
            _logs[self] = []
        elif (log := _logs.get(self)) is not None:
            call = MethodCall(name, (*arguments, *keywords.values()))
            if name.endswith("_config_entry"):  # A program may set one anew for each run.
                log[:] = [x for x in log if x.method != name or x.arguments[0] != call.arguments[0]]
            log.append(call)
        return result

    return logged


def import_runtime() -> Any:
    """By name, because the rest of hal must work where the runtime is only in a worker."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # The runtime reads it as it loads.
    package = importlib.import_module("onnxruntime")
    package.disable_telemetry_events()
    # Applications rebind the classes' names to force options, so this view has the real ones.
    ort: Any = ModuleType(package.__name__)
    ort.__getattr__ = functools.partial(getattr, package)
    native = package.capi.onnxruntime_pybind11_state
    ort.InferenceSession = package.capi.onnxruntime_inference_collection.InferenceSession
    ort.SessionOptions, ort.RunOptions = native.SessionOptions, native.RunOptions
    with _lock:
        for kind in {ort.SessionOptions, ort.RunOptions} - _wrapped:
            _wrapped.add(kind)
            for name in list(vars(kind)):
                if name.startswith(("__init__", "add_", "set_", "register_")):
                    setattr(kind, name, _logging(name, getattr(kind, name)))
    return ort
