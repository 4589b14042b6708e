"""Reading a graph's constants, wherever they are stored."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

LARGEST_HALF = 65504.0


class Weights:
    def __init__(self, files: Mapping[str, Path]) -> None:
        self._files = files

    def array(self, value: ir.Value | None) -> Any:
        """None unless it is a constant. An input with a default is one, as hal never feeds it."""
        tensor = None if value is None else ir.convenience.get_const_tensor(value)
        if not isinstance(tensor, ir.ExternalTensor):
            return None if tensor is None else tensor.numpy()
        path = self._files[str(tensor.location)]
        flat = np.fromfile(path, tensor.dtype.numpy(), tensor.size, offset=tensor.offset or 0)
        return flat.reshape(tensor.shape.numpy())

    def largest(self, value: ir.Value | None) -> float | None:
        """The largest size among a float32 constant's numbers."""
        array = self.array(value)
        if array is None or array.dtype != np.float32:
            return None
        return float(max(array.max(initial=0), -array.min(initial=0)))
