"""`hal.patch`: diverting ONNX Runtime's own classes to hal's.

The constructors are replaced in place. Rebinding the names would miss modules that have imported
them already, and subclasses.
"""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any

from hal.compat import defaults
from hal.compat.native import import_runtime
from hal.system import forking

if TYPE_CHECKING:
    from hal.config.context import Context

_originals: dict[Any, Any] = {}
_lock = forking.Lock()


def _divert(ort: Any) -> None:
    _originals.update({kind: kind.__init__ for kind in (ort.InferenceSession, ort.IOBinding)})
    session_init, binding_init = _originals.values()

    @functools.wraps(session_init)
    def new_session(self: Any, *arguments: Any, **keywords: Any) -> None:
        if keywords.get("plain"):
            session_init(self, *arguments, **keywords)
            return
        from hal.compat.session import InferenceSession, on_hal

        self.__class__ = on_hal(type(self))
        InferenceSession.__init__(self, *arguments, **keywords)

    @functools.wraps(binding_init)
    def new_binding(self: Any, session: Any) -> None:
        if type(self) is ort.IOBinding and hasattr(session, "_hal"):
            binding = session.io_binding()
            self.__class__, self.__dict__ = type(binding), vars(binding)
        else:
            binding_init(self, session)

    ort.InferenceSession.__init__, ort.IOBinding.__init__ = new_session, new_binding


def _undo(chosen: defaults.Defaults) -> None:
    with _lock:
        defaults.active.remove(chosen)
        while _originals and not defaults.active:
            kind, original = _originals.popitem()
            kind.__init__ = original


def apply(chosen: defaults.Defaults) -> contextlib.ExitStack[None]:
    ort = import_runtime()
    with _lock:
        defaults.active.append(chosen)
        if not _originals:
            _divert(ort)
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
