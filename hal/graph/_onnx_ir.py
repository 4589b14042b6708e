"""Imports onnx_ir, and leaves SymPy to be imported when onnx_ir first uses it.

SymPy takes longer to import than a small model takes to prepare, and onnx_ir needs it only for
arithmetic on symbolic dimensions, which hal never does. `importlib.util.LazyLoader` can't defer
it, since an `import` statement counts as a use.
"""

import importlib
import sys
import threading
import types
from typing import Any

_TABULATED = ("Max", "Min", "Mod", "floor", "sqrt")
"""onnx_ir looks these functions up as it is imported."""


class _LazySympy(types.ModuleType):
    """Gives SymPy's own attributes, also to another thread that imports it meanwhile."""

    importer: int | None = threading.get_ident()

    def withdraw(self) -> None:
        self.importer = None
        if sys.modules.get("sympy") is self:
            sys.modules.pop("sympy", None)

    def __getattr__(self, name: str) -> Any:
        if name in _TABULATED and self.importer == threading.get_ident():
            return lambda *arguments: getattr(self, name)(*arguments)
        self.withdraw()
        return getattr(importlib.import_module("sympy"), name)


_lazy = _LazySympy("sympy")
sys.modules.setdefault("sympy", _lazy)
try:
    import onnx_ir  # noqa: F401
finally:
    _lazy.withdraw()
