"""Choosing between this process and a worker."""

import contextlib
import functools
import os
from collections.abc import Mapping
from typing import Any

from hal.config.context import Context
from hal.config.registry import Plugin
from hal.runtime.base import Runtime
from hal.runtime.local import LocalRuntime
from hal.runtime.locate import Installation, locate, probe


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
