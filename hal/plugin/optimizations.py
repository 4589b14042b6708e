"""What a plugin needs to derive a quicker model: the exact rewrites, and small edits of its own.

Importing this imports onnx, so do it inside `hal_derive`.
"""

from hal.graph.noise import fix_noise
from hal.graph.optimizations import optimise
from hal.graph.optimizations.edits import (
    add_constant,
    insert,
    made_by,
    only_reader,
    replace,
    set_size,
)

__all__ = [
    "add_constant",
    "fix_noise",
    "insert",
    "made_by",
    "only_reader",
    "optimise",
    "replace",
    "set_size",
]
