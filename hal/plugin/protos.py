"""ONNX's protobuf classes, as `pb.ModelProto` and so on. Far quicker to import than `onnx`."""

from hal.model.element_types import UNKNOWN, typed_nodes
from hal.model.protos import dtype_of, pb

__all__ = ["UNKNOWN", "dtype_of", "pb", "typed_nodes"]
