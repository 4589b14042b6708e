"""Talks to OpenVINO, in whichever process and interpreter has it."""

import os
import re
from pathlib import Path
from typing import Any

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # Importing it would report the import.

import openvino as ov

_CORE = ov.Core()
_OWNER = os.getpid()


def probe() -> dict[str, Any]:
    bf16 = "BF16" in _CORE.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    threads = _CORE.get_property("CPU", "RANGE_FOR_STREAMS")[1]
    return {"version": ov.__version__, "devices": ["cpu"], "bf16": bf16, "threads": threads}


def _cause(error: Exception) -> str:
    """The message without the trail of C++ source files that it passed through."""
    return " ".join(
        re.sub(r"(Exception from|Check '.*' failed at) \S+:\d+:", "", str(error)).split()
    )


class Network:
    def __init__(self, compiled: Any, inputs: list[str]) -> None:
        self._compiled = compiled
        self._inputs = inputs
        self._idle: list[Any] = []

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        try:
            request = self._idle.pop()
        except IndexError:  # A request serves one thread at a time.
            request = self._compiled.create_infer_request()
        try:
            # By position, because OpenVINO merges the names of tensors that it finds equal.
            for index, name in enumerate(self._inputs):
                tensor = request.get_input_tensor(index)
                tensor.shape = feeds[name].shape
                tensor.data[...] = feeds[name]
            request.infer(share_outputs=True)
        except RuntimeError as error:
            raise ValueError(f"the model can't take these inputs: {_cause(error)}") from None
        results = [tensor.data.copy() for tensor in request.output_tensors]
        self._idle.append(request)
        return results


def open_network(path: str, inputs: list[str], config: dict[str, Any]) -> Network:
    if os.getpid() != _OWNER:
        raise NotImplementedError("its threads don't survive a fork: leave isolate at its default")
    try:
        return Network(_CORE.compile_model(_CORE.read_model(Path(path)), "CPU", config), inputs)
    except Exception as error:
        raise NotImplementedError(_cause(error)) from None
