"""From the runtime's exceptions to Python's own, with the cause in plain words."""

import os
import re

_UNSUPPORTED = re.compile(
    "NOT_IMPLEMENTED|No Op registered|not a registered|under development|construct locale"
    "|[Nn]ot (yet |currently )?supported|[Uu]nsupported|not defined for|Provider type for "
    "|Failed to finalize QNN graph"
)
_CPP_TRAIL = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|(?<!\S)\w+\.(cc|h):\d+ \S+ "
    r"|/\S+\.(cc|h|cpp):\d+ .*?\w\(.*?\)(::<lambda.*?>)?( const)?( \[with .*?\])? "
)


def _text(error: Exception) -> str:
    """A message that names a path which isn't UTF-8 arrives as a failure to decode it."""
    return os.fsdecode(error.object) if isinstance(error, UnicodeDecodeError) else str(error)


def cause_of(error: Exception) -> str:
    return _CPP_TRAIL.sub("", _text(error)).strip()


def load_error(error: Exception) -> Exception:
    kind = NotImplementedError if _UNSUPPORTED.search(_text(error)) else RuntimeError
    return kind(cause_of(error))


def run_error(error: Exception) -> Exception:
    cause = cause_of(error)
    if _UNSUPPORTED.search(str(error)):
        return NotImplementedError(cause)
    # A node of a model that loaded fails because of the values or the shapes that reach it.
    by_input = re.search("INVALID_ARGUMENT|Non-zero status code returned while running", str(error))
    if by_input and not re.search("Failed to allocate|bad_alloc", cause):
        return ValueError(cause.replace("Non-zero status code returned while running", "in the"))
    return RuntimeError(cause)
