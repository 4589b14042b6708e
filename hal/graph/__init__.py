"""Preparing an ONNX model for a runtime that has only some of ONNX.

`lower` is the whole of it: `simplify`, then `add_limits`, `legalize` and `assemble`.
"""

from hal.graph.builder import Rewrite
from hal.graph.draft import Draft, assemble
from hal.graph.legalize import legalize
from hal.graph.limits import add_limits
from hal.graph.lowering import Lowered, check_ahead, lower
from hal.graph.simplify import simplify

__all__ = [
    "Draft",
    "Lowered",
    "Rewrite",
    "add_limits",
    "assemble",
    "check_ahead",
    "legalize",
    "lower",
    "simplify",
]
