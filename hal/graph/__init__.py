"""Working on ONNX graphs, chiefly to prepare a model for a runtime that has only some of ONNX.

`lowering.lower` is the whole of that: `reading/` simplifies the model, `guards/` checks its
indices, and `legalize` replaces refused nodes through `rewrites/`. All make nodes with `building/`.
`analysis/` finds where NaN can arise, and `cutting` makes models of parts of a model.
"""

import logging

from hal.errors import printable
from hal.graph import _onnx_ir  # noqa: F401 - before any other module imports onnx_ir
from hal.graph.building.builder import Rewrite
from hal.graph.building.draft import assemble
from hal.graph.legalize import legalize
from hal.graph.lowering import Lowered, check_ahead, lower
from hal.graph.reading.simplify import simplify

__all__ = ["Lowered", "Rewrite", "assemble", "check_ahead", "legalize", "lower", "simplify"]


class _Quietly(logging.Handler):
    """onnx_ir logs tracebacks, and a model's names as they are, when the model is invalid.

    With a handler there they stay off the terminal, and an application's log gets them escaped.
    """

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = printable(record.getMessage()), ()
        if record.exc_info:
            record.exc_text = printable(logging.Formatter().formatException(record.exc_info))


logging.getLogger("onnx_ir").addHandler(_Quietly())
