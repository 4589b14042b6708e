"""Telling whose fault a failure is from its message, for runtimes with one exception class."""

import re
from dataclasses import dataclass

from hal.errors import BackendUnavailableError, Error, InputError, RunError, UnsupportedError

_NO_MEMORY = (
    r"(?i)(failed to|cannot|could not) allocate|bad_(alloc|array)|out.of.(host.|device.)?memory"
)
# The system's own words, and the error codes of OpenCL and Level Zero.
_MACHINE = (
    r"Resource temporarily|Too many open files|No space left on device|pthread_create"
    r"|\b(CL|ZE_RESULT)_(?!ERROR_UNSUPPORTED)[A-Z_]{6}"
)


@dataclass(frozen=True, kw_only=True)
class ErrorPatterns:
    """Regular expressions that classify the RuntimeErrors which a driver lets through.

    A lack of memory, a failing device and any message that matches nothing are the machine's
    fault, so that no wrong verdict is cached and the next device is tried. Each pattern's default
    matches nothing.
    """

    unsupported: str = "(?!)"
    """While loading, an UnsupportedError."""
    bad_input: str = "(?!)"
    """In a run, an InputError."""
    machine: str = "(?!)"
    """The machine's fault, even if one of those two matches as well."""
    names: str = "(?!)"
    """Where a message quotes names from the model, which say nothing of the cause."""
    noise: str = "(?!)"
    """Left out of every message, such as the places in the runtime's source code."""

    def cleaned(self, message: str) -> str:
        return " ".join(re.sub(self.noise, "", message).split())

    def classified(self, message: str, running: bool) -> tuple[type[Error], str]:
        """The class to raise, and its message."""
        said, cause = re.sub(self.names, "", message), self.cleaned(message)
        machines = RunError if running else BackendUnavailableError
        if re.search(_NO_MEMORY, said):
            return machines, f"out of memory: {cause}"
        known = self.bad_input if running else self.unsupported
        if re.search(_MACHINE, said) or re.search(self.machine, said) or not re.search(known, said):
            return machines, cause
        if running:
            return InputError, f"the model can't take these inputs: {cause}"
        return UnsupportedError, cause
