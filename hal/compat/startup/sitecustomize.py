"""`hal exec` puts this folder on PYTHONPATH, so every Python that it starts runs this file first.

It may be any Python, with or without hal. It imports nothing until the runtime is imported.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

OLDEST_RUNTIME = (1, 22)
"""The oldest ONNX Runtime that hal's backend supports."""


def _patch(version: str) -> None:
    import importlib.util
    import json

    chosen = json.loads(os.environ["HAL_EXEC"])
    if (found := importlib.util.find_spec("hal")) is None:
        if chosen["abi"] != sys.implementation.cache_tag:
            problem = f"{sys.executable} has no hal: install inference-hal for it"
            raise SystemExit(f"hal exec: {problem}")
        sys.path += [folder for folder in chosen["path"] if folder not in sys.path]
    elif not any(os.path.isdir(f"{x}/compat") for x in found.submodule_search_locations or ()):
        problem = f"the program's `hal` is {found.origin}, which is another module or too old"
        raise SystemExit(f"hal exec: {problem}: rename it, or upgrade inference-hal")
    too_old = tuple(map(int, version.split(".")[:2])) < OLDEST_RUNTIME
    if too_old and chosen["python"] != sys.executable:  # Then a worker runs hal's own.
        os.environ.setdefault("HAL_ONNXRUNTIME_PYTHON", chosen["python"])

    from hal.compat import defaults, patching

    patching.apply(defaults.Defaults(chosen["backend"], chosen["context"], chosen["quiet"]))


class _PatchOnImport:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "onnxruntime" or "HAL_EXEC" not in os.environ:
            return None
        others = [
            x for x in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(x, "find_spec")
        ]
        spec: Any = next(filter(None, (x.find_spec(name, path, target) for x in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: "Any") -> None:
                execute(module)
                if module.__name__ == name:
                    _patch(module.__version__)

            spec.loader.exec_module = execute_and_patch
        return spec


def _run_the_shadowed_sitecustomize() -> None:
    """Off the path, this folder is also hidden from hal's own workers."""
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    this = sys.modules.pop(__name__)
    try:
        __import__("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _PatchOnImport())
    _run_the_shadowed_sitecustomize()
