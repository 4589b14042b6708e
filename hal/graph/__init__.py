"""Working on ONNX graphs, chiefly to prepare a model for a runtime that has only some of ONNX.

`lowering.lower` is the whole of that: `reading/` simplifies the model, `guards/` checks its
indices, and `legalize` replaces refused nodes through `rewrites/`. All make nodes with `building/`.
`analysis/` finds where NaN can arise, and `cutting` makes models of parts of a model.
"""

import logging

from hal.errors import printable
from hal.graph import _onnx_ir  # noqa: F401 - before any other module imports onnx_ir
from hal.graph.building.builder import Rewrite
from hal.graph.building.draft import Draft, assemble
from hal.graph.guards.indices import add_limits
from hal.graph.legalize import legalize
from hal.graph.lowering import Lowered, lower
from hal.graph.reading.simplify import simplify
from hal.graph.trials import check_ahead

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


class _Quietly(logging.Handler):
    """onnx_ir logs tracebacks, and a model's names as they are, when the model is invalid.

    With a handler there they stay off the terminal, and an application's log gets them escaped.
    """

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = printable(record.getMessage()), ()
        if record.exc_info:
            record.exc_text = printable(logging.Formatter().formatException(record.exc_info))


logging.getLogger("onnx_ir").addHandler(_Quietly())
