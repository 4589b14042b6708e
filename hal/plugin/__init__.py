"""The public API for plugins. Graph tools are in `hal.plugin.graph`, which is slow to import.

A plugin has two halves. The host half implements the hooks of `hal.hookspecs`. The driver is one
file or package that imports only the standard library, NumPy and the runtime. docs/plugins.md says
what it needs.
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
