"""Talks to OpenVINO, in whichever process and interpreter has it."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # Importing it would report the import.

import openvino as ov

_CORE = ov.Core()
_OWNER = os.getpid()


def probe() -> dict[str, Any]:
    bf16 = "BF16" in _CORE.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return {"version": ov.__version__, "devices": ["cpu"], "bf16": bf16}


def _cause(error: Exception) -> str:
    """The message without the trail of C++ source files that it passed through."""
    return " ".join(
        re.sub(r"(Exception from|Check '.*' failed at) \S+:\d+:", "", str(error)).split()
    )


class Network:
    def __init__(self, model: Any, config: Any, inputs: Any, limits: Any, hides_nan: Any) -> None:
        self._compiled = _CORE.compile_model(model, "CPU", config)
        self._inputs, self._limits, self._hides_nan = inputs, limits, hides_nan
        self._idle: list[Any] = []
        # Its kernels write out of bounds for shapes that don't fit each other. Its graph checks.
        self._check_shapes = functools.lru_cache(4096)(
            lambda *shapes: model.clone().reshape(dict(enumerate(map(ov.PartialShape, shapes))))
        )

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        try:
            request = self._idle.pop()
        except IndexError:  # A request serves one thread at a time.
            request = self._compiled.create_infer_request()
        # By position, because OpenVINO merges the names of tensors that it finds equal.
        for name, tensor in zip(self._inputs, request.input_tensors, strict=True):
            array = feeds[name]
            if self._hides_nan and array.dtype.kind == "f" and np.isnan(array).any():
                raise ValueError(f"{name!r} holds NaN, which {self._hides_nan[0]} would hide")
            tensor.shape = array.shape
            tensor.data[...] = array
        try:
            self._check_shapes(*(feeds[name].shape for name in self._inputs))
            request.infer(share_outputs=True)
        except RuntimeError as error:
            raise ValueError(f"the model can't take these inputs: {_cause(error)}") from None
        results = [tensor.data.copy() for tensor in request.output_tensors]
        self._idle.append(request)
        for (node, low, high), seen in zip(reversed(self._limits), reversed(results), strict=False):
            if seen.size and not low <= float(seen.min()) <= float(seen.max()) <= high:
                raise ValueError(f"a value in node {node!r} doesn't fit {low} to {high}, its limit")
        return results


def open_network(path: str, **arguments: Any) -> Network:
    if os.getpid() != _OWNER:
        raise NotImplementedError("its threads don't survive a fork: leave isolate at its default")
    try:
        model = _CORE.read_model(Path(path))
        for operation in model.get_ops():
            if operation.get_type_name() == "TopK" and operation.get_attributes()["sort"] != "none":
                operation.set_attribute("stable", True)  # ONNX wants ties in their first order.
        return Network(model, **arguments)
    except Exception as error:
        raise NotImplementedError(_cause(error)) from None
