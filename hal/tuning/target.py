"""A backend as one Context would use it on this machine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from hal.config import registry
from hal.config.context import Context
from hal.config.devices import choose_device, kind_of
from hal.model import Model
from hal.plugin.tuning import Recipe, Variant
from hal.runtime.connect import runtime_facts
from hal.tuning.entry import Hardware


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
        identity = None if self.kind == "cpu" else self._ask("hal_identify_device")
        return Hardware.here(self.kind, identity or "")

    def offers(self, model: Model, level: str, one_shape: bool) -> Sequence[Variant | Recipe]:
        offered = self._ask("hal_tuning_candidates", model=model, level=level, one_shape=one_shape)
        return list(offered or ())

    def _ask(self, hook: str, **arguments: Any) -> Any:
        return getattr(self.plugin.hook, hook)(
            context=self.context,
            options=self.plugin.backend.options_in(self.context),
            runtime=self.runtime,
            device=self.device,
            **arguments,
        )
