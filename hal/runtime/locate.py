"""Finding a backend's runtime: where the user says, in this interpreter, or the private copy."""

import importlib.util
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hal.config.registry import Plugin
from hal.errors import BackendUnavailableError, Error, RunTimeoutError
from hal.runtime.base import Runtime
from hal.storage import files
from hal.system.interpreter import Interpreter

_probes: dict[tuple[str, Interpreter], Mapping[str, Any]] = {}


@dataclass(frozen=True)
class Installation:
    interpreter: Interpreter
    here: bool = False
    """It can run in this process."""


def private_home(name: str) -> Path:
    return files.data_folder() / "runtimes" / name


def private_copy(name: str) -> Path | None:
    """The folder of the last install that finished."""
    try:
        folder = private_home(name) / (private_home(name) / "current").read_text().strip()
    except (OSError, ValueError):
        return None
    return folder if folder.is_dir() else None


def require_private(folder: Path) -> None:
    if risk := files.other_writers(folder):
        raise BackendUnavailableError(
            f"{risk}, so no runtime in it is trusted: make it yours alone, or set HAL_HOME to a "
            "folder that is"
        )


def python_variable(name: str) -> str:
    return f"HAL_{name.upper().replace('-', '_')}_PYTHON"


def fix(plugin: Plugin) -> str:
    if plugin.implements("hal_install"):
        return f"run `hal install {plugin.name}`"
    return f"run `{plugin.backend.install_hint or f'pip install {plugin.backend.module}'}`"


def locate(plugin: Plugin, python: str | None = None) -> Installation:
    if named := python or os.environ.get(python_variable(plugin.name)):
        return Installation(Interpreter((os.path.expanduser(named),)))
    if importlib.util.find_spec(plugin.backend.module):
        return Installation(Interpreter.current(), here=True)
    if plugin.implements("hal_interpreter") and (folder := private_copy(plugin.name)):
        require_private(folder.parent)
        require_private(folder)
        return Installation(plugin.hook.hal_interpreter(folder=folder))
    raise BackendUnavailableError(f"the {plugin.name} runtime isn't installed: {fix(plugin)}")


def probe(plugin: Plugin, installation: Installation, runtime: Runtime) -> Mapping[str, Any]:
    """The runtime's version and devices. It is asked once, as that may take a worker."""
    key = (plugin.name, installation.interpreter)
    if key not in _probes:
        try:
            _probes[key] = runtime.call("probe")
        except RunTimeoutError:
            raise
        except Error as error:
            raise BackendUnavailableError(
                f"the {plugin.name} runtime doesn't work under {installation.interpreter}: "
                f"name another interpreter, or {fix(plugin)}. The cause: {error}"
            ) from error
    return _probes[key]
