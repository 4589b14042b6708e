"""Run neural networks on any inference runtime through one checked Context."""

import importlib
from typing import TYPE_CHECKING, Any

# Now, so that a fork waits for the imports that other threads make on first use.
from hal import forking  # noqa: F401
from hal.errors import (
    BackendUnavailableError,
    BackendWarning,
    ContextError,
    Error,
    InputError,
    MismatchError,
    ModelError,
    OptionWarning,
    RunError,
    RunTimeoutError,
    UnsupportedError,
    WorkerError,
)

if TYPE_CHECKING:
    from hal.comparing import Comparison, compare
    from hal.context import BindMode, Context
    from hal.folders import FolderRun, run_folder
    from hal.loading import load
    from hal.profiling import Profile
    from hal.report import Outcome, Placement, Report, Status
    from hal.run_options import RunOptions
    from hal.runtime.catalogue import BackendInfo, backends
    from hal.session import Session
    from hal.tensors import TensorSpec
    from hal.tuning.tuner import Tuning, tune

# Imported on first use, so that a program pays only for what it calls.
_HOMES = {
    "BackendInfo": "hal.runtime.catalogue",
    "BindMode": "hal.context",
    "Comparison": "hal.comparing",
    "Context": "hal.context",
    "FolderRun": "hal.folders",
    "Outcome": "hal.report",
    "Placement": "hal.report",
    "Profile": "hal.profiling",
    "Report": "hal.report",
    "RunOptions": "hal.run_options",
    "Session": "hal.session",
    "Status": "hal.report",
    "TensorSpec": "hal.tensors",
    "Tuning": "hal.tuning.tuner",
    "backends": "hal.runtime.catalogue",
    "compare": "hal.comparing",
    "load": "hal.loading",
    "run_folder": "hal.folders",
    "tune": "hal.tuning.tuner",
}

__all__ = [
    "BackendInfo",
    "BackendUnavailableError",
    "BackendWarning",
    "BindMode",
    "Comparison",
    "Context",
    "ContextError",
    "Error",
    "FolderRun",
    "InputError",
    "MismatchError",
    "ModelError",
    "OptionWarning",
    "Outcome",
    "Placement",
    "Profile",
    "Report",
    "RunError",
    "RunOptions",
    "RunTimeoutError",
    "Session",
    "Status",
    "TensorSpec",
    "Tuning",
    "UnsupportedError",
    "WorkerError",
    "backends",
    "compare",
    "load",
    "run_folder",
    "tune",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'hal' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return __all__
