"""Reading and changing a TensorFlow Lite model. Importing this doesn't import onnx."""

from hal.model.skeleton import Operator, place_guards
from hal.model.tflite_graph import TFLiteGraph

__all__ = ["Operator", "TFLiteGraph", "place_guards"]
