"""Giving freed memory back to the system. The host and the worker both load this."""

import ctypes
import sys

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def trim() -> None:
    """glibc keeps freed blocks of up to 32 MB for itself until it is asked."""
    getattr(_libc, "malloc_trim", lambda spare: None)(0)
