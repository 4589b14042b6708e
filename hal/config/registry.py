"""Finding plugins by name. Each is imported on first use, so a broken one harms no other."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pluggy

from hal import hookspecs
from hal.config.backend import API_VERSION, DEFAULT_BACKEND, OWN_RUNTIMES, Backend
from hal.config.fields import ContextFields
from hal.errors import BackendUnavailableError, suggest
from hal.system import forking

if TYPE_CHECKING:
    from importlib import metadata

GROUP = "hal.backends"
_OWN_DISTRIBUTION = "inference-hal"
_DEFAULTS = {DEFAULT_BACKEND, *OWN_RUNTIMES.values()}


def canonical(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _distribution(entry_point: metadata.EntryPoint) -> str:
    return canonical(entry_point.dist.name) if entry_point.dist else entry_point.value


class Plugin:
    """One plugin, under a plugin manager of its own."""

    def __init__(self, name: str, hooks: object) -> None:
        self.name = name
        self._manager = pluggy.PluginManager("hal")
        self._manager.add_hookspecs(hookspecs)
        self._manager.register(hooks, name=self.name)
        self._manager.check_pending()
        self.hook: Any = self._manager.hook
        self.backend: Backend = self.hook.hal_describe()
        if not isinstance(self.backend, Backend):
            raise TypeError("hal_describe must return a hal.plugin.Backend")
        if self.backend.api_version != API_VERSION:
            raise ValueError(
                f"it targets plugin API {self.backend.api_version}, and this hal has {API_VERSION}"
            )
        if self.backend.name != self.name:
            raise ValueError(f"it calls itself {self.backend.name!r}, unlike its entry point")
        for flag in self.backend.flags:
            if flag.target not in {*ContextFields.model_fields, *self.backend.options.model_fields}:
                raise ValueError(
                    f"its flag {flag.spelling} sets {flag.target!r}, which is no option"
                )
        if not self.implements("hal_open"):
            raise TypeError("it has no hal_open hook")

    def implements(self, hook: str) -> bool:
        return bool(getattr(self.hook, hook).get_hookimpls())


@functools.cache
@forking.postponed()
def _claims() -> dict[str, list[metadata.EntryPoint]]:
    """The entry points that claim each name. The first one has it, and hal's own come first."""
    from importlib import metadata

    claims: dict[str, list[metadata.EntryPoint]] = {}
    for entry_point in metadata.entry_points(group=GROUP):
        claims.setdefault(canonical(entry_point.name), []).append(entry_point)
    for rivals in claims.values():
        if len(rivals) > 1:
            rivals.sort(key=lambda e: (_distribution(e) != _OWN_DISTRIBUTION, _distribution(e)))
    return claims


def names() -> list[str]:
    _claims.cache_clear()
    return sorted(_claims())


def shadowed() -> Iterator[tuple[str, str]]:
    """The plugins that can't load because their name is taken, each with the reason."""
    for name, (owner, *others) in _claims().items():
        for other in others:
            yield (
                f"{name} ({_distribution(other)})",
                f"the name {name!r} is already taken by {_distribution(owner)}: "
                f"rename the entry point, or pip uninstall {_distribution(other)}",
            )


def plugin(name: str) -> Plugin:
    key = canonical(str(name))
    if key not in _DEFAULTS and key not in _claims() and key not in names():
        raise BackendUnavailableError(f"unknown backend {name!r}: {suggest(key, _claims())}")
    return _load(key)


@functools.cache
@forking.postponed()
def _load(name: str) -> Plugin:
    # The defaults come with hal, so most programs are spared a search of what is installed.
    entry_point = None if name in _DEFAULTS else _claims()[name][0]
    try:
        hooks = entry_point.load() if entry_point else importlib.import_module(f"hal_{name}")
        return Plugin(name, hooks)
    except (Exception, SystemExit) as error:
        origin = _distribution(entry_point) if entry_point else _OWN_DISTRIBUTION
        raise BackendUnavailableError(
            f"the {name} plugin from {origin} is broken: {type(error).__name__}: {error}"
        ) from error
