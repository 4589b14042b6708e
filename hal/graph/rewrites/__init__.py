"""Ways to compute an operator through others, for any runtime that refuses it.

A rewrite may use any operator, even its own: `legalize` tries each until one is accepted.
"""

import onnx_ir as ir

from hal.graph.building.builder import Builder, Rewrite
from hal.graph.building.folding import fold
from hal.graph.reading.reader import function_body
from hal.graph.rewrites import (  # noqa: F401 (Importing them fills the table.)
    arithmetic,
    broadcasting,
    dtypes,
    functions,
    indexing,
    layout,
    normalization,
    products,
    recurrent,
    reductions,
    sampling,
    windows,
)
from hal.graph.rewrites.table import REWRITES

# ONNX's definitions of these overflow or cancel.
_UNSAFE_BODIES = {
    "GroupNormalization",
    "LayerNormalization",
    "MeanVarianceNormalization",
    "ReduceLogSumExp",
    "Softplus",
}


def _folded(b: Builder, node: ir.Node) -> list[ir.Value] | None:
    arrays = fold(node, b.allowance)
    return None if arrays is None else [b.constant(array) for array in arrays]


def shared_rewrites(op_type: str) -> list[Rewrite]:
    """In the order to try them."""
    return [
        _folded,
        dtypes.through_float32,
        *REWRITES.get(op_type, ()),
        *([] if op_type in _UNSAFE_BODIES else [function_body]),
        layout.by_gathering,
    ]
