"""What a plugin needs to check, rewrite and convert the nodes of `Preparation.graph()`.

Importing this imports onnx, so do it inside the hooks that need it.
"""

from hal.graph.analysis.hazards import Hazards, overflow_witnesses
from hal.graph.analysis.masking import Marks
from hal.graph.building.builder import Builder, Rewrite
from hal.graph.building.editing import Editor, Splicer, all_nodes, take_over
from hal.graph.building.inference import definition
from hal.graph.guards.alarms import Alarms
from hal.graph.guards.declared import add_guards
from hal.graph.guards.integers import has_constant_beyond_int32
from hal.graph.int8 import exact_integer_product, mend_quantised, qlinear_as_qdq
from hal.graph.lowering import unsupported
from hal.graph.narrowing import narrow
from hal.graph.nodes import (
    PRODUCTS,
    RESHAPES,
    SHAPES,
    Origin,
    attribute,
    attributes,
    constant,
    differs,
    dimensions,
    integers,
    is_float,
    is_used,
    named,
    non_negative,
    operand,
    origin,
    static_shape,
    subgraphs,
    upstream,
)
from hal.graph.saving import save_model
from hal.graph.workarounds import (
    bound_loops,
    greater_as_less,
    has_irregular_last_window,
    is_workaround,
    pad_then_crop,
    reduce_to_infinity,
    strict_overlap,
)
from hal.model.onnx_format import all_tensors

__all__ = [
    "PRODUCTS",
    "RESHAPES",
    "SHAPES",
    "Alarms",
    "Builder",
    "Editor",
    "Hazards",
    "Marks",
    "Origin",
    "Rewrite",
    "Splicer",
    "add_guards",
    "all_nodes",
    "all_tensors",
    "attribute",
    "attributes",
    "bound_loops",
    "constant",
    "definition",
    "differs",
    "dimensions",
    "exact_integer_product",
    "greater_as_less",
    "has_constant_beyond_int32",
    "has_irregular_last_window",
    "integers",
    "is_float",
    "is_used",
    "is_workaround",
    "mend_quantised",
    "named",
    "narrow",
    "non_negative",
    "operand",
    "origin",
    "overflow_witnesses",
    "pad_then_crop",
    "qlinear_as_qdq",
    "reduce_to_infinity",
    "save_model",
    "static_shape",
    "strict_overlap",
    "subgraphs",
    "take_over",
    "unsupported",
    "upstream",
]
