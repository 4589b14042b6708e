"""Graph edits that work around ONNX Runtime's faults. `pipeline.py` runs them in order.

A model stays in its own opset and is changed as little as possible. Other backends are verified
against this one, so it shares none of their rewrites. The submodules import onnx_ir, which is
slow, so `suspects.py` decides first whether a model may need them.
"""

from dataclasses import dataclass, field
from typing import Any

from hal.plugin import Guard


@dataclass
class Edited:
    content: bytes | None = None
    """None stands for the model itself."""
    choices: dict[str, Any] = field(default_factory=lambda: {"avoided": []})
    """Keywords for `source_of`."""
    guards: list[Guard] = field(default_factory=list)
    names: dict[str, str] | None = None
    """For profiling: the model's node behind each name that the runtime may give one."""
