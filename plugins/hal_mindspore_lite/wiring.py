"""Tying the tensors of a network to the model's inputs and outputs, and to its guards."""

from typing import Any, NamedTuple

from hal.plugin import Guard


class Wired(NamedTuple):
    content: bytes
    """The file for the converter or the runtime."""
    wiring: dict[str, Any]
    """For the driver. `inputs` maps the network's names to the model's, and `outputs` lists the
    network's names: the model's outputs in order, and then those that only guards read.
    `batch_axes` is from dialect/batches.py."""
    guards: list[Guard]


def attach(
    guards: list[tuple[Any, Guard]], inputs: dict[Any, str], outputs: list[Any]
) -> tuple[list[Guard], list[Any]]:
    """Point each guard at its tensor. Also gives the tensors that must become further outputs."""
    added = list(dict.fromkeys(x for x, _ in guards if x not in inputs and x not in outputs))
    places = {x: position for position, x in enumerate(outputs + added)} | inputs
    return [guard._replace(tensor=places[x]) for x, guard in guards], added
