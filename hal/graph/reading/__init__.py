"""Importing an ONNX model of any opset: inlined, upgraded to the newest, inferred and folded."""
