"""`hal.patch`: diverting ONNX Runtime's own classes to hal's.

Their methods are replaced in place. Rebinding the names would miss modules that have imported
them already, and subclasses.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hal.compat import defaults
from hal.compat.native import import_runtime
from hal.system import forking

if TYPE_CHECKING:
    from hal.config.context import Context

_RUN_METHODS = ("run", "run_async", "run_with_ort_values", "run_with_iobinding", "io_binding")
_originals: dict[tuple[type, str], Any] = {}
_lock = forking.Lock()


def _new_session(original: Any, self: Any, *arguments: Any, **keywords: Any) -> None:
    from hal.compat.session import InferenceSession, on_hal

    self.__class__ = on_hal(self.__class__)
    if type(self) is not InferenceSession:  # Only now, since it slows hal's own runs too.
        with _lock:
            for name in _RUN_METHODS if defaults.active else ():
                _divert(import_runtime().InferenceSession, name, _run)
    InferenceSession.__init__(self, *arguments, **keywords)


def _new_binding(original: Any, self: Any, session: Any) -> None:
    if type(self) is import_runtime().IOBinding and hasattr(session, "_hal"):
        binding = session.io_binding()
        self.__class__, self.__dict__ = type(binding), vars(binding)
    else:
        original(self, session)


def _run(original: Any, self: Any, *arguments: Any, **keywords: Any) -> Any:
    """For a subclass that calls its base by name, and so would pass hal's class by."""
    if hasattr(self, "_hal"):
        from hal.compat.session import InferenceSession

        original = getattr(InferenceSession, original.__name__)
    return original(self, *arguments, **keywords)


def _divert(kind: type, name: str, diversion: Callable[..., Any]) -> None:
    if (kind, name) in _originals:
        return
    original = _originals[kind, name] = getattr(kind, name)

    @functools.wraps(original)
    def diverted(*arguments: Any, **keywords: Any) -> Any:
        return diversion(original, *arguments, **keywords)

    setattr(kind, name, diverted)


def _undo(chosen: defaults.Defaults) -> None:
    with _lock:
        defaults.active.remove(chosen)
        while _originals and not defaults.active:
            (kind, name), original = _originals.popitem()
            setattr(kind, name, original)


def apply(chosen: defaults.Defaults) -> contextlib.ExitStack[None]:
    ort = import_runtime()
    with _lock:
        defaults.active.append(chosen)
        if not _originals:  # hal's own sessions use it, and so pass by any later wrapper too.
            ort.InferenceSession._unpatched_init = ort.InferenceSession.__init__
        _divert(ort.InferenceSession, "__init__", _new_session)
        _divert(ort.IOBinding, "__init__", _new_binding)
    undoing: contextlib.ExitStack[None] = contextlib.ExitStack()
    undoing.callback(_undo, chosen)
    return undoing


def patch(
    backend: str | None = None, context: Context | None = None, *, quiet: bool = False
) -> contextlib.AbstractContextManager[object, None]:
    """Make `onnxruntime.InferenceSession` give sessions that run on hal, in libraries too.

    It holds for the whole process or, as a context manager, until the block ends. Unless `quiet`,
    a line on standard error says where each model runs.
    """
    from hal.config import registry
    from hal.config.context import checked_context

    name = None if backend is None else registry.plugin(backend).name
    return apply(defaults.Defaults(name, checked_context(context), quiet))
