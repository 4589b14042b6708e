"""Exact rewrites that make a model do less work. They use standard operators only.

Each matches a pattern in the graph, and gives the same results, up to rounding, for every input.
"""

from collections.abc import Callable

import onnx_ir as ir
from onnx_ir.passes import common as passes

from hal.graph.optimizations import attention, convolutions, recurring, slices

_PATTERNS: list[tuple[str, Callable[[ir.Node], bool]]] = [
    ("Reshape", attention.transpose_keys_directly),
    ("Where", attention.drop_nan_guard),
    ("Add", attention.drop_empty_mask),
    ("ReduceMean", convolutions.mean_as_pooling),
    ("ConvTranspose", convolutions.fold_bias),
    ("ConvTranspose", convolutions.as_sub_pixel_convolution),
    ("DepthToSpace", convolutions.delay_depth_to_space),
]


def _tidy(model: ir.Model) -> None:
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)


def optimise(model: ir.Model, observe: recurring.Observe) -> int:
    """Rewrite a model whose constants are folded, in place. Gives the number of rewrites."""
    _tidy(model)
    count = 0
    for op_type, rewrite in _PATTERNS:
        for node in model.graph:  # This visits the nodes that a rewrite adds further on, too.
            if node.op_type == op_type and not node.domain and rewrite(node):
                count += 1
        passes.RemoveUnusedNodesPass()(model)
    _tidy(model)
    count += recurring.store_recurring(model, observe) + slices.push_slices(model.graph)
    _tidy(model)
    return count
