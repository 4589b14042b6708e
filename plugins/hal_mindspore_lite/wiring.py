"""How the host half tells the driver what a network's tensors are, and what they may hold.

In a wiring, `inputs` maps the network's names to the model's, and `outputs` lists the network's
names in the model's order. `input_limits` and `output_limits` are checked on each run.
"""

import struct
from typing import Any, Literal, NamedTuple

Blame = Literal["input", "runtime"]
_ORDINARY = 2.0**64  # Larger numbers could overflow in a layer, and then cancel to NaN.


class Limit(NamedTuple):
    """The range of a tensor's values, which never allows NaN."""

    tensor: str | int
    low: float
    high: float
    problem: str
    blame: Blame = "input"


def ordinary(place: str) -> Limit:
    problem = f"{place} NaN, infinity or a number beyond {_ORDINARY:.2g}, which kernels could hide"
    return Limit("", -_ORDINARY, _ORDINARY, problem)


def index_limit(node: str, low: int, size: int) -> Limit:
    """Its Gather gives zeros for an index that is out of range."""
    return Limit("", low, size - 1, f"node {node!r} got an index outside {low} to {size - 1}")


def with_numbers(content: bytes, table: Any, field: int, numbers: list[int]) -> bytes:
    """A FlatBuffer with one list replaced. The new one goes at the end, so nothing else moves."""
    changed = bytearray(content + bytes(-len(content) % 4))
    pointer = table.Pos + table.Offset(4 + 2 * field)
    struct.pack_into("<I", changed, pointer, len(changed) - pointer)
    return bytes(changed) + struct.pack(f"<{len(numbers) + 1}I", len(numbers), *numbers)
