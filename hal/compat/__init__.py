"""ONNX Runtime's Python API on top of hal: `hal.InferenceSession`, `hal.patch` and `hal exec`."""
