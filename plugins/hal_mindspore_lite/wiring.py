"""Tying the tensors of a network to the model's inputs and outputs, and to its guards."""

import struct
from typing import Any, NamedTuple

from hal.plugin import Guard

_ORDINARY = 2.0**64  # Larger numbers could overflow in a layer, and then cancel to NaN.


class Wired(NamedTuple):
    content: bytes
    """The file for the converter or the runtime."""
    wiring: dict[str, Any]
    """For the driver. `inputs` maps the network's names to the model's, and `outputs` lists the
    network's names: the model's outputs in order, and then those that only guards read.
    `batch_axes` is from dialect/batches.py."""
    guards: list[Guard]


def ordinary(place: str) -> Guard:
    problem = f"{place} NaN, infinity or a number beyond {_ORDINARY:.2g}, which kernels could hide"
    return Guard("", -_ORDINARY, _ORDINARY, problem)


def index_guard(node: str, low: int, size: int) -> Guard:
    """Its Gather gives zeros for an index that is out of range."""
    return Guard("", low, size - 1, f"node {node!r} got an index outside {low} to {size - 1}")


def attach(
    guards: list[tuple[Any, Guard]], inputs: dict[Any, str], outputs: list[Any]
) -> tuple[list[Guard], list[Any]]:
    """Point each guard at its tensor. Also gives the tensors that must become further outputs."""
    added = list(dict.fromkeys(x for x, _ in guards if x not in inputs and x not in outputs))
    places = {x: position for position, x in enumerate(outputs + added)} | inputs
    return [guard._replace(tensor=places[x]) for x, guard in guards], added


def with_numbers(content: bytes, table: Any, field: int, numbers: list[int]) -> bytes:
    """A FlatBuffer with one list replaced. The new one goes at the end, so nothing else moves."""
    changed = bytearray(content + bytes(-len(content) % 4))
    pointer = table.Pos + table.Offset(4 + 2 * field)
    struct.pack_into("<I", changed, pointer, len(changed) - pointer)
    return bytes(changed) + struct.pack(f"<{len(numbers) + 1}I", len(numbers), *numbers)
