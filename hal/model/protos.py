"""ONNX's protobuf classes, without `import onnx`.

That package imports ml_dtypes, which can take longer than loading a small model and running it.
Protobuf keeps one class for each message, so these are the very classes that `onnx` exports.
"""

import importlib.machinery
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

_MODULE = "onnx.onnx_ml_pb2"


def _generated_module() -> Any:
    package = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    folders = package and package.submodule_search_locations
    spec = importlib.machinery.PathFinder.find_spec(_MODULE, folders) if folders else None
    if not (spec and spec.loader):
        return importlib.import_module(_MODULE)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:
    pb = _generated_module()

__all__ = ["dtype_of", "pb"]

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}


def dtype_of(data_type: int) -> np.dtype[Any]:
    """The NumPy dtype for one of `TensorProto.DataType`."""
    name = pb.TensorProto.DataType.Name(data_type).lower()
    if (name := _NUMPY_NAMES.get(name, name)) in np.sctypeDict:
        return np.dtype(name)
    import onnx

    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(data_type))
