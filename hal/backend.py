"""How a plugin describes its backend."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hal.options import BackendOptions

API_VERSION = 1
"""The version of the plugin API that this release of hal speaks."""

REFERENCE = "onnxruntime"
"""The default backend, and the one whose results the others are verified against."""


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    """The same as the name of the plugin's entry point."""

    api_version: int
    """The plugin API that the plugin was written for. Write the number, not `API_VERSION`."""

    driver: Path
    """The file that talks to the runtime. It imports neither hal nor its own package."""

    module: str
    """The runtime's import name, to see whether this interpreter has it."""

    install_hint: str = ""
    """The command that gets the runtime, if `hal install NAME` doesn't."""

    formats: tuple[str, ...] = ("onnx",)
    """The kinds of model file that it takes, by extension."""

    options: type[BackendOptions] = BackendOptions

    isolate: bool = False
    """Run in a worker by default, because the runtime can crash or hang."""

    thread_safe: bool = False
    """One network can serve several threads at once. Otherwise hal makes them take turns."""

    static_shapes: bool = False
    """The runtime has no dynamic shapes, so hal prepares a network for each set of them."""

    int8_kernels: bool = False
    """It runs quantised ONNX models quickly, so tuning tries other plugins' recipes on it."""

    operators: frozenset[str] = frozenset()
    """ONNX operators that it promises for ordinary float32 use. Conformance holds it to them."""

    known_differences: Mapping[str, str] = field(default_factory=dict)
    """Conformance cases whose result differs in a way that ONNX permits, each with the reason."""
