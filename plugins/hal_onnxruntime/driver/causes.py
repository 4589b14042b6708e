"""From the runtime's exceptions to Python's own, with the cause in plain words."""

import os
import re

_UNSUPPORTED = re.compile(
    "NOT_IMPLEMENTED|No Op registered|not a registered|under development|construct locale"
    "|[Nn]ot (yet |currently )?supported|[Uu]nsupported|not defined for|Provider type for "
    "|Failed to finalize QNN graph"
)
_NO_MEMORY = re.compile(
    "Failed to allocate|bad_alloc|bad allocation|[Oo]ut of memory|Cannot allocate memory"
    "|Available memory of .* is smaller|ALLOC_FAILED|E_OUTOFMEMORY|pthread_create failed"
)
# Each vendor's library failing, or its device lost.
_DEVICE_FAILED = re.compile(
    r"\b(CU[A-Z_]+|HIP[A-Z]*|ROC[A-Z]+|MIOPEN|NCCL|CANN) (failure|error)|\bcudaError|CUDNN_STATUS_"
    r"|NPU crashed|SSR detected|QNN graph execute error|[Dd]evice (is |was )?(lost|removed)"
    r"|DEVICE_(LOST|REMOVED|HUNG)|887A000[567]|enqueue failed|No space left on device"
)
_UNKNOWN = "is not a registered function/op"
_NODE_NAME = re.compile(r"Name:'.*?' ?(?=Status Message)")
# A check that hal put into the graph is a node that fails, and its name says why.
_OWN_CHECK = re.compile(r"Name:'hal: (.*?)\.[^']*' ?Status Message: (indices|.*size != 0)")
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


def _machines_fault(error: Exception) -> type[Exception] | None:
    said = _NODE_NAME.sub("", _text(error))
    if isinstance(error, MemoryError) or _NO_MEMORY.search(said):
        return MemoryError
    return OSError if _DEVICE_FAILED.search(said) else None


def load_error(error: Exception) -> Exception:
    kind = NotImplementedError if _UNSUPPORTED.search(_text(error)) else RuntimeError
    cause = cause_of(error).replace(_UNKNOWN, f"{_UNKNOWN} (see the option custom_op_libraries)")
    return (_machines_fault(error) or kind)(cause)


def run_error(error: Exception) -> Exception:
    if check := _OWN_CHECK.search(_text(error)):
        return ValueError(check[1])
    cause, said = cause_of(error), _NODE_NAME.sub("", _text(error))
    if _machines_fault(error) or re.search(" : (EP_FAIL|ENGINE_ERROR) : ", said):
        return RuntimeError(cause or "out of memory")
    if _UNSUPPORTED.search(said):
        return NotImplementedError(cause)
    # Any other node of a model that loaded fails because of the values or shapes that reach it.
    if re.search("INVALID_ARGUMENT|Non-zero status code returned while running", said):
        return ValueError(cause.replace("Non-zero status code returned while running", "in the"))
    return RuntimeError(cause)
