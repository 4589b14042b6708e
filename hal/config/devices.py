"""Choosing among the devices that a runtime has."""

from collections.abc import Mapping, Sequence
from typing import Any

from hal.config.context import Context
from hal.config.registry import Plugin
from hal.errors import BackendUnavailableError


def kind_of(device: str) -> str:
    """`cpu`, `gpu` or `npu`, for a device such as `gpu:1`."""
    return device.partition(":")[0]


def first_present(backend: str, wanted: Sequence[str], present: Sequence[str]) -> str:
    """The first of the wanted devices that is there. `gpu` stands for any `gpu:N`."""
    for choice in wanted:
        for device in present:
            if choice in (device, kind_of(device)):
                return device
    hint = f"to let the CPU stand in, list it too, as in devices={[*wanted, 'cpu']}"
    raise BackendUnavailableError(
        f"{backend} has no {' or '.join(wanted)} here, only {', '.join(present) or 'others'}"
        + ("" if "cpu" in wanted else f": {hint}")
    )


def choose_device(plugin: Plugin, context: Context, facts: Mapping[str, Any]) -> str:
    """`facts` are what the driver's `probe` returned."""
    chosen: str | None = plugin.hook.hal_choose_device(
        context=context, options=plugin.backend.options_in(context), runtime=facts
    )
    if chosen:
        return chosen
    names, vendor = facts.get("device_names", {}), context.vendor or ""
    others = {x for x, name in names.items() if x != "cpu" and vendor not in name.lower()}
    present = [device for device in facts["devices"] if device not in others]
    return first_present(plugin.name, context.devices, present)
