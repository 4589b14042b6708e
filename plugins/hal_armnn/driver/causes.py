"""Classifying errors. pyarmnn raises a RuntimeError for all, so only the message can tell."""

import contextlib
import re
from collections.abc import Iterator, Mapping

Causes = Mapping[str, type[Exception]]
"""The first pattern that matches gives the class."""

_ENVIRONMENT: Causes = {
    "bad_alloc|allocate memory|out of memory|CL_OUT_OF|CL_MEM_OBJECT_ALLOCATION": MemoryError,
    r"preferred backends .* supported|\bCL error|OpenCL|\bCL_[A-Z]|file not found": OSError,
}
WHILE_PARSING: Causes = {
    **_ENVIRONMENT,
    "not supported|unsupported|n't support|Operator code": NotImplementedError,
}
# hal has checked the model by then, so what Arm NN finds wrong with it is a gap of its own.
WHILE_BUILDING: Causes = {**_ENVIRONMENT, "": NotImplementedError}
WHILE_LOADING: Causes = {**_ENVIRONMENT, "Descriptor: ": NotImplementedError, "": OSError}
# CpuRef trips over a computed index before hal's guard can see it.
WHILE_RUNNING: Causes = {"^Gather: index": ValueError}


@contextlib.contextmanager
def classifying(causes: Causes) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        for pattern, kind in causes.items():
            if re.search(pattern, str(error), re.IGNORECASE):
                raise kind(str(error)) from None
        raise
