"""Preparing an ONNX model for a runtime that has only some of ONNX.

`lower` is the whole of it: `simplify`, then `add_limits`, `legalize` and `assemble`.
"""

import logging

from hal.errors import printable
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


def _escape(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


# These quote a model's names as they are, in warnings that reach the terminal by default.
for _module in ("serde", "external_data", "passes.common.shape_inference"):
    logging.getLogger(f"onnx_ir.{_module}").addFilter(_escape)
