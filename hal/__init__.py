"""Run neural networks on any inference runtime through one checked Context."""

import importlib
from typing import TYPE_CHECKING, Any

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
from hal.system import forking

if TYPE_CHECKING:
    from hal.compat.patching import patch
    from hal.compat.session import InferenceSession
    from hal.config.context import Context
    from hal.config.report import Outcome, Placement, Report, Status
    from hal.config.run_options import RunOptions
    from hal.loading import load
    from hal.model.tflite_signatures import extract_signature
    from hal.runtime.catalogue import BackendInfo, backends
    from hal.session.profile import Profile
    from hal.session.session import Session
    from hal.system.cpu import BindMode
    from hal.tensors import TensorSpec
    from hal.tools.compare import Comparison, compare
    from hal.tools.folders import FolderRun, run_folder
    from hal.tuning.api import tune
    from hal.tuning.tuner import Tuning

# Imported on first use, so that a program pays only for what it calls.
_HOMES = {
    "BackendInfo": "hal.runtime.catalogue",
    "BindMode": "hal.system.cpu",
    "Comparison": "hal.tools.compare",
    "Context": "hal.config.context",
    "FolderRun": "hal.tools.folders",
    "InferenceSession": "hal.compat.session",
    "Outcome": "hal.config.report",
    "Placement": "hal.config.report",
    "Profile": "hal.session.profile",
    "Report": "hal.config.report",
    "RunOptions": "hal.config.run_options",
    "Session": "hal.session.session",
    "Status": "hal.config.report",
    "TensorSpec": "hal.tensors",
    "Tuning": "hal.tuning.tuner",
    "backends": "hal.runtime.catalogue",
    "compare": "hal.tools.compare",
    "extract_signature": "hal.model.tflite_signatures",
    "load": "hal.loading",
    "patch": "hal.compat.patching",
    "run_folder": "hal.tools.folders",
    "tune": "hal.tuning.api",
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
    "InferenceSession",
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
    "extract_signature",
    "load",
    "patch",
    "run_folder",
    "tune",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'hal' has no attribute {name!r}")
        with forking.postponed():
            value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return __all__
