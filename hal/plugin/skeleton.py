"""Guards for the models that a runtime reads by itself, in a format other than ONNX.

Importing this imports onnx, so do it inside `hal_prepare`.
"""

from hal.graph.guards.skeleton import index_guards, nan_guards
from hal.model.skeleton import Operator, Skeleton, Tensor, place_guards

__all__ = ["Operator", "Skeleton", "Tensor", "index_guards", "nan_guards", "place_guards"]
