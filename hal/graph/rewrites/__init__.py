"""Ways to compute an operator through others, for any runtime that refuses it."""

import onnx_ir as ir

from hal.graph.builder import Builder, Rewrite, constant_value
from hal.graph.folding import fold
from hal.graph.reader import function_body
from hal.graph.rewrites.table import REWRITES


def _folded(b: Builder, node: ir.Node) -> list[ir.Value] | None:
    arrays = fold(node)
    return None if arrays is None else [constant_value(array) for array in arrays]


def shared_rewrites(op_type: str) -> list[Rewrite]:
    return [_folded, *REWRITES.get(op_type, ()), function_body]
