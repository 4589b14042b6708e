"""ONNX's protobuf classes, as `pb.ModelProto` and so on. Far quicker to import than `onnx`."""

from hal.model.element_types import UNKNOWN, typed_nodes
from hal.model.protos import bodies, dtype_of, pb, remove_where

__all__ = ["UNKNOWN", "bodies", "dtype_of", "pb", "remove_where", "typed_nodes"]
