"""Finding a backend's runtime, and reaching it in this process or in a worker."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hal.config.context import Context
from hal.config.registry import Plugin
from hal.errors import BackendUnavailableError, Error, RunTimeoutError
from hal.runtime.base import Runtime
from hal.runtime.local import LocalRuntime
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
    """Where the user says, else in this interpreter, else the private copy."""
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


def connect(
    plugin: Plugin, context: Context, cores: tuple[int, ...] | None
) -> tuple[Installation, Runtime]:
    installation = locate(plugin, context.options.get(plugin.name, {}).get("python"))
    isolate = context.isolate
    if isolate is None:
        isolate = plugin.backend.isolate or context.timeout is not None
    keep_memory = context.allocator != "system"
    in_worker = functools.partial(_in_worker, plugin, installation, context, cores)
    if installation.here and not (isolate and os.name == "posix"):
        return installation, LocalRuntime(plugin.backend, cores, in_worker, keep_memory)
    return installation, in_worker()


def _in_worker(
    plugin: Plugin, installation: Installation, context: Context, cores: tuple[int, ...] | None
) -> Runtime:
    from hal.runtime.remote import RemoteRuntime, borrowed
    from hal.runtime.worker.process import Launch

    driver = plugin.backend.driver
    launch = Launch(plugin.name, installation.interpreter, driver, cores, context.verbose)
    keep_memory = context.allocator != "system"
    return borrowed(launch) or RemoteRuntime(
        launch, context.load_timeout, context.timeout, keep_memory
    )


def runtime_facts(plugin: Plugin, context: Context) -> Mapping[str, Any]:
    """What the runtime that a session with this context would use says of itself."""
    installation, runtime = connect(plugin, context, None)
    with contextlib.closing(runtime):
        return probe(plugin, installation, runtime)
