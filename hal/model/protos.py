"""ONNX's protobuf classes, without `import onnx`.

That package imports ml_dtypes, which can take longer than loading a small model and running it.
Protobuf keeps one class for each message, so these are the very classes that `onnx` exports.
"""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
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
    """The module `onnx.onnx_ml_pb2`."""

__all__ = ["bodies", "dtype_of", "free_names", "pb", "remove_where"]

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}


def dtype_of(data_type: int) -> np.dtype[Any]:
    """The NumPy dtype for one of `TensorProto.DataType`."""
    name = pb.TensorProto.DataType.Name(data_type).lower()
    if (name := _NUMPY_NAMES.get(name, name)) in np.sctypeDict:
        return np.dtype(name)
    import onnx

    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(data_type))


def bodies(attributes: Iterable[pb.AttributeProto]) -> Iterator[pb.GraphProto]:
    """The subgraphs among these attributes."""
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def free_names(node: pb.NodeProto) -> Iterator[str]:
    """What the node reads, and what its subgraphs read from outside."""
    yield from node.input
    for graph in bodies(node.attribute):
        own = {item.name for item in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in free_names(inner)]
        yield from {*used, *(output.name for output in graph.output)} - own


def remove_where(items: Any, is_unwanted: Callable[[Any], bool]) -> None:
    """From a repeated field, without copying the items that stay."""
    for index in reversed(range(len(items))):
        if is_unwanted(items[index]):
            del items[index]
