"""The forms of input that ONNX Runtime takes, and `hal.Session` doesn't."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hal.compat.native import import_runtime
from hal.tensors import TensorSpec

ort = import_runtime()


def on_host(value: Any) -> bool:
    """Whether hal can read this input, which it can't if it is sparse or on a device."""
    if isinstance(value, ort.OrtValue):
        return bool(value.is_tensor() and value.device_name() == "cpu")
    return not isinstance(value, ort.SparseTensor)


def _strings(value: Any) -> Any:
    kind = value.dtype.kind if isinstance(value, np.ndarray) else "O"
    if kind not in "OSV":
        return value
    items = np.array(value, object)
    texts = [str(item) if kind == "O" else item.decode() for item in items.flat]
    return np.array(texts, object).reshape(items.shape)


def _converted(value: Any, spec: TensorSpec) -> Any:
    if isinstance(value, ort.OrtValue):
        value = value.numpy()
    if spec.kind != "tensor" or spec.dtype is None or not isinstance(value, list | np.ndarray):
        return value
    if spec.dtype.hasobject:
        return _strings(value)
    return np.array(value, spec.dtype) if isinstance(value, list) else value


def converted(
    feeds: Mapping[str, Any], specs: Sequence[TensorSpec], overridable: Sequence[TensorSpec]
) -> dict[str, Any]:
    """What can't be converted is left for the session to explain."""
    at_default = {spec.name for spec in overridable if feeds.get(spec.name) is None}
    result = {name: value for name, value in feeds.items() if name not in at_default}
    for spec in (*specs, *overridable):
        with contextlib.suppress(KeyError, OverflowError, TypeError, ValueError):
            result[spec.name] = _converted(result[spec.name], spec)
    return result
