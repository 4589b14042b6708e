"""`hal.backends()`: what this machine can run, and why not the rest."""

import contextlib
import os
from dataclasses import dataclass, field

from hal.config import registry
from hal.errors import Error
from hal.runtime.local import LocalRuntime
from hal.runtime.locate import Installation, locate, probe
from hal.runtime.remote import RemoteRuntime
from hal.runtime.worker.process import Launch

_PROBE_SECONDS = 120


@dataclass(frozen=True)
class BackendInfo:
    name: str
    available: bool
    version: str | None = None
    devices: list[str] = field(default_factory=list)
    reason: str | None = None
    """Why it is missing, or some of its devices are, and the command that fixes it."""
    emulated_devices: list[str] = field(default_factory=list)
    """Those that only software stands for. None is used unless it is asked for by name."""


def examine(plugin: registry.Plugin, installation: Installation) -> BackendInfo:
    # In a worker where there are any: a runtime that crashes at import must not take the caller.
    launch = Launch(plugin.name, installation.interpreter, plugin.backend.driver)
    here = installation.here and os.name != "posix"
    runtime = LocalRuntime(plugin.backend) if here else RemoteRuntime(launch, _PROBE_SECONDS)
    with contextlib.closing(runtime):
        found = probe(plugin, installation, runtime)
    problems = "; ".join(found.get("problems", ())) or None
    emulated = list(found.get("emulated_devices", ()))
    return BackendInfo(
        plugin.name, True, found["version"], list(found["devices"]), problems, emulated
    )


def backend_info(name: str) -> BackendInfo:
    try:
        plugin = registry.plugin(name)
        return examine(plugin, locate(plugin))
    except Error as error:
        return BackendInfo(name, False, reason=str(error))


def backends() -> list[BackendInfo]:
    """Every backend that has a plugin, whether or not it works here."""
    found = [backend_info(name) for name in registry.names()]
    return found + [BackendInfo(name, False, reason=why) for name, why in registry.shadowed()]
