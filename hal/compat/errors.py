"""hal's errors, as ones that an `except` clause for ONNX Runtime's also catches."""

import functools
from typing import Any

from hal import errors
from hal.compat.native import import_runtime

_state = import_runtime().capi.onnxruntime_pybind11_state

# The runtime has no one class for a bad request: it depends on which check or kernel notices.
_RUNTIME_CLASSES = {
    errors.InputError: (_state.InvalidArgument, _state.Fail, _state.RuntimeException, RuntimeError),
    errors.UnsupportedError: (_state.NotImplemented, _state.Fail),
}
_OTHERWISE = (_state.Fail, _state.RuntimeException, RuntimeError)


@functools.cache
def _joined(*kinds: type[Exception]) -> type[Exception]:
    def reduce(self: Exception) -> tuple[Any, ...]:
        return _new, (kinds, self.args), vars(self)

    namespace = {"__module__": "hal", "__reduce__": reduce, "also_native": True}
    return type(kinds[0].__name__, kinds, namespace)


def _new(kinds: tuple[type[Exception], ...], arguments: tuple[Any, ...]) -> Exception:
    return _joined(*kinds)(*arguments)  # type: ignore[arg-type]


def also_native(error: errors.Error, *kinds: type[Exception]) -> Exception:
    """A copy that is also of these classes or, by default, of those that the runtime would use."""
    if hasattr(error, "also_native"):
        return error
    kinds = kinds or _RUNTIME_CLASSES.get(type(error), _OTHERWISE)
    copy = _new((type(error), *kinds), error.args)
    vars(copy).update(vars(error))
    return copy.with_traceback(error.__traceback__)


def class_to_keep(native: Exception) -> list[type[Exception]]:
    """Others, such as a failure to decode its message, can't be made from a text alone."""
    kind = type(native)
    return [kind] * (kind.__module__ == _state.__name__ or kind in (RuntimeError, ValueError))


def terminated() -> Exception:
    """In the runtime's words, which applications look for."""
    return also_native(errors.RunError("Exiting due to terminate flag being set to true."))
