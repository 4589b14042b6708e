"""Backends as one Context would use them on this machine."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from hal.config import registry
from hal.config.backend import default_backend
from hal.config.context import Context
from hal.config.devices import choose_device, kind_of
from hal.errors import BackendUnavailableError, ContextError, UnsupportedError
from hal.model import Model
from hal.plugin.tuning import Recipe, Variant
from hal.runtime.connect import runtime_facts
from hal.tuning.entry import Hardware

Offers = Mapping[str, Sequence[Variant | Recipe]]
"""By backend, with the baseline's first."""


def rank(kind: str, context: Context) -> int:
    """Lower is preferred. One that isn't listed was chosen by a backend's own options."""
    listed = [kind_of(device) for device in context.devices]
    return listed.index(kind) if kind in listed else -1


@dataclass(frozen=True)
class Target:
    plugin: registry.Plugin
    context: Context
    runtime: Mapping[str, Any]
    """What the driver's `probe` returned."""
    device: str

    @classmethod
    def of(cls, backend: str, context: Context) -> Self:
        plugin = registry.plugin(backend)
        runtime = runtime_facts(plugin, context)
        return cls(plugin, context, runtime, choose_device(plugin, context, runtime))

    @property
    def kind(self) -> str:
        return kind_of(self.device)

    @property
    def hardware(self) -> Hardware:
        identity = None
        if self.kind != "cpu":
            listed = self.runtime.get("device_names", {}).get(self.device)
            identity = self._ask("hal_identify_device") or listed
        return Hardware.here(self.kind, identity or "")

    def offers(self, model: Model, level: str, one_shape: bool) -> Sequence[Variant | Recipe]:
        offered = self._ask("hal_tuning_candidates", model=model, level=level, one_shape=one_shape)
        return [
            replace(offer, lossy=True)
            if isinstance(offer, Variant) and self.lossy_among(offer.options)
            else offer
            for offer in offered or ()
        ]

    def lossy_among(self, options: Mapping[str, Any]) -> list[str]:
        return self.plugin.backend.options.lossy_among(options)

    def _ask(self, hook: str, **arguments: Any) -> Any:
        return getattr(self.plugin.hook, hook)(
            context=self.context,
            options=self.plugin.backend.options_in(self.context),
            runtime=self.runtime,
            device=self.device,
            **arguments,
        )


class Lineup:
    """Which backends take part in a search, on which device, and what each offers."""

    def __init__(
        self, model: Model, backend: str | None, context: Context, embeddable: bool
    ) -> None:
        self._model, self._context = model, context
        self.skipped: dict[str, str] = {}
        """Why each of the other backends stays out, or the baseline's own candidates do."""
        usable = self._usable(backend)
        for name, target in usable.items():
            for option in target.lossy_among(context.options.get(name, {})):
                raise ContextError(
                    f"tuning compares with fp32, so the lossy option {name}.{option} can't be set"
                )
        self.device = min((each.kind for each in usable.values()), key=lambda k: rank(k, context))
        self.targets = {name: each for name, each in usable.items() if each.kind == self.device}
        """By backend, with the default first."""
        for name in usable.keys() - self.targets.keys():
            self.skipped[name] = f"not tried: it would run on the {usable[name].kind}"
        # A derived model has other nodes than those that `force_unsupported` names.
        self._derives = self.device == "cpu" and not (embeddable or context.force_unsupported)

    def _usable(self, backend: str | None) -> dict[str, Target]:
        targets, errors = {}, []
        default = default_backend(self._model.format)
        names = sorted(registry.names(), key=lambda name: name != default)
        for name in [backend] if backend else names:
            try:
                if self._model.format not in registry.plugin(name).backend.formats:
                    raise UnsupportedError(f"{name} doesn't take .{self._model.format} models")
                targets[name] = Target.of(name, self._context)
            except Exception as error:
                if backend:
                    raise
                errors.append(error)
                self.skipped[name] = f"unavailable: {error}"
        if not targets:
            missing = any(isinstance(error, BackendUnavailableError) for error in errors)
            causes = "\n".join(map(str, errors))
            raise (BackendUnavailableError if missing else UnsupportedError)(causes)
        return targets

    def _offered(self, target: Target, one_shape: bool) -> list[Variant | Recipe]:
        offered = target.offers(self._model, self._context.tuning_level, one_shape)
        return [offer for offer in offered if self._derives or isinstance(offer, Variant)]

    def offers(self, one_shape: bool) -> Offers:
        offers: dict[str, Sequence[Variant | Recipe]] = {}
        for name, target in self.targets.items():
            try:
                offers[name] = self._offered(target, one_shape)
            except Exception as error:  # A broken plugin harms no other.
                declined = isinstance(error, UnsupportedError)
                why = str(error) if declined else f"hal_tuning_candidates raised {error!r}"
                if offers:
                    self.skipped[name] = f"not tried: {why}"
                    continue
                offers[name] = ()  # It is the baseline, so it takes part without them.
                if not declined:
                    self.skipped[f"{name}, its own candidates"] = f"not tried: {why}"
        return offers

    def recipes(self, offers: Offers) -> list[tuple[str, Recipe]]:
        """Each with the backend that carries it out, which need not be one that is searched."""
        found = [(name, x) for name in offers for x in offers[name] if isinstance(x, Recipe)]
        if not (self._derives and self._model.format == "onnx"):
            return found
        for name in (name for name in registry.names() if name not in offers):
            with contextlib.suppress(Exception):  # A missing runtime or a bug: it lends nothing.
                if registry.plugin(name).implements("hal_derive"):
                    lender = Target.of(name, self._context.without("devices", "vendor"))
                    lent = self._offered(lender, one_shape=False)
                    found += [(name, x) for x in lent if isinstance(x, Recipe) and x.portable]
        return found
