"""What a plugin needs to check, rewrite and convert the nodes of `Preparation.graph()`.

Importing this imports onnx, so do it inside the hooks that need it.
"""

from hal.graph.alarms import Alarms, guard_inner_indices
from hal.graph.builder import Builder, Rewrite
from hal.graph.editing import Editor, all_nodes
from hal.graph.hazards import Hazards
from hal.graph.int8 import avoid_saturation, exact_integer_product, qlinear_as_qdq
from hal.graph.narrowing import narrow
from hal.graph.nodes import (
    Origin,
    attribute,
    attributes,
    constant,
    dimensions,
    integers,
    non_negative,
    operand,
    origin,
    static_shape,
    subgraphs,
)
from hal.graph.overflow import guard_integers

__all__ = [
    "Alarms",
    "Builder",
    "Editor",
    "Hazards",
    "Origin",
    "Rewrite",
    "all_nodes",
    "attribute",
    "attributes",
    "avoid_saturation",
    "constant",
    "dimensions",
    "exact_integer_product",
    "guard_inner_indices",
    "guard_integers",
    "integers",
    "narrow",
    "non_negative",
    "operand",
    "origin",
    "qlinear_as_qdq",
    "static_shape",
    "subgraphs",
]
