"""Talks to ONNX Runtime, in whichever process and interpreter has it."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # The runtime and its plugins read it as they load.

import onnxruntime as ort

from .hardware import probe
from .opening import open_network
from .sessions import optimise, simplify, try_loading

__all__ = ["open_network", "optimise", "probe", "simplify", "try_loading"]

ort.disable_telemetry_events()  # The most that can be done if the application imported it first.
