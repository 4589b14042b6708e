"""The public API for plugins. Graph tools are in `hal.plugin.graph`, which is slow to import.

A plugin has two halves. The host half implements the hooks of `hal.hookspecs`. The driver is one
file or package that imports only the standard library, NumPy and the runtime. It has these:

- `probe()` returns `{"version": str, "devices": ["cpu", ...]}`, with anything else that the host
  half wants to know.
- `open_network(**arguments)` takes what `hal_open` gave. It returns an object whose `run(feeds)`
  takes a dict of checked arrays, leaves them unchanged, keeps none of them, and returns a list
  of new arrays in the order of the outputs. The object may have `close()`. For a format other
  than ONNX or TensorFlow Lite it needs `info`, a dict with `inputs` and `outputs`, each a list of
  `{"name": str, "dtype": str, "shape": list}`.

The network may also have these:

- `run(feeds, settings)`, if `hal_configure_run` gives settings.
- `profile()`, if the plugin reports `profiling` as applied. It lists the last run's nodes, each
  as `{"name": str, "op_type": str, "start": seconds into the run, "duration": seconds}`. If
  `info["profiled_runs"]` is set, it is called after up to that many runs, and each item's `"run"`
  counts back from the last, which is 0.
- `tuning_results()`, which lists what the runtime's own tuner has found, as JSON objects.
- `interrupt()`, which another thread calls to end the runs under way at their next node.

A driver reports with Python's own exceptions. NotImplementedError becomes UnsupportedError,
ImportError becomes BackendUnavailableError and TimeoutError becomes RunTimeoutError. In `run`,
ValueError means bad input. While loading, MemoryError and OSError are the machine's fault, and
become BackendUnavailableError. Any other is a ModelError while loading and a RunError in a run.

For a runtime that reads its log level at import, a worker has `HAL_VERBOSE` set to "0" or "1".
"""

from hal.config.backend import API_VERSION, Backend, Flag, Optimizer
from hal.config.context import Context
from hal.config.devices import first_present, kind_of
from hal.config.error_patterns import ErrorPatterns
from hal.config.options import BackendOptions, Integer, Listed, Location, Lossy, Options
from hal.errors import (
    BackendUnavailableError,
    BackendWarning,
    ContextError,
    Error,
    InputError,
    ModelError,
    Refusal,
    RunTimeoutError,
    UnsupportedError,
    WorkerError,
)
from hal.hookspecs import hookimpl
from hal.model import Model
from hal.model.guards import Guard
from hal.model.source import SideFile
from hal.plugin.native_keys import WithNativeKeys
from hal.plugin.preparation import Preparation
from hal.plugin.request import Request, RunRequest, Settings
from hal.plugin.tuning import Derivation, ModelConfig, Recipe, ResultsFormat, Variant
from hal.progress import Progress
from hal.storage.files import replacing
from hal.storage.weights import store_weights
from hal.system.cpu import BindMode, allowed_cores, int8_sums_saturate
from hal.system.cpu import features as cpu_features
from hal.system.interpreter import Interpreter
from hal.tensors import Array, TensorSpec

__all__ = [
    "API_VERSION",
    "Array",
    "Backend",
    "BackendOptions",
    "BackendUnavailableError",
    "BackendWarning",
    "BindMode",
    "Context",
    "ContextError",
    "Derivation",
    "Error",
    "ErrorPatterns",
    "Flag",
    "Guard",
    "InputError",
    "Integer",
    "Interpreter",
    "Listed",
    "Location",
    "Lossy",
    "Model",
    "ModelConfig",
    "ModelError",
    "Optimizer",
    "Options",
    "Preparation",
    "Progress",
    "Recipe",
    "Refusal",
    "Request",
    "ResultsFormat",
    "RunRequest",
    "RunTimeoutError",
    "Settings",
    "SideFile",
    "TensorSpec",
    "UnsupportedError",
    "Variant",
    "WithNativeKeys",
    "WorkerError",
    "allowed_cores",
    "cpu_features",
    "first_present",
    "hookimpl",
    "int8_sums_saturate",
    "kind_of",
    "replacing",
    "store_weights",
]
