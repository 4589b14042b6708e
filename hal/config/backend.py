"""How a plugin describes its backend."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hal.config.error_patterns import ErrorPatterns
from hal.config.fields import ContextFields
from hal.config.options import BackendOptions, Options

API_VERSION = 1
"""The version of the plugin API that this release of hal speaks."""

DEFAULT_BACKEND = "onnxruntime"
"""For a caller who names none, unless tuning chose another."""

REFERENCE = "onnxruntime"
"""With its optimiser off, it gives the results that every backend is verified against."""

OWN_RUNTIMES = {"tflite": "litert"}
"""The formats that have another default and reference than those two."""


def default_backend(model_format: str) -> str:
    return OWN_RUNTIMES.get(model_format, DEFAULT_BACKEND)


def reference_backend(model_format: str) -> str | None:
    return REFERENCE if model_format == "onnx" else OWN_RUNTIMES.get(model_format)


@dataclass(frozen=True)
class Flag:
    """Another spelling of an option on the command line, such as the runtime's own."""

    spelling: str
    """With its dashes."""
    target: str
    """A field of the Context, or one of the backend's own options."""
    bare: str | None = None
    """The value if none follows. Any other then needs `=`, and another flag's value wins."""
    convert: Callable[[str], Any] | None = None
    """From the flag's text to the option's value. It raises ValueError for a bad one."""


@dataclass(frozen=True)
class Optimizer:
    """How to switch a runtime's graph optimiser off, when verification finds it at fault."""

    off: Mapping[str, Any]
    """The backend's own options that switch all of it off."""
    passes: tuple[str, ...] = ()
    """Those that can be switched off singly, the likeliest to be at fault first."""
    without: Callable[[Mapping[str, Any], str], Mapping[str, Any]] = lambda options, _: options
    """The backend's own options, changed to skip these passes, which are joined by semicolons."""


@dataclass(frozen=True, kw_only=True)
class Backend:
    """What `hal_describe` returns: the facts about a backend that need no runtime."""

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

    file_identifiers: Mapping[str, bytes] = field(default_factory=dict)
    """For those that are FlatBuffers, bytes 4 to 8, which tell the format under any name."""

    options: type[BackendOptions] = BackendOptions
    """The class of its own options."""

    run_options: type[Options] = Options
    """What `RunOptions(options=...)` takes for it. A field's alias is its native key."""

    flags: tuple[Flag, ...] = ()
    """Other spellings of options for the command line."""

    optimizer: Optimizer | None = None
    """Lets a session switch off the graph optimiser when verification finds it at fault."""

    error_patterns: ErrorPatterns | None = None
    """For a runtime that raises RuntimeError for every failure."""

    isolate: bool = False
    """Run in a worker by default, because the runtime can crash or hang."""

    thread_safe: bool = False
    """One network can serve several threads at once. Otherwise hal makes them take turns."""

    static_shapes: bool = False
    """The runtime has no dynamic shapes, so hal prepares a network for each set of them."""

    resizes_tflite: bool = False
    """It takes any size along a .tflite model's free axes. Otherwise only the stored shapes do."""

    int8_kernels: bool = False
    """It runs quantised ONNX models quickly, so tuning tries other plugins' recipes on it."""

    refuses_nan: bool = False
    """It raises for a NaN that int8 would hide, so hal needn't scan a tuned model's inputs."""

    operators: frozenset[str] = frozenset()
    """ONNX operators that it promises for ordinary float32 use. Conformance holds it to them."""

    known_differences: Mapping[str, str] = field(default_factory=dict)
    """Conformance cases whose result differs in a way that ONNX permits, each with the reason."""

    never_run: Mapping[str, str] = field(default_factory=dict)
    """The options and paths that have never run on real hardware, each with a sentence."""

    def options_in(self, context: ContextFields) -> Any:
        """The backend's own options, as an instance of its class."""
        return self.options(**context.options.get(self.name, {}))
