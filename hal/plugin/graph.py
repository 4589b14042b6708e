"""What a plugin needs to check, rewrite and convert the nodes of `Preparation.graph()`.

Importing this imports onnx, so do it inside the hooks that need it.
"""

from hal.graph.builder import Builder, Rewrite
from hal.graph.hazards import Hazards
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

__all__ = [
    "Builder",
    "Hazards",
    "Origin",
    "Rewrite",
    "attribute",
    "attributes",
    "constant",
    "dimensions",
    "integers",
    "narrow",
    "non_negative",
    "operand",
    "origin",
    "static_shape",
    "subgraphs",
]
