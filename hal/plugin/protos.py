"""ONNX's protobuf classes, as `pb.ModelProto` and so on. Far quicker to import than `onnx`."""

from hal.model.protos import dtype_of, pb

__all__ = ["dtype_of", "pb"]
